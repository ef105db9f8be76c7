"""A sweep spares a cleanup that is under way, and reports only what it knows."""

import base64
import json
from dataclasses import replace

import pytest

import finis
from finis.cli.root import run
from finis.controllers.sweep import Sweep, carry_out, plan, restore
from finis.controllers.sweep._outcome import Unconfirmed, writing
from finis.kinds import ConfigMap
from tests.deletion.scene import Scene as DeleteScene
from tests.deletion.test_cost import bound_claim
from tests.diagnosis.scene import Scene as Cluster
from tests.diagnosis.scene import stamp
from tests.support import eventually, start_finis, unique, until
from tests.sweep.scene import OLD, entries, names, owned_by

STALE = Sweep(finalizers=[OLD], kinds=[ConfigMap])


class Operator:
    """What a controller leaves in the cluster: its finalizer and its Lease, under its own name."""

    def __init__(self, scene):
        self.scene, self.name = scene, unique("operator")
        self.finalizer = f"{self.name}.example.com/cleanup"
        self.sweep = Sweep(finalizers=[self.finalizer], kinds=[ConfigMap])
        self.lease = scene.path("", "leases", "/apis/coordination.k8s.io/v1")

    def adopt(self, name, *, deleting):
        body = {"metadata": {"name": name, "finalizers": [self.finalizer]}}
        self.scene.plane.request("POST", f"{self.scene.path()}?fieldManager={self.name}", body)
        if deleting:
            self.scene.delete(name)

    def start(self):
        spec = {"holderIdentity": self.name, "renewTime": stamp(), "leaseDurationSeconds": 600}
        body = {"metadata": {"name": self.name}, "spec": spec}
        self.scene.plane.request("POST", f"{self.lease}?fieldManager={self.name}", body)


@pytest.fixture
def operator(scene):
    return Operator(scene)


def test_a_live_controllers_cleanup_is_cut_short_only_with_unsafe(scene, operator, cli):
    operator.adopt("a", deleting=True)
    operator.start()
    command = ("sweep", "cm", "-n", scene.namespace, "--finalizer", operator.finalizer)
    assert "looks alive" in cli(*command, "--dry-run").stderr
    refused = cli(*command, "--yes", code=2).stderr
    assert refused.count("looks alive") == 1
    assert "--unsafe" in refused
    assert scene.held("a") == [operator.finalizer]
    cli(*command, "--yes", "--unsafe")
    assert scene.held("a") is None


@pytest.mark.parametrize("policy", ["Background", "Orphan"])
async def test_a_cleanup_is_due_once_an_owner_at_any_depth_is_ending(scene, operator, kube, policy):
    top = scene.add("top", "example.com/slow")
    middle = scene.add("middle", ownerReferences=owned_by(top))
    operator.adopt("a", deleting=False)
    await kube.patch(ConfigMap, "a", {"metadata": {"ownerReferences": owned_by(middle)}})
    operator.start()
    assert not (await plan(kube, operator.sweep)).refusal
    scene.plane.request("DELETE", scene.path("top"), {"propagationPolicy": policy})
    assert bool((await plan(kube, operator.sweep)).refusal) == (policy == "Background")
    scene.set("a")
    scene.set("top")


async def test_the_plan_names_the_data_that_goes_and_no_namespace_that_stays(scene, kube):
    held = {"metadata": {"finalizers": ["example.com/old"]}}
    bound_claim(DeleteScene(scene.plane, scene.namespace))
    claim = await kube.patch(finis.kinds.PersistentVolumeClaim, "data", held)
    namespace = await kube.patch(finis.kinds.Namespace, scene.namespace, held)
    await kube.delete(claim)
    await kube.delete(namespace)

    async def only_ours():
        return (await kube.refresh(claim)).finalizers == ("example.com/old",)

    await until(only_ours)
    rule = Sweep(finalizers=["example.com/old"], kinds=[claim.kind])
    listed = await kube.get(namespace.kind, namespace.name, metadata_only=True)
    planned = await plan(kube, rule, objects=[listed])
    assert [each.object.name for each in planned.removals if each.vanishes] == ["data"]
    assert any(f"{scene.namespace}-disk goes with" in warning for warning in planned.warnings)
    for obj in (claim, namespace):
        await kube.remove_finalizer(await kube.refresh(obj), "example.com/old")


async def test_an_owner_that_comes_back_after_the_plan_is_spared(scene, operator, kube, journal):
    operator.adopt("a", deleting=True)
    operator.adopt("b", deleting=False)
    planned = await plan(kube, operator.sweep)
    assert planned.refusal is None
    operator.start()
    with pytest.raises(finis.Refused, match="looks alive"):
        await carry_out(kube, planned, journal=journal)
    assert scene.all_held() == {"a": [operator.finalizer], "b": [operator.finalizer]}


async def test_a_live_owner_is_found_behind_many_stale_objects(scene, operator, kube):
    for name in "abcd":
        scene.add(name, operator.finalizer, deleting=True)
    operator.adopt("z", deleting=True)
    operator.start()
    assert "looks alive" in (await plan(kube, operator.sweep)).refusal
    assert (await plan(kube, replace(operator.sweep, unsafe=True))).refusal is None


def test_a_watch_leaves_a_live_controllers_cleanup_alone(scene, operator, kubeconfig, journal):
    operator.start()
    arguments = ("sweep", "cm", "-n", scene.namespace, "--watch", "--yes", "--journal", journal)
    operator.adopt("a", deleting=True)
    stale = ("--finalizer", operator.finalizer, "--finalizer", OLD)
    with start_finis(*arguments, *stale, kubeconfig=kubeconfig) as watching:
        watching.wait_for("left to its controller")
        scene.add("b", OLD, deleting=True)
        eventually(lambda: scene.held("b") is None)
    assert scene.held("a") == [operator.finalizer]


@pytest.mark.alone
async def test_a_finalizer_that_admission_puts_back_is_a_failure(
    control_plane, kubeconfig, journal
):
    patch = [{"op": "add", "path": "/metadata/finalizers", "value": [OLD]}]
    encoded = base64.b64encode(json.dumps(patch).encode()).decode()
    with Cluster(control_plane) as cluster:
        held = cluster.config_map("a", finalizers=[OLD])
        hook = cluster.answering({"allowed": True, "patchType": "JSONPatch", "patch": encoded})
        cluster.webhook("configmaps", "UPDATE", kind="Mutating", client=hook)
        bare, path = {"metadata": {"finalizers": None}}, f"{cluster.path(held)}?dryRun=All"
        eventually(lambda: control_plane.request("PATCH", path, bare)["metadata"].get("finalizers"))
        async with finis.connect(kubeconfig, namespace=held["metadata"]["namespace"]) as kube:
            outcome = await carry_out(kube, await plan(kube, STALE), journal=journal)
    assert not outcome.changed
    assert "admission put it back" in next(iter(outcome.failed.values()))


def test_a_write_without_a_reply_is_unknown_and_the_journal_is_named(scene, proxy, cli, journal):
    scene.add("a", OLD)
    lost = proxy.drop_reply(verb="patch")
    proxy.fail(504, times=None, verb="get", name="a", where=lambda request: lost.hits > 0)
    command = ("sweep", "cm", "--finalizer", OLD, "--yes", "--journal", journal)
    done = cli(*command, "--request-timeout=2s", kubeconfig=proxy.kubeconfig, code=1)
    assert scene.held("a") == []
    assert "1 got no answer, and may have changed" in done.stdout
    assert f"To undo: finis restore {journal}" in done.stdout


@pytest.mark.parametrize(
    ("message", "unknown"),
    [("etcdserver: request timed out", True), ('failed calling webhook "a.test": EOF', False)],
)
def test_a_500_is_a_refusal_only_if_it_comes_from_a_webhook(message, unknown):
    obj = finis.Object.from_dict({"metadata": {"name": "a"}}, ConfigMap)
    with pytest.raises(finis.Error) as raised, writing(obj):
        raise finis.ApiError("patch it", code=500, message=message)
    assert isinstance(raised.value, Unconfirmed) == unknown


async def test_a_journal_from_another_cluster_is_called_that(scene, kube, journal):
    scene.add("a", OLD)
    await carry_out(kube, await plan(kube, STALE), journal=journal)
    [entry] = entries(journal)

    def swept_at(**cluster):
        other = {"cluster": cluster, "object": entry["object"] | {"uid": "another"}}
        journal.write_text(json.dumps(entry | other) + "\n")

    swept_at(server="https://staging.test", uid="another")
    with pytest.raises(finis.Refused, match=r"another cluster, at https://staging\.test"):
        await restore(kube, journal)
    swept_at(server="https://staging.test", uid=None)
    [reason] = (await restore(kube, journal)).failed.values()
    assert "looks like another cluster" in reason
    # The same cluster through another address.
    journal.write_text(json.dumps(entry | {"cluster": {"server": "https://tunnel.test"}}) + "\n")
    assert (await restore(kube, journal)).changed
    assert scene.held("a") == [OLD]


def test_the_plan_says_what_a_well_known_finalizer_leaks(scene, cli):
    scene.add("a", "service.k8s.aws/resources", deleting=True)
    command = ("sweep", "cm", "-n", scene.namespace, "--prefix", "service.k8s.aws/", "--dry-run")
    done = cli(*command, "-o", "json")
    [leak] = json.loads(done.stdout)["leaks"]
    assert names(leak["objects"]) == ["a"]
    assert f"Without service.k8s.aws/resources: {leak['detail']}" in done.stderr
    assert "load balancer" in leak["detail"]


def test_the_journal_is_named_when_the_output_is_lost(
    scene, kubeconfig, journal, monkeypatch, capsys
):
    def full(document):
        raise OSError("No space left on device")

    scene.add("a", OLD)
    monkeypatch.setattr("finis.cli.output.print_json", full)
    where = ["-n", scene.namespace, f"--kubeconfig={kubeconfig}", f"--journal={journal}"]
    assert run(["sweep", "cm", "--finalizer", OLD, "--yes", "-o", "json", *where]) == 1
    assert str(journal) in capsys.readouterr().err
