"""`delete_and_wait` on a real control plane."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import finis
from finis.kinds import ConfigMap, Secret
from tests.deletion.scene import GROUP, HOLD, config_map, gadget, manifest, reference
from tests.support import rule, until, user_with_role


@asynccontextmanager
async def deleting(kube, kind, name, **options):
    """A delete that runs during the block, and has to finish after it."""
    async with asyncio.TaskGroup() as tasks:
        yield tasks.create_task(kube.delete_and_wait(kind, name, **{"timeout": 90, **options}))


def open_watches(proxy, **match):
    return [request for request in proxy.requests(verb="watch", **match) if request.open]


async def test_what_is_absent_or_not_served_is_gone_without_a_delete(watched, proxy):
    await watched.delete_and_wait(ConfigMap, "never")
    await watched.delete_and_wait(finis.Kind("nowhere.finis.test/v1", "Thing"), "never")
    assert proxy.count(verb="write") == 0


async def test_a_version_that_is_not_served_still_means_the_object(scene, kube):
    thing = scene.add(gadget("a"))
    await kube.delete_and_wait(finis.Kind(f"{GROUP}/v1beta1", "Gadget"), "a")
    assert scene.now(thing) is None


async def test_failed_discovery_never_proves_absence(scene, watched, proxy):
    with proxy.fail(403, times=None, verb="discovery"), pytest.raises(finis.Forbidden):
        await watched.delete_and_wait(scene.Gadget, "a")


@pytest.mark.parametrize(
    ("body", "cascade", "policy"),
    [
        (config_map("a"), "auto", "Background"),
        (config_map("a", held=True), "auto", "Background"),
        (config_map("a", metadata={"finalizers": ["orphan"]}), "auto", "Orphan"),
        (gadget("a"), "auto", "Background"),
        (config_map("a", held=True), "foreground", "Foreground"),
        (config_map("a"), "background", "Background"),
        (config_map("a"), "orphan", "Orphan"),
    ],
)
async def test_the_one_delete_has_its_policy_and_both_preconditions(
    scene, watched, proxy, body, cascade, policy
):
    stored = scene.add(body)["metadata"]
    kind = finis.Kind(body["apiVersion"], body["kind"])
    async with deleting(watched, kind, "a", cascade=cascade):
        if HOLD in stored.get("finalizers", ()):
            await until(lambda: scene.is_deleting(body))
            scene.release(body)
    assert scene.now(body) is None
    (request,) = proxy.requests(verb="delete")
    assert request.json == {
        "propagationPolicy": policy,
        "preconditions": {key: stored[key] for key in ("uid", "resourceVersion")},
    }
    await until(lambda: not open_watches(proxy))


async def test_a_finalizer_that_lands_first_changes_the_policy(scene, watched, proxy):
    parent = scene.add(config_map("a"))
    child = scene.add(config_map("child", owners=[parent]))
    with proxy.pause(verb="delete") as paused:
        async with deleting(watched, ConfigMap, "a"):
            await until(lambda: paused.hits)
            scene.patch(parent, finalizers=[HOLD])
            paused.release()
            await until(lambda: scene.is_deleting(parent))
            assert scene.now(parent)["metadata"]["finalizers"] == [HOLD]
            scene.release(parent)
    assert scene.now(child) is None


async def test_an_object_that_is_deleting_gets_no_second_delete(scene, watched, proxy):
    held = scene.add(config_map("a", held=True))
    scene.remove(held)
    async with deleting(watched, ConfigMap, "a"):
        (watch,) = await until(lambda: open_watches(proxy))
        assert watch.query["fieldSelector"] == "metadata.name=a"
        scene.release(held)
    assert proxy.count(verb="delete") == 0


async def test_a_second_delete_can_still_save_the_dependents(scene, kube):
    parent = scene.add(config_map("a", held=True))
    child = scene.add(config_map("child", owners=[parent]))
    scene.remove(parent)
    async with deleting(kube, ConfigMap, "a", cascade="orphan"):
        await until(lambda: "ownerReferences" not in scene.now(child)["metadata"])
        scene.release(parent)
    assert scene.is_intact(child)


async def test_a_second_delete_can_stop_waiting_for_the_dependents(scene, kube):
    parent = scene.add(config_map("a"))
    child = scene.add(config_map("child", owners=[parent], held=True))
    scene.remove(parent, propagationPolicy="Foreground")
    await until(lambda: scene.is_deleting(child))
    await kube.delete_and_wait(ConfigMap, "a", cascade="background", timeout=90)
    assert scene.now(parent) is None
    scene.release(child)


@pytest.mark.parametrize(
    ("finalizer", "cascade"), [("foregroundDeletion", "auto"), ("orphan", "background")]
)
async def test_an_object_made_with_the_collectors_finalizer_goes(scene, kube, finalizer, cascade):
    made = scene.add(config_map("a", metadata={"finalizers": [finalizer]}))
    await kube.delete_and_wait(ConfigMap, "a", cascade=cascade)
    assert scene.now(made) is None


async def test_a_namesake_is_neither_deleted_nor_waited_for(scene, watched, proxy):
    old = scene.add(config_map("a", held=True))
    stale = await watched.get(ConfigMap, "a")
    with proxy.hold_watches():
        async with deleting(watched, ConfigMap, "a"):
            await until(lambda: scene.is_deleting(old) and open_watches(proxy))
            scene.release(old)
            new = scene.add(config_map("a", held=True))
            # Only a relist can now show that the old one has gone.
            proxy.expire_watches()
    await watched.delete_and_wait(stale)
    assert scene.is_intact(new)


async def test_a_dead_watch_does_not_turn_success_into_a_time_out(scene, watched, proxy):
    held = scene.add(config_map("a", held=True))
    with proxy.hold_watches(), proxy.pause(verb="delete", after=True) as reply:
        async with deleting(watched, ConfigMap, "a", timeout=0.2):
            await until(lambda: reply.hits)
            scene.release(held)
            reply.release()


async def test_a_lost_reply_to_the_delete_is_no_failure(scene, watched, proxy):
    thing = scene.add(gadget("a"))
    lost = proxy.drop_reply(verb="delete")
    await watched.delete_and_wait(scene.Gadget, "a")
    assert lost.hits == 1
    assert scene.now(thing) is None


async def test_children_outlive_the_cleanup_and_are_gone_on_return(scene, kube):
    parent = scene.add(config_map("parent", held=True))
    child = scene.add(manifest("v1", "Secret", "child", owners=[parent]))
    grandchild = scene.add(config_map("grandchild", owners=[child], held=True))
    keeper = scene.add(config_map("keeper"))
    shared = scene.add(config_map("shared", owners=[parent, keeper]))
    async with deleting(kube, ConfigMap, "parent") as call:
        await until(lambda: scene.is_deleting(parent))
        # The collector takes events in order: once it has done this, it has seen the parent's.
        probe = scene.add(config_map("probe"))
        await kube.delete_and_wait(ConfigMap, probe["metadata"]["name"])
        assert scene.is_intact(child)
        assert scene.is_intact(grandchild)
        late = scene.add(config_map("made-by-the-cleanup", owners=[parent], held=True))
        scene.release(parent)
        await until(lambda: scene.is_deleting(grandchild) and scene.is_deleting(late))
        assert not call.done()
        scene.release(grandchild)
        await until(lambda: scene.now(grandchild) is None)
        assert not (await asyncio.wait([call], timeout=1))[0]
        scene.release(late)
    assert scene.is_intact(shared)


@pytest.mark.parametrize("adopted", [True, False])
async def test_a_child_that_is_adopted_or_orphaned_meanwhile_is_not_waited_for(
    scene, kube, adopted
):
    parent = scene.add(config_map("parent", held=True))
    child = scene.add(config_map("child", owners=[parent]))
    grandchild = scene.add(config_map("grandchild", owners=[child]))
    owners = [parent, scene.add(config_map("keeper"))] if adopted else []
    async with deleting(kube, ConfigMap, "parent"):
        await until(lambda: scene.is_deleting(parent))
        scene.patch(child, ownerReferences=list(map(reference, owners)))
        scene.release(parent)
    assert scene.is_intact(child)
    assert scene.is_intact(grandchild)


async def test_a_user_who_may_only_get_and_delete(scene):
    held = scene.add(config_map("a", held=True))
    kubeconfig = user_with_role(scene.plane, scene.namespace, rule("get delete", "configmaps"))
    async with finis.connect(kubeconfig) as kube:
        with pytest.raises(finis.Stuck) as stuck:
            await kube.delete_and_wait(ConfigMap, "a", timeout=0.2)
        assert [blocker.finalizer for blocker in stuck.value.diagnosis.blockers] == [HOLD]
        seen = []
        async with deleting(kube, ConfigMap, "a", on_change=seen.append):
            await until(lambda: seen)
            scene.patch(held, labels={"polled": "yes"})
            await until(lambda: seen[-1].labels)
            scene.release(held)
        with pytest.raises(finis.Forbidden, match=f"Secret {scene.namespace}/other"):
            await kube.delete_and_wait(Secret, "other")


async def test_a_dependent_that_may_only_be_listed_is_waited_for(scene):
    parent = scene.add(config_map("parent", held=True))
    child = scene.add(manifest("v1", "Secret", "child", owners=[parent], held=True))
    rules = rule("get delete", "configmaps"), rule("list", "secrets")
    async with (
        finis.connect(user_with_role(scene.plane, scene.namespace, *rules)) as kube,
        deleting(kube, ConfigMap, "parent") as call,
    ):
        await until(lambda: scene.is_deleting(parent))
        scene.release(parent)
        await until(lambda: scene.is_deleting(child))
        assert not (await asyncio.wait([call], timeout=1))[0]
        scene.release(child)


async def test_stuck_has_the_diagnosis_and_the_last_state(scene, kube):
    scene.add(config_map("a", held=True, data={"k": "v"}))
    with pytest.raises(finis.Stuck, match=f"ConfigMap {scene.namespace}/a .*{HOLD}") as stuck:
        await kube.delete_and_wait(ConfigMap, "a", timeout=0)
    (blocker,) = stuck.value.diagnosis.blockers
    assert (blocker.cause, blocker.finalizer) == ("finalizer", HOLD)
    assert blocker.remedies
    assert stuck.value.last.deleting
    assert stuck.value.last["data"] == {"k": "v"}


async def test_stuck_names_the_dependent_that_remains(scene, kube):
    parent = scene.add(config_map("parent", held=True))
    child = scene.add(config_map("child", owners=[parent], held=True))
    scene.remove(child)

    def release(state):
        if state.deleting and scene.now(parent):
            scene.release(parent)

    with pytest.raises(finis.Stuck, match=r"parent is gone, but .*child") as stuck:
        await kube.delete_and_wait(ConfigMap, "parent", timeout=1, on_change=release)
    assert [diagnosis.object.name for diagnosis in stuck.value.diagnoses] == ["child"]
    with pytest.raises(finis.Stuck, match=r"parent is gone, but .*child"):
        await kube.delete_and_wait(finis.Object.from_dict(parent), timeout=0)


async def test_an_outage_does_not_hide_a_dependent(scene, watched, proxy, monkeypatch):
    parent = scene.add(config_map("parent", held=True))
    child = scene.add(manifest("v1", "Secret", "child", owners=[parent], held=True))
    with proxy.fail(503, times=None, verb="list", resource="secrets"), monkeypatch.context() as m:
        m.setattr("finis._kube.scan._PATIENCE_SECONDS", 0)
        with pytest.raises(finis.ApiError, match="cannot list secrets"):
            await watched.delete_and_wait(ConfigMap, "parent")
    assert scene.is_intact(parent)

    # Enough failures to outlast one request's own retries.
    attempts = proxy.count(verb="list", resource="secrets")
    proxy.fail(503, times=attempts, verb="list", resource="secrets")
    async with deleting(watched, ConfigMap, "parent"):
        await until(lambda: scene.is_deleting(parent))
        await until(lambda: open_watches(proxy, resource="secrets"))
        scene.release(child)
        scene.release(parent)
    assert scene.now(child) is None


async def test_a_failing_diagnosis_does_not_hide_the_time_out(scene, kube, monkeypatch):
    async def broken(*args):
        raise KeyError("a bug")

    monkeypatch.setattr("finis._diagnosis.why.diagnose", broken)
    scene.add(config_map("a", held=True))
    with pytest.raises(finis.Stuck) as stuck:
        await kube.delete_and_wait(ConfigMap, "a", timeout=0)
    assert [blocker.finalizer for blocker in stuck.value.diagnosis.blockers] == [HOLD]
    assert "a bug" in str(stuck.value.diagnosis)


async def test_on_change_gets_each_state_whole_and_in_order(scene, kube):
    held = scene.add(config_map("a", held=True, data={"k": "v"}))
    seen = []
    async with deleting(kube, ConfigMap, "a", on_change=seen.append):
        await until(lambda: seen and seen[-1].deleting)
        for step in "12":
            scene.patch(held, labels={"step": step})
        scene.release(held)
    states = [(bool(state.deleting), state.labels.get("step")) for state in seen]
    assert states[:4] == [(False, None), (True, None), (True, "1"), (True, "2")]
    assert all(state["data"] == {"k": "v"} for state in seen)


async def test_one_callers_end_leaves_the_shared_watch_to_the_others(scene, watched, proxy):
    bodies = [scene.add(config_map(name, held=True)) for name in "abc"]

    def fussy(state):
        if state.labels:
            raise ZeroDivisionError

    cancelled = asyncio.create_task(watched.delete_and_wait(ConfigMap, "a"))
    await until(lambda: scene.is_deleting(bodies[0]))
    failing = asyncio.create_task(watched.delete_and_wait(ConfigMap, "b", on_change=fussy))
    async with deleting(watched, ConfigMap, "c"):
        await until(lambda: all(map(scene.is_deleting, bodies)))
        cancelled.cancel()
        scene.patch(bodies[1], labels={"k": "v"})
        with pytest.raises(ZeroDivisionError):
            await failing
        with pytest.raises(asyncio.CancelledError):
            await cancelled
        scene.release(bodies[2])
    await until(lambda: not open_watches(proxy))


async def test_concurrent_calls_share_one_watch_and_few_scans(scene, watched, proxy, kube):
    parents = scene.add_all(config_map(f"p{i}", held=True) for i in range(100))
    scene.add_all(manifest("v1", "Secret", f"c{i}", owners=[p]) for i, p in enumerate(parents[:20]))

    async def all_deleting():
        listed = [obj for obj in await kube.list(ConfigMap) if obj.finalizers]
        return all(obj.deleting for obj in listed) and listed

    async with asyncio.TaskGroup() as tasks:
        for parent in parents:
            tasks.create_task(watched.delete_and_wait(ConfigMap, parent["metadata"]["name"]))
        held = await until(all_deleting)
        await until(lambda: len(open_watches(proxy)) == 2)
        for obj in held:
            tasks.create_task(kube.remove_finalizer(obj, HOLD))
    assert await kube.list(Secret) == []
    assert proxy.count(verb="watch") <= 4
    assert proxy.count(verb="list", resource="roles") <= 15


@pytest.mark.parametrize("options", [{"cascade": "Foreground"}, {"timeout": -1}, {"timeout": "5m"}])
async def test_bad_arguments_delete_nothing(scene, kube, options):
    body = scene.add(config_map("a"))
    with pytest.raises(finis.InputError, match=next(iter(options))):
        await kube.delete_and_wait(ConfigMap, "a", **options)
    assert scene.is_intact(body)
