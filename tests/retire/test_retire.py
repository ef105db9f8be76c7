"""`finis retire`, after a real run of the controller."""

import asyncio
import json
from pathlib import Path

import pytest

import finis
from finis._retire.retirement import Retirement
from finis._retire.stopped import is_split
from finis.kinds import ConfigMap, Lease, Secret
from finis.names import PAUSE_ANNOTATION
from finis.names import STANDBY_ANNOTATION as STANDBY
from tests.loop.serving import config_map
from tests.support import (
    ROOT,
    eventually,
    get,
    new_namespace,
    run_finis,
    start_finis,
    unique,
    until,
)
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


def test_a_paused_object_is_not_waited_for(vaults):
    with vaults.running():
        vaults.vault("paused", "needed")
    paused = {"metadata": {"annotations": {PAUSE_ANNOTATION: "true"}}}
    vaults.plane.request("PATCH", vaults.path("paused"), paused)
    vaults.delete("paused")
    assert "Paused" in vaults.retire("--yes", "--timeout", "0", code=1).stderr
    assert vaults.outside() == ["paused"]
    vaults.retire("--yes", "--abandon")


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


async def test_one_namespace_is_retired_with_its_pins_and_its_children_elsewhere(
    kube, control_plane, tmp_path
):
    edge, home = new_namespace(control_plane), new_namespace(control_plane)
    label, dropped, started = unique("mirror"), [], []

    async def provide(obj, ctx):
        ctx.pin("id", obj.uid)
        head = {"apiVersion": "v1", "kind": "Secret"}
        ctx.child({**head, "metadata": {"name": obj.name, "namespace": edge}}, once=True)
        ctx.child({**head, "metadata": {"name": obj.name}}, once=True)

    async def drop(obj, ctx):
        dropped.append(ctx.pin("id", "none"))
        started.append(asyncio.create_task(finis.serve(mirrors, kube=kube, lease=f"{home}/lock")))
        await until(lambda: get(control_plane, lock)["metadata"]["annotations"].get(STANDBY))
        started[0].cancel()
        await asyncio.wait(started)
        return finis.DONE

    finalizers = [finis.Finalizer("example.com/mirror", drop)]
    mirrors = finis.Controller(
        label, ConfigMap, reconcile=provide, owns=[Secret], finalizers=finalizers, when=label
    )
    lock = f"/apis/coordination.k8s.io/v1/namespaces/{home}/leases/lock"
    serving = asyncio.create_task(finis.serve(mirrors, kube=kube, lease=f"{home}/lock"))
    ending, _ = [await kube.create(config_map(name, **{label: "yes"})) for name in ("ends", "live")]

    async def secrets(namespace):
        found = await kube.list(Secret, namespace=namespace)
        return {obj.name: obj.finalizers for obj in found}

    async def made():
        return len(await secrets(kube.namespace)) == 2

    await until(made)
    serving.cancel()
    await asyncio.wait([serving])
    await kube.patch(ending, {"metadata": {"annotations": None}})
    await kube.delete(await kube.refresh(ending))

    retirement = Retirement(kube, [mirrors], kube.namespace, False, None)
    await retirement.prepare()
    assert f"will stay when their parents go: Secret {edge}/live" in retirement.plan.warnings[-1]
    outcome = await retirement.carry_out(str(tmp_path / "journal"), 90, lambda outcome: None)
    assert (outcome.failed, dropped) == ({}, [ending.uid])
    assert await secrets(edge) == {"live": ()}
    assert not any((await secrets(kube.namespace)).values())
    assert await kube.list(Lease) == []


@pytest.mark.parametrize(
    ("ours", "theirs", "split"),
    [
        ("region=east", "region=west", True),
        ("region=east", "region", False),
        ("region=east", "", False),
        ("(code:east)", "(code:west)", True),
        ("(edited:east)", "(code:east)", False),
    ],
)
def test_only_an_installation_with_other_objects_may_keep_running(ours, theirs, split):
    objects = [finis.Object.from_dict(config_map("disk", region="east"))]
    assert is_split(ours, theirs, objects) == split
