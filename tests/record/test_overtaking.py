"""Objects that go in spite of a Loop's finalizer, with and without a process to see it."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import finis
from finis._base import metrics
from finis._loop.record import youth
from finis._loop.record.history import FORCED, UNKNOWN
from finis.kinds import Secret
from tests.loop.serving import counted
from tests.record.disks import FOREIGN, IMAGE, Disk
from tests.support import rule, until, user_with_role


def replays(request):
    return request.verb == "watch" and "fieldSelector" in request.query


def bisects(request):
    return "resourceVersionMatch" in request.query


async def overtaken_while_down(site, gate, **spec):
    disk = await site.make()
    async with gate.deleting(disk):
        async with site.running(killed=True):
            await until(lambda: site.images)
        await site.kube.patch(disk, {"spec": spec})
    assert await site.kube.refresh(disk) is None
    return disk


@pytest.mark.parametrize("watch_remembers", [True, False])
async def test_a_successor_cleans_up_from_the_last_state(site, gate, watch_remembers):
    await overtaken_while_down(site, gate, size=2)
    with site.proxy.fail(410, times=None, where=lambda r: replays(r) and not watch_remembers):
        async with site.running():
            await until(lambda: site.removed)
            await site.states()
    assert [disk.spec for disk in site.removed] == [{"size": 2}]
    assert any(map(bisects, site.proxy.requests())) != watch_remembers


async def test_without_history_it_is_an_orphan_and_nothing_is_destroyed(site, gate, control_plane):
    disk = await overtaken_while_down(site, gate)
    await site.make("later", finalizers=[FOREIGN])
    await asyncio.to_thread(control_plane.compact)
    with site.proxy.fail(410, times=None, where=replays):
        async with site.running():
            await site.states("orphan", "young")
    [(entry, _)] = await site.orphans()
    assert (entry.uid, entry.finalizers, entry.reason) == (disk.uid, (IMAGE,), UNKNOWN)
    assert not site.removed


async def test_the_verdict_outlives_the_history_and_a_namesake_waits(site, gate):
    disk, site.attached = await site.make(), 1
    async with AsyncExitStack() as first:
        async with gate.deleting(disk):
            await first.enter_async_context(site.running(killed=True))
            await until(lambda: site.images)
        await site.states("overtaken")
    namesake, tries = await site.make(spec={"size": 9}), site.attached
    with site.proxy.fail(410, times=None, where=lambda r: replays(r) or bisects(r)):
        async with site.running():
            await until(lambda: site.attached > tries + 2)
            assert not (await site.kube.refresh(namesake)).finalizers
            site.attached = False
            await until(lambda: site.images == {"d": {"size": 9}})
    assert [each.uid for each in site.removed] == [disk.uid]


async def test_it_is_not_cleaned_up_once_a_namesake_has_been_served(site, gate):
    await overtaken_while_down(site, gate)
    await site.make(spec={"size": 9})
    with site.proxy.fail(403, times=None, resource="secrets"):
        async with site.running():
            await until(lambda: site.proxy.count(verb="patch") == 2)
            await until(lambda: site.proxy.requests(verb="patch")[-1].status)
    async with site.running():
        await site.states("orphan", "young")
    assert not site.removed


async def test_a_relist_that_skips_the_event_asks_the_history(site, gate):
    disk = await site.make()
    async with AsyncExitStack() as stack, AsyncExitStack() as blind:
        async with gate.deleting(disk):
            await stack.enter_async_context(site.running())
            await until(lambda: site.images)
            blind.enter_context(site.proxy.hold_watches())
        site.proxy.expire_watches()
        await blind.aclose()
        await until(lambda: site.removed)


@asynccontextmanager
async def blind_to_its_finalizer(site, gate, disk):
    """The watch shows the disk without the finalizer, and loses all that follows in the block."""
    async with AsyncExitStack() as stack:
        with site.proxy.pause(verb="patch") as patch:
            async with AsyncExitStack() as overtaking:
                await overtaking.enter_async_context(gate.deleting(disk))
                await stack.enter_async_context(site.running())
                await until(lambda: patch.hits)
                held = stack.enter_context(site.proxy.hold_watches())
                patch.release()

                async def is_held():
                    return (await site.kube.refresh(disk)).finalizers

                await until(is_held)

        async def relist():
            site.proxy.expire_watches()
            held.release()

        yield relist


async def test_a_relist_cleans_up_what_a_namesakes_reply_had_hidden(site, gate):
    disk = await site.make()
    async with blind_to_its_finalizer(site, gate, disk) as relist:
        await until(lambda: site.images)
        namesake = await site.make(spec={"size": 9})
        await site.ctx.kube.patch(namesake, {"metadata": {"labels": {"seen": "yes"}}})
        await relist()
        await until(lambda: site.removed and site.images == {"d": {"size": 9}})
    assert [each.uid for each in site.removed] == [disk.uid]


async def test_a_relist_may_come_before_the_reply_that_confirms_the_finalizer(site, gate):
    disk = await site.make()
    with site.proxy.pause(verb="patch", after=True) as reply:
        async with blind_to_its_finalizer(site, gate, disk) as relist:
            await relist()
            await until(lambda: not site.ctx.cache(Disk).list())
            reply.release()
            await until(lambda: site.removed)
    assert not site.images


async def test_an_object_that_goes_while_its_record_fails_gets_nothing_made(site, gate):
    disk, site.attached = await site.make(), 1
    writes = {"verb": "write", "resource": "secrets"}
    with site.proxy.pause(**writes) as write, site.proxy.drop_reply(times=None, **writes):
        async with AsyncExitStack() as stack:
            async with gate.deleting(disk):
                await stack.enter_async_context(site.running(killed=True))
                await until(lambda: write.hits)
            await until(lambda: not site.ctx.cache(Disk).list())
            write.release()
            await until(lambda: site.attached > 1)
    assert not site.images


async def test_what_only_a_reply_has_shown_waits_for_the_watch_and_is_young(site):
    manifest = {"metadata": {"name": "d", "finalizers": [IMAGE]}, "spec": {}}
    async with site.running():
        await site.made("first")
        with site.proxy.hold_watches():
            head = {"apiVersion": Disk.api_version, "kind": Disk.kind}
            disk = await site.ctx.kube.create(head | manifest)
            site.ctx.enqueue(finis.Key.of(disk))
            await until(
                lambda: "d" in site.images or counted(metrics.RETRIES, *[site.name] * 2) > 1
            )
            assert "d" not in site.images
            site.proxy.expire_watches()
        await until(lambda: "d" in site.images)
        assert await site.has(disk, "young")


async def test_loops_that_split_a_kind_leave_each_others_entries(site):
    async with site.running(killed=True, loop=site.loop(selector="side=a")):
        theirs = await site.made("a", labels={"side": "a"})
    async with site.running(loop=site.loop(selector="side=b")):
        await site.made("b", labels={"side": "b"})
        await until(lambda: not site.ctx._runner.ledger.unfinished())
    assert await site.has(theirs, "young")


async def test_an_object_that_no_watch_ever_showed_is_judged_when_its_time_is_up(
    site, gate, monkeypatch
):
    monkeypatch.setattr(youth, "WINDOW", 2)
    async with site.running():
        await site.made("first")
        with site.proxy.hold_watches():
            disk = await site.make()
            async with gate.deleting(disk):
                await site.ctx.record(await site.ctx.kube.add_finalizer(disk, IMAGE))
            namesake = await site.make()
            await site.ctx.kube.patch(namesake, {"metadata": {"labels": {"seen": "yes"}}})
            await site.kube.delete(namesake)
            site.proxy.expire_watches()
        await until(lambda: site.removed)
    assert [each.uid for each in site.removed] == [disk.uid]


@pytest.mark.parametrize("lingers", [False, True])
@pytest.mark.parametrize(
    ("steps", "states"), [(["release", "delete"], []), (["delete", "release"], ["orphan"])]
)
async def test_the_order_tells_a_release_from_a_forced_removal(site, steps, states, lingers):
    others = [FOREIGN] * lingers
    async with site.running(killed=True):
        disk = await site.made(finalizers=others)
    for step in steps:
        await (site.kube.delete(disk) if step == "delete" else site.set_finalizers(disk, *others))
    assert [entry.reason for entry, _ in await site.orphans()] == [FORCED] * len(states)
    async with site.running():
        await site.states(*states)
    assert not site.removed


async def test_a_kill_just_after_the_release_leaves_no_orphan(site):
    async def is_gone():
        return await site.kube.refresh(disk) is None

    async with site.running(killed=True):
        disk = await site.made()
        with site.proxy.pause(verb="patch", after=True):
            await site.kube.delete(disk)
            await until(lambda: site.removed)
            await until(is_gone)
            assert await site.entries() == []


async def test_a_finalizer_that_is_forced_off_an_old_object_leaves_an_orphan(
    site, monkeypatch, caplog
):
    monkeypatch.setattr(youth, "WINDOW", 0.1)
    before = counted(metrics.LEAKS, site.name, IMAGE)
    async with site.running():
        disk, other = await site.made(), await site.made("other")
        await site.states()
        await site.kube.delete_and_wait(other)
        await site.force_off(disk)
        assert [entry.name for entry in site.ctx._runner.ledger.orphans()] == ["d"]
        await until(lambda: counted(metrics.LEAKS, site.name, IMAGE) == before + 1)
    assert f"possible leak: uid {disk.uid}" in caplog.text
    async with site.running():
        await until(lambda: "without their cleanup: 1;" in caplog.text)
    assert list(site.images) == ["d"]
    await site.states("orphan")


async def test_an_object_that_leaves_the_selector_is_not_taken_for_deleted(site):
    async with site.running(loop=site.loop(selector="in=yes")):
        disk = await site.made(labels={"in": "yes"})
        await site.kube.patch(disk, {"metadata": {"labels": None}})
        await site.states()
    assert not site.removed


async def test_without_the_grant_it_waits_out_the_window(site, control_plane, monkeypatch):
    monkeypatch.setattr(youth, "WINDOW", 1.5)
    old_role = rule("get list watch patch", "disks", Disk.group)
    kubeconfig = user_with_role(control_plane, site.name, old_role)
    began = time.monotonic()
    async with site.running(kubeconfig=kubeconfig):
        disk = await site.made()
        assert time.monotonic() - began > 1.5
        monkeypatch.setattr(youth, "WINDOW", 600)
        young = await site.make("young", finalizers=[IMAGE])
    async with site.running(kubeconfig=kubeconfig):
        # No cleanup waits, and a successor knows from the object that it is young.
        await site.kube.delete_and_wait(disk)
        await until(lambda: site.ctx._runner.synced)
        with pytest.raises(finis.Wait, match=r"cannot be recorded.*forbidden"):
            await site.ctx.record(young)
    assert not site.images


async def test_a_lone_object_costs_one_write_before_its_pass_and_one_later(site, monkeypatch):
    async with site.running():
        await site.made()
        assert len(site.writes()) == 1
    monkeypatch.setattr(youth, "WINDOW", 0.1)
    async with site.running():
        await site.states()
    assert len(site.writes()) == 2


async def test_passes_that_wait_give_up_their_worker_and_share_a_write(site, monkeypatch):
    await asyncio.gather(*(site.make(f"d{number}") for number in range(40)))
    with site.proxy.pause(verb="create", resource="secrets") as first:
        async with site.running(workers=2):
            await until(lambda: site.proxy.count(verb="patch") == 40)
            await until(lambda: all(r.status for r in site.proxy.requests(verb="patch")))
            assert not site.images
            first.release()
            await until(lambda: len(site.images) == 40)
    assert len(site.writes()) <= 4
    monkeypatch.setattr(youth, "WINDOW", 0.1)
    async with site.running():
        await site.states()


async def test_secrets_are_recorded_without_their_data_and_records_are_no_objects(site):
    copy = {"kubectl.kubernetes.io/last-applied-configuration": "hunter2"}
    secret = {"metadata": {"name": "s", "annotations": copy}, "stringData": {"k": "hunter2"}}
    async with site.running(loop=site.loop(Secret)):
        for name in ("s", "t"):
            secret["metadata"]["name"] = name
            await site.kube.create({"apiVersion": "v1", "kind": "Secret", **secret})
            await until(lambda: name in site.images)  # noqa: B023
    assert sorted(site.images) == ["s", "t"]
    for entry in await site.entries():
        stored = entry.object(Secret)
        assert "data" not in stored and not stored.annotations
