import contextlib
import runpy
import time
import uuid

import pytest

import finis
from finis.kinds import ConfigMap, Secret
from finis.testing import Counterexample, explore
from finis.testing._running import ensure_served
from tests.support import ROOT

Disk = finis.Kind("explorer.example.com/v1", "Disk")
SAMPLE = {"metadata": {"name": "a"}}


def example(name):
    return runpy.run_path(ROOT / "examples" / name)


@pytest.fixture
def cloud():
    return set()


@pytest.fixture
def disks(cloud):
    """A controller without a bug, which each test breaks in its own way."""

    async def reconcile(disk, ctx):
        cloud.add(ctx.pin("id", str(uuid.uuid4())))
        ctx.status["id"] = ctx.pinned("id")

    async def cleanup(disk, ctx):
        cloud.discard(ctx.pinned("id"))
        return finis.DONE

    def make(reconcile=reconcile, cleanup=cleanup, **more):
        finalizer = finis.Finalizer("example.com/disk", cleanup)
        return finis.Controller("disks", Disk, reconcile=reconcile, finalizers=[finalizer], **more)

    return make


@pytest.fixture
def check(kubeconfig, namespace, cloud, kube):
    async def run(controller, outside=cloud.copy, **options):
        try:
            return await explore(
                controller, SAMPLE, outside, kubeconfig=kubeconfig, namespace=namespace, **options
            )
        finally:
            assert await kube.list(Disk) == []

    return run


@pytest.fixture
def caught(check, namespace):
    async def run(controller, **options):
        with pytest.raises(Counterexample) as found:
            await check(controller, **options)
        return found.value, [step.replace(f"{namespace}/", "") for step in found.value.steps]

    return run


async def test_a_random_name_that_was_never_pinned_leaks(disks, cloud, caught):
    async def reconcile(disk, ctx):
        if "id" not in ctx.status:
            ctx.status["id"] = str(uuid.uuid4())
            cloud.add(ctx.status["id"])

    async def cleanup(disk, ctx):
        cloud.discard(disk.status.get("id"))
        return finis.DONE

    found, steps = await caught(disks(reconcile, cleanup))
    [leaked] = cloud
    assert (found.problem, leaked in found.detail) == ("leaks", True)
    assert steps[2:4] == ["reconcile returns", "FAULT: the operator crashes, and is restarted"]
    assert sum("FAULT" in step for step in steps) == 1


async def test_a_cleanup_that_fails_the_second_time_sticks(disks, cloud, caught):
    async def reconcile(disk, ctx):
        cloud.add(disk.uid)

    def cleanup(disk, ctx):
        cloud.remove(disk.uid)
        return finis.DONE

    found, steps = await caught(disks(reconcile, cleanup), patience=1)
    assert (found.problem, "KeyError" in found.detail) == ("sticks", True)
    fault = steps.index("FAULT: the operator crashes, and is restarted")
    assert steps[fault - 1] == "cleanup of example.com/disk returns DONE"


@pytest.mark.parametrize("now", [time.time_ns, lambda: int(time.time())], ids=["fine", "seconds"])
async def test_a_status_that_changes_on_every_pass_keeps_writing(disks, caught, now):
    async def reconcile(disk, ctx):
        ctx.status["checked"] = now()

    found, steps = await caught(disks(reconcile), outside=None)
    assert found.problem == "keeps writing"
    assert steps == [
        "Disk a is created",
        "patch Disk a: finalizers",
        "reconcile returns",
        "patch Disk a: status",
    ]


async def test_a_cleanup_that_trusts_the_status_leaks_only_with_a_delete(disks, cloud, caught):
    async def reconcile(disk, ctx):
        cloud.add(disk.uid)
        ctx.status["made"] = True

    async def cleanup(disk, ctx):
        if disk.status.get("made"):
            cloud.discard(disk.uid)
        return finis.DONE

    found, steps = await caught(disks(reconcile, cleanup))
    assert found.problem == "leaks"
    assert steps[2:4] == [
        "reconcile returns",
        "FAULT: the operator crashes, and the object is deleted before its restart",
    ]


async def test_a_lost_reply_is_a_fault_of_its_own(disks, caught, kube):
    async def reconcile(disk, ctx):
        wanted = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": disk.uid}}
        try:
            await ctx.kube.create(wanted)
        except finis.Conflict:
            pass
        except finis.Unreachable:
            await ctx.kube.create({**wanted, "metadata": {"name": f"{disk.uid}-again"}})

    async def cleanup(disk, ctx):
        await ctx.kube.delete(ConfigMap, disk.uid)
        return finis.DONE

    async def outside():
        return [str(found) for found in await kube.list(ConfigMap)]

    found, steps = await caught(disks(reconcile, cleanup), outside=outside)
    assert found.detail.endswith("-again")
    assert "FAULT: the reply to that write is lost" in steps


async def test_an_edit_that_forgets_the_old_resource_leaks_without_a_fault(disks, cloud, caught):
    async def reconcile(disk, ctx):
        cloud.add(disk.spec.get("zone", "north"))

    async def cleanup(disk, ctx):
        cloud.discard(disk.spec.get("zone", "north"))
        return finis.DONE

    found, steps = await caught(disks(reconcile, cleanup), edits=[{"spec": {"zone": "south"}}])
    assert found.detail.endswith("left north")
    assert not any("FAULT" in step for step in steps)


async def test_a_factory_loses_its_memory_in_a_crash(disks, cloud, caught):
    def controller():
        remembered = {}

        async def reconcile(disk, ctx):
            cloud.add(remembered.setdefault(disk.uid, disk.uid))

        async def cleanup(disk, ctx):
            cloud.discard(remembered.get(disk.uid))
            return finis.DONE

        return disks(reconcile, cleanup)

    found, steps = await caught(controller)
    assert found.problem == "leaks"
    assert (
        steps[steps.index("it is deleted") + 1] == "FAULT: the operator crashes, and is restarted"
    )


async def test_pins_holds_and_waits_pass(disks, cloud, check, kube):
    await kube.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}})
    [sound] = disks().finalizers
    asked = []

    async def reconcile(disk, ctx):
        ctx.hold(Secret, "key")
        cloud.add(ctx.pin("id", str(uuid.uuid4())))

    async def cleanup(disk, ctx):
        asked.append(disk.uid)
        if asked.count(disk.uid) < 3:
            raise finis.Wait("it is detaching", seconds=3600)
        return await sound.cleanup(disk, ctx)

    result = await check(disks(reconcile, cleanup, reads=[Secret]))
    assert result.faults > 2 * len(result.steps)
    assert cloud == set()
    assert (await kube.get(Secret, "key")).finalizers == ()


async def test_meanwhile_stands_in_for_what_a_reconcile_waits_on(disks, caught):
    turns = []

    async def reconcile(disk, ctx):
        raise finis.Wait(f"after {min(len(turns), 2)} turns", seconds=3600)

    found, _ = await caught(disks(reconcile), meanwhile=lambda: turns.append(1), patience=0)
    assert found.detail == "it does not settle: Waiting: after 2 turns"


@pytest.mark.parametrize(
    ("change", "outside", "said"),
    [
        ({"when": "tier=gold"}, list, "match its `when`"),
        ({}, list, "lists nothing new"),
        ({}, lambda: "disks", "must return a list"),
    ],
)
async def test_an_exploration_that_could_find_nothing_is_refused(
    disks, check, change, outside, said
):
    with pytest.raises(finis.InputError, match=said):
        await check(disks(**change), outside)


async def test_an_object_that_exists_is_left_alone(disks, kube, kubeconfig, namespace):
    await ensure_served(kube, Disk)
    mine = await kube.create({"apiVersion": Disk.api_version, "kind": "Disk", **SAMPLE})
    with pytest.raises(finis.Conflict):
        await explore(disks(), SAMPLE, None, kubeconfig=kubeconfig, namespace=namespace)
    assert (await kube.refresh(mine)).resource_version == mine.resource_version


def test_buckets_py_passes(finis_explore, tmp_path, monkeypatch):
    monkeypatch.setenv("BUCKETS_ROOT", str(tmp_path))
    result = finis_explore(example("buckets.py")["buckets"], SAMPLE, tmp_path.iterdir)
    assert (result.faults, result.missed) == (30, 0)


def test_a_loop_is_explored_too(finis_explore):
    sample = {"metadata": {"name": "a", "labels": {"example.com/ttl": "0"}}}
    result = finis_explore(example("expiry.py")["expiry"], sample, None)
    assert result.steps[1].startswith("delete ConfigMap")
    assert result.faults > 5


async def test_a_child_whose_finalizer_nobody_removes_sticks(disks, caught, kube):
    async def reconcile(disk, ctx):
        metadata = {"name": "held", "finalizers": ["example.com/nobody"]}
        ctx.child({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})

    found, _ = await caught(disks(reconcile, owns=[ConfigMap]), outside=None, patience=0)
    assert found.detail.endswith("/held does not go: it holds example.com/nobody")
    assert [left.name for left in await kube.list(ConfigMap)] == ["kube-root-ca.crt"]


async def test_a_loop_that_starts_at_run_time_is_explored_beside_a_controller(disks, cloud, caught):
    async def tag(key, ctx):
        if ctx.cache(Disk).get(key.name, namespace=key.namespace):
            cloud.add("a tag that nothing removes")

    def start_tagging(ctx):
        ctx.start(finis.Loop("tags", [Disk], tag))
        return contextlib.nullcontext()

    found, steps = await caught([disks(), finis.Loop("starter", [], tag, lifespan=start_tagging)])
    assert found.detail.endswith("left a tag that nothing removes")
    assert {"[tags] handle returns", "[disks] reconcile returns"} < {*steps}
