"""`finis retire`, after a real run of the controller."""

import json
from pathlib import Path

import pytest

from tests.support import ROOT, eventually, new_namespace, run_finis, start_finis, unique
from tests.sweep.scene import OTHER, Scene, entries, names, owned_by

OPERATOR = Path(__file__).with_name("vaults.py")
OURS = "vaults.example.com/remove"
KOPF = "kopf.zalando.org/KopfFinalizerMarker"


class Vaults(Scene):
    def __init__(self, plane, namespace, folder):
        super().__init__(plane, namespace)
        self.files = folder / "files"
        self.files.mkdir()
        self.journal = folder / "journal.jsonl"
        self.name = unique("vaults")
        self.hold = f"hold.finis.dev/{self.name}"
        environment = {"VAULTS": self.files, "VAULTS_NAME": self.name}
        self.options = {"kubeconfig": plane.kubeconfig, "env": environment}

    def running(self, *flags):
        return start_finis("run", OPERATOR, "-n", self.namespace, *flags, **self.options)

    def vault(self, name, secret, stop="", **metadata):
        if self.held(secret, "secrets") is None:
            self.add(secret, plural="secrets")
        made = self.add(name, body={"data": {"secret": secret, "stop": stop}}, **metadata)
        eventually((self.files / name).exists)
        return made

    def retire(self, *flags, code=0):
        flags = ("-n", self.namespace, "--journal", self.journal, *flags)
        done = run_finis("retire", OPERATOR, *flags, **self.options)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def outside(self):
        return sorted(path.name for path in self.files.iterdir())


@pytest.fixture
def vaults(control_plane, namespace, tmp_path):
    return Vaults(control_plane, namespace, tmp_path)


def test_it_strands_nothing_and_destroys_nothing_in_use(vaults):
    with vaults.running("--lease", f"{vaults.namespace}/leader") as controller:
        vaults.vault("live", "shared")
        parent = vaults.vault("ending", "ending")
        vaults.vault("dependent", "shared", ownerReferences=owned_by(parent))
        assert "leader is held by" in vaults.retire("--yes", code=2).stderr
        assert controller.terminate() == 0
    vaults.set("live", OURS, OTHER)
    vaults.add("kopfs", KOPF, body={"data": {"secret": "shared"}})
    vaults.add("another-operators", KOPF)
    vaults.add("new", body={"data": {"secret": "shared"}})
    vaults.delete("ending", "secrets")
    vaults.delete("ending")
    before = vaults.all_held()

    plan = json.loads(vaults.retire("--dry-run", "-o", "json").stdout)
    assert names(plan["cleaned"]) == ["dependent", "ending"]
    assert names(plan["changed"]) == ["ending", "kopfs", "live", "shared"]
    assert "Run the cleanup of 2 objects" in vaults.retire(code=2).stdout
    assert (vaults.all_held(), vaults.outside()) == (before, ["dependent", "ending", "live"])

    result = json.loads(vaults.retire("--yes", "-o", "json").stdout)
    assert (result["changed"], result["cleaned"]) == (plan["changed"], plan["cleaned"])
    assert vaults.outside() == ["live"]
    assert vaults.all_held() == {
        "live": [OTHER],
        "kopfs": [],
        "another-operators": [KOPF],
        "new": [],
    }
    assert [vaults.held(name, "secrets") for name in ("shared", "ending")] == [[], None]
    assert names(entries(vaults.journal)) == names(plan["changed"])

    run_finis("restore", vaults.journal, "--yes", **vaults.options)
    assert (vaults.held("live"), vaults.held("shared", "secrets")) == ([OTHER, OURS], [vaults.hold])


def test_an_unfinished_cleanup_keeps_its_finalizer_and_hold_until_abandoned(vaults):
    with vaults.running():
        vaults.vault("blocked", "needed", stop="blocked")
        vaults.vault("waiting", "needed", stop="waiting")
        vaults.vault("live", "spare")
    vaults.delete("blocked")
    (vaults.files / "down").touch()
    assert "the vault service is down" in vaults.retire("--yes", code=1).stderr
    assert vaults.held("live") == [OURS]
    (vaults.files / "down").unlink()

    # Without a time limit: nothing but a person can help a Blocked one, so it does not wait.
    assert "Blocked: it is not empty" in vaults.retire("--yes", "--timeout", "0", code=1).stderr
    assert vaults.all_held() == {"blocked": [OURS], "waiting": [], "live": []}
    assert [vaults.held(name, "secrets") for name in ("needed", "spare")] == [[vaults.hold], []]

    vaults.set("waiting", OURS)
    vaults.delete("waiting")
    result = json.loads(vaults.retire("--yes", "--timeout", "1s", "-o", "json", code=1).stdout)
    assert (names(result["failed"]), result["cleaned"]) == (["blocked", "waiting"], [])

    assert "cannot be undone" in vaults.retire("--yes", "--abandon").stdout
    assert (vaults.all_held(), vaults.held("needed", "secrets")) == ({"live": []}, [])
    assert vaults.outside() == ["blocked", "live", "waiting"]


def test_a_holder_in_another_namespace_keeps_its_hold(vaults, control_plane):
    secret = vaults.add("key", vaults.hold, plural="secrets")
    elsewhere = Scene(control_plane, new_namespace(control_plane))
    holder = elsewhere.add("holder", OURS)
    held = {secret["metadata"]["uid"]: ["v1", "Secret", vaults.namespace, "key"]}
    record = json.dumps({"uid": holder["metadata"]["uid"], "values": held})
    notes = {"annotations": {f"holds.finis.dev/{vaults.name}": record}}
    control_plane.request("PATCH", elsewhere.path("holder"), {"metadata": notes})
    assert "Nothing to remove" in vaults.retire("--yes").stdout
    elsewhere.set("holder")
    vaults.retire("--yes")
    assert vaults.held("key", "secrets") == []


def test_a_controller_that_runs_without_a_lease_is_noticed(vaults, proxy):
    flags = ("retire", OPERATOR, "--yes", "--journal", vaults.journal, "-n", vaults.namespace)
    with vaults.running("--no-lease"):
        vaults.vault("live", "key")
        with (
            proxy.pause(after=True, verb="patch", name="live") as removed,
            start_finis(*flags, **vaults.options | {"kubeconfig": proxy.kubeconfig}) as retiring,
        ):
            eventually(lambda: removed.hits and removed.requests[0].status == 200)
            eventually(lambda: vaults.held("live") == [OURS])
            removed.release()
            assert retiring.wait() == 1
    assert "is the controller still running" in retiring.output


def test_a_namespace_does_not_pass_for_a_limit_on_a_cluster_scoped_kind(
    kubeconfig, namespace, tmp_path
):
    operator = tmp_path / "roles.py"
    operator.write_text(
        "import finis\n"
        "cleanup = finis.Finalizer('roles.example.com/remove', lambda obj, ctx: finis.DONE)\n"
        "roles = finis.Controller('roles', finis.kinds.ClusterRole, finalizers=[cleanup])\n"
    )
    done = run_finis("retire", operator, "-n", namespace, "--yes", kubeconfig=kubeconfig)
    assert (done.returncode, "-n would not limit" in done.stderr) == (2, True)


def test_a_loop_in_the_file_is_named_as_not_covered(kubeconfig, namespace):
    example = ROOT / "examples" / "release.py"
    done = run_finis("retire", example, "-n", namespace, kubeconfig=kubeconfig)
    assert (done.returncode, "Nothing to remove" in done.stdout) == (0, True)
    assert "finis-release holds will stay" in done.stderr
