import os
import time
import uuid

import pytest

import finis
from finis._controller.load import load
from finis.testing import Counterexample, explore
from tests.support import ROOT

Disk = finis.Kind("explorer.example.com/v1", "Disk")
SAMPLE = {"metadata": {"name": "a"}}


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
        print(found.value)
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


@pytest.mark.parametrize("now", [time.time_ns, lambda: int(time.time())], ids=["fine", "seconds"])
async def test_a_status_that_changes_on_every_pass_keeps_writing(disks, caught, now):
    async def reconcile(disk, ctx):
        ctx.status["checked"] = now()

    found, steps = await caught(disks(reconcile), outside=None)
    assert found.problem == "keeps writing"
    assert len(steps) == 4


async def test_the_same_controller_without_a_bug_passes(disks, check, cloud):
    result = await check(disks())
    print(result)
    assert (result.missed, cloud) == (0, set())


async def test_buckets(check):
    os.environ["BUCKETS_ROOT"] = "/tmp/plane-buckets"
    os.makedirs("/tmp/plane-buckets", exist_ok=True)
    [c] = load(str(ROOT / "examples/buckets.py"))
    print(await check(c, lambda: os.listdir("/tmp/plane-buckets")))
