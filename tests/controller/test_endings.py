"""What a cleanup waits for, what it still finds, and what is nobody else's to touch."""

import asyncio
import dataclasses

import pytest

import finis
from finis._controller import jobs
from finis._controller.rules.holds import is_deadlocked
from finis._controller.rules.installations import Installation, is_anothers
from finis.kinds import ClusterRole, ConfigMap, Job, Namespace, Pod, Secret
from finis.names import OWNER_ANNOTATION
from tests.controller.rig import FINALIZER, Plain, Rig, Widget, config_map, controller, overtake
from tests.controller.test_jobs import end, job, next_pod
from tests.controller.test_related import HELD, holding, secret
from tests.support import new_namespace, until


def role(obj):
    head = {"apiVersion": ClusterRole.api_version, "kind": "ClusterRole"}
    return {**head, "metadata": {"name": f"{obj.namespace}-{obj.name}"}}


def noting(cleaned):
    async def cleanup(obj, ctx):
        cleaned.append(obj.name)
        return finis.DONE

    return cleanup


@pytest.mark.parametrize("job_goes_first", [False, True])
async def test_a_cleanup_waits_for_the_pods_of_reconciles_jobs(rig, monkeypatch, job_goes_first):
    monkeypatch.setattr(jobs, "_POLL_SECONDS", 0.1)
    cleaned = []
    operator = controller(lambda o, ctx: ctx.job("create", job()), noting(cleaned), owns=[Job])
    async with rig.running(operator):
        widget = await rig.make()
        pod = await rig.kube.add_finalizer(await next_pod(rig), "example.com/still-at-work")
    if job_goes_first:
        await rig.kube.delete(Job, pod.controller.name)
    await rig.kube.delete(widget)
    async with rig.running(operator):
        await rig.when(pod, lambda o: o.deleting)
        await rig.says(
            widget, "Waiting", "waiting for Pod" if job_goes_first else "waiting for Job"
        )
        assert not cleaned
        await end(rig, pod)
        await rig.kube.remove_finalizer(pod, "example.com/still-at-work")
        await rig.gone(widget)
    assert cleaned == ["w"]


async def test_a_job_that_gets_no_pod_says_why(rig, monkeypatch):
    monkeypatch.setattr(jobs, "_POLL_SECONDS", 0.1)
    strict = {"pod-security.kubernetes.io/enforce": "restricted"}
    await rig.kube.patch(Namespace, rig.namespace, {"metadata": {"labels": strict}})
    async with rig.running(controller(lambda o, ctx: ctx.job("create", job()), owns=[Job])):
        await rig.says(await rig.make(), "Waiting", "has no Pod: violates PodSecurity")
    await rig.kube.delete((await rig.kube.list(Job))[0])
    assert not await rig.kube.list(Pod)


@pytest.mark.parametrize("how", ["foreground", "namespace"])
async def test_a_once_child_outlives_the_cleanup(rig, collector, how):
    async def cleanup(obj, ctx):
        if not obj.spec.get("go"):
            raise finis.Wait("not yet", seconds=600)
        found.append(ctx.get(Secret, "login"))
        return finis.DONE

    def reconcile(obj, ctx):
        ctx.child(secret("login"), once=True)

    found = []
    async with rig.running(controller(reconcile, cleanup, owns=[Secret], reads=[Secret])):
        widget = await rig.make()
        first = await rig.exists(Secret, "login")
        # While its parent lives on, it may be deleted, and is made anew.
        await rig.kube.delete(first)
        await rig.gone(first)
        login = await rig.exists(Secret, "login")
        if how == "namespace":
            await rig.kube.delete(Namespace, rig.namespace)
            await until(lambda: refuses(rig))
            # As the namespace's controller may, before it gets to the parent.
            await rig.kube.delete(login)
            await rig.settled()
        await rig.kube.delete(widget, cascade="background" if how == "namespace" else how)
        await rig.when(login, lambda o: o.deleting)
        await rig.says(widget, "Waiting", "not yet")
        await rig.kube.patch(widget, {"spec": {"go": True}})
        await rig.gone(login)
        await rig.gone(widget)
    assert [obj.uid for obj in found] == [login.uid]


@pytest.mark.parametrize("held", [False, True])
async def test_a_once_child_elsewhere_outlives_the_cleanup_and_no_more(rig, control_plane, held):
    def cleanup(obj, ctx):
        if not obj.spec.get("go"):
            raise finis.Wait("not yet", seconds=600)
        found.append(ctx.get(Secret, "login", namespace=far))
        return finis.DONE

    def reconcile(obj, ctx):
        ctx.child(secret("login") | {"metadata": {"name": "login", "namespace": far}}, once=True)
        if held:
            ctx.hold(Secret, "login", namespace=far)
        ctx.status["made"] = True

    found, far = [], new_namespace(control_plane, "far")
    operator = controller(reconcile, cleanup, owns=[Secret], reads=[Secret])
    async with rig.running(operator, namespace=[rig.namespace, far]):
        widget = await rig.when(await rig.make(), lambda o: o.status.get("made"))
        if not held:
            first = await rig.exists(Secret, "login", far)
            await rig.kube.delete(first)
            await rig.gone(first)
        login = await rig.exists(Secret, "login", far)
        await rig.kube.delete(widget)
        await rig.says(widget, "Waiting", "not yet")
        await rig.kube.delete(login)
        await rig.settled()
        await rig.kube.patch(widget, {"spec": {"go": True}})
        await rig.gone(login)
        await rig.gone(widget)
    assert [obj.uid for obj in found] == [login.uid]


async def test_a_copy_of_a_child_takes_none_of_the_originals_ties(rig, control_plane):
    def reconcile(obj, ctx):
        copy = ctx.child(secret("login"), once=True).to_dict()
        copy["metadata"]["namespace"] = far
        copy["metadata"]["finalizers"].append("example.com/the-originals")
        ctx.child(copy)

    far = new_namespace(control_plane, "far")
    async with rig.running(controller(reconcile, owns=[Secret]), namespace=[rig.namespace, far]):
        widget = await rig.make()
        copy = await rig.exists(Secret, "login", far)
        assert not (copy.owners or copy.finalizers)
        await rig.kube.delete(widget)
        await rig.gone(copy)


async def refuses(rig):
    try:
        await rig.kube.create(config_map("probe"), dry_run=True)
    except finis.NamespaceTerminating:
        return True
    return False


async def test_a_once_child_is_released_though_its_parent_went_while_we_were_down(rig):
    operator = controller(lambda obj, ctx: ctx.child(config_map("login"), once=True))
    async with rig.running(operator):
        widget = await rig.when(await rig.make(), lambda o: o.status)
    await rig.kube.delete(await rig.kube.remove_finalizer(widget, FINALIZER))
    login = await rig.kube.delete(ConfigMap, "login")
    async with rig.running(operator):
        await rig.gone(login)


async def test_a_kind_that_owns_no_longer_names_is_not_stranded(rig):
    async with rig.running(controller(lambda o, ctx: ctx.child(role(o)), owns=[ClusterRole])):
        living, ending = [await rig.when(await rig.make(n), lambda o: o.status) for n in "ab"]
    await rig.kube.delete(ending)
    refusal = rig.proxy.fail(403, times=None, resource="clusterroles")
    async with rig.running(controller(lambda obj, ctx: None)):
        await rig.says(ending, "Blocked", "ClusterRole")
        refusal.release()
        await asyncio.gather(rig.poke(living), rig.poke(ending))
        await rig.gone(ending)
        await rig.when(living, lambda o: "kinds.finis.dev/test" not in o.annotations)
    assert not any([await rig.find(ClusterRole, f"{rig.namespace}-{name}") for name in "ab"])


async def test_an_orphaning_delete_while_we_were_down_shows_in_the_siblings(rig, collector):
    def reconcile(obj, ctx):
        ctx.child(role(obj))
        ctx.child(config_map(obj.name))

    operator = controller(reconcile, owns=[ClusterRole, ConfigMap])
    async with rig.running(operator):
        kept, dropped = [await rig.when(await rig.make(n), lambda o: o.status) for n in "ab"]
    await rig.kube.delete(dropped)
    await rig.when(
        await rig.kube.delete(kept, cascade="orphan"), lambda o: "orphan" not in o.finalizers
    )
    async with rig.running(operator):
        await asyncio.gather(rig.gone(kept), rig.gone(dropped))
    assert await rig.find(ClusterRole, f"{rig.namespace}-b") is None
    spared = await rig.kube.get(ClusterRole, f"{rig.namespace}-a")
    assert OWNER_ANNOTATION not in spared.annotations


async def test_a_replaced_finalizer_stays_until_a_reconcile_has_adopted(rig):
    def reconcile(obj, ctx):
        if not obj.spec.get("go"):
            raise OSError

    old = "old.example.com/copies"
    async with rig.running(controller(reconcile, None, replaces=[old])):
        early, late = [await rig.says(await rig.make(n, finalizers=[old]), "Error") for n in "ab"]
        await rig.kube.delete(early)
        await rig.says(early, "Blocked", "kubectl patch widget.controller.example.com/a")
        await rig.kube.patch(late, {"spec": {"go": True}})
        await rig.when(late, lambda o: not o.finalizers)
    await rig.kube.remove_finalizer(early, old)


async def test_a_held_object_of_our_own_kind_is_cleaned_up_after_its_holder(rig):
    def reconcile(obj, ctx):
        if "base" in obj.spec:
            ctx.hold(Widget, obj.spec["base"])
        ctx.status["made"] = True

    cleaned, bases = [], {"base": None, "clone": "base", "a": "b", "b": "a"}
    made = [await rig.make(n, spec={"base": base} if base else {}) for n, base in bases.items()]
    async with rig.running(controller(reconcile, noting(cleaned), reads=[Widget])):
        base, clone, *circle = [await rig.when(o, lambda o: o.status.get("made")) for o in made]
        await rig.kube.delete(base)
        await rig.says(base, "Waiting", "clone to stop holding it")
        await rig.kube.delete(clone)
        await rig.gone(base)
        assert cleaned == ["clone", "base"]
        await asyncio.gather(*map(rig.kube.delete, circle))
        await asyncio.gather(*map(rig.gone, circle))


def test_only_a_circle_of_deleted_holders_is_a_deadlock():
    def holder(uid, deleting=True):
        metadata = {"uid": uid, "deletionTimestamp": "2026-01-01T00:00:00Z" if deleting else None}
        return finis.Object.from_dict({"metadata": metadata}, Widget)

    assert is_deadlocked("a", {"a": [holder("b")], "b": [holder("a")]})
    assert not is_deadlocked("a", {"a": [holder("b")]})
    assert not is_deadlocked("a", {"a": [holder("b", False)], "b": [holder("a")]})
    assert not is_deadlocked("a", {"a": [holder("b")], "b": [holder("a"), holder("c")]})


async def test_controllers_of_one_name_leave_each_others_holds_alone(rig):
    key, other = await rig.kube.create(secret("key")), Rig(rig.kube, rig.proxy)
    operator = controller(holding, reads=[Secret])
    async with rig.running(operator), other.running(dataclasses.replace(operator, kind=Plain)):
        first, second = [
            await rig.when(await rig.make("a", kind, spec={"secret": "key"}), lambda o: o.status)
            for kind in (Widget, Plain)
        ]
        await rig.kube.delete(first)
        await rig.when(key, lambda o: "Widget" not in o.annotations["held.finis.dev/test"])
        await asyncio.gather(rig.settled(), other.settled())
        assert (await rig.kube.refresh(key)).finalizers == HELD
        await rig.kube.delete(second)
        await rig.when(key, lambda o: not (o.finalizers or o.annotations))


async def test_a_hold_does_not_lapse_when_one_shard_takes_it_as_another_lets_go(rig):
    key, other = await rig.kube.create(secret("key")), Rig(rig.kube, rig.proxy)
    east, west = (controller(holding, reads=[Secret], when=side) for side in ("east", "west"))

    async def holder(side):
        made = await rig.make(side, spec={"secret": "key"}, labels={side: ""})
        return await rig.when(made, lambda o: o.status.get("holds"))

    async with rig.running(east):
        first = await holder("east")
        removal = rig.proxy.pause(name="key", where=lambda request: b'"remove"' in request.body)
        await rig.kube.delete(first)
        await until(lambda: removal.hits)
        async with other.running(west):
            await holder("west")
            removal.release()
            await until(lambda: removal.requests[0].status)
            await rig.settled()
    assert removal.requests[0].status == 409
    assert (await rig.kube.refresh(key)).finalizers == HELD


@pytest.mark.parametrize("style", ["selector", "predicate"])
async def test_installations_that_split_a_kind_leave_each_others_objects_alone(rig, style):
    cleaned = {"east": [], "west": []}

    def installed(region):
        def chooses(obj):
            return obj.labels.get("region") == region

        when = f"region={region}" if style == "selector" else chooses
        return controller(None, noting(cleaned[region]), when=when)

    async with rig.running(installed("east")):
        mine, moved = [await rig.held(await rig.make(n, labels={"region": "east"})) for n in "ab"]
    await rig.kube.patch(moved, {"metadata": {"labels": {"region": "nowhere"}}})
    await asyncio.gather(rig.kube.delete(mine), rig.kube.delete(moved))
    async with rig.running(installed("west")):
        await rig.settled()
    async with rig.running(installed("east")):
        await asyncio.gather(rig.gone(mine), rig.gone(moved))
    assert (sorted(cleaned["east"]), cleaned["west"]) == (["a", "b"], [])


@pytest.mark.parametrize(
    ("signed", "me", "labels", "anothers"),
    [
        (Installation("east"), Installation("west"), "west", True),
        (Installation("east"), Installation("east,gold"), "east gold", False),
        (Installation("east", lease="a/x"), Installation("west", lease="a/x"), "north", False),
        (Installation("east", lease="a/x"), Installation("east", lease="b/x"), "north", False),
        (Installation("", "p", "a/x"), Installation("", "p", "b/x"), "north", True),
        (Installation("", "p"), Installation("", "edited"), "west", False),
        (Installation("east"), Installation(), "north", False),
    ],
)
def test_whose_an_object_is(signed, me, labels, anothers):
    metadata = {"uid": "u", "labels": dict.fromkeys(labels.split(), "")}
    obj = finis.Object.from_dict({"metadata": metadata}, Widget)
    chosen = finis.Selector(me.selector or "west").matches(obj.labels)
    assert is_anothers(obj, signed.text_for(obj), me, lambda _: chosen) == anothers


async def test_all_namespaces_is_an_error_for_a_process_that_runs_for_one(rig):
    operator = controller(lambda o, ctx: ctx.list(Secret, all_namespaces=True), reads=[Secret])
    async with rig.running(operator):
        await rig.says(await rig.make(), "Error", "in all namespaces is out of reach")


async def test_a_hold_ends_though_its_overtaken_holder_is_slow_to_leave_the_record(rig):
    """Found by seed 1 of the campaign."""

    async def cleanup(obj, ctx):
        saving.append(rig.proxy.pause(verb="update", resource="secrets"))
        return finis.DONE

    saving, key = [], await rig.kube.create(secret("key"))
    async with rig.running(controller(holding, cleanup, reads=[Secret])):
        old = await rig.when(await rig.make(spec={"secret": "key"}), lambda o: o.status)
        await rig.settled()
        looks = rig.proxy.count(verb="list", resource="controllerrevisions")
        with rig.proxy.hold_watches(resource="widgets"):
            await rig.kube.delete(await rig.kube.remove_finalizer(old, FINALIZER))
            overtake(rig, old)
            await until(
                lambda: rig.proxy.count(verb="list", resource="controllerrevisions") > looks
            )
            await until(lambda: saving[0].hits)
            saving[0].release()
            await rig.when(key, lambda o: not o.finalizers)
