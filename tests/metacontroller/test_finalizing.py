"""The finalize hook, and what happens to its finalizer when the controller changes or goes."""

import pytest

from finis.names import METACONTROLLER_HOLD, METACONTROLLER_NAMESPACE_HOLD
from tests.metacontroller.rig import TYPES, config_map, finalizer, manifest, rule
from tests.support import crd_name, drop_version, eventually, install_crd, run_finis, unique

OTHER = "meta.test/hold"
DONE = {"finalized": True}
both_kinds = pytest.mark.parametrize("make", ["decorator", "composite"])


def wanting(*names, **reply):
    def answer(call):
        field = "attachments" if "object" in call.json else "children"
        return {field: [config_map(name) for name in names], **reply}

    return answer


def held(rig, controller, name="p", kind="Widget", **fields):
    parent = rig.parent(name, kind, **fields)
    eventually(lambda: finalizer(controller) in rig.finalizers(parent))
    return parent


def gone(rig, *objects):
    eventually(lambda: not any(map(rig.read, objects)))


@both_kinds
def test_the_finalizer_comes_first_and_goes_last(rig, make):
    controller = getattr(rig, make)(
        rule("ConfigMap"), sync=wanting("a", "b"), finalize=wanting("a")
    )
    parent = rig.parent(metadata={"finalizers": [OTHER]})
    rig.wait("ConfigMap", "b")
    ours = f"metacontroller.io/{make}controller-{controller['metadata']['name']}"
    assert rig.hooks.calls()[0].parent["metadata"]["finalizers"] == [OTHER, ours]

    rig.delete(parent)
    call = rig.poke(parent, "finalize")
    assert call.json["finalizing"] is True
    assert (rig.get("ConfigMap", "b"), rig.finalizers(parent)) == (None, [OTHER, ours])

    rig.hooks.replies["finalize"] = wanting(status={"last": "word"}, **DONE)
    # It is still called while others hold the parent.
    rig.poke(parent, "finalize")
    assert (rig.finalizers(parent), rig.field(parent, "status", "last")) == ([OTHER], "word")
    assert (rig.get("ConfigMap", "a") is None) == (make == "decorator")
    rig.hooks.replies["finalize"] = wanting("late")
    rig.poke(parent, "finalize")
    assert (rig.get("ConfigMap", "late"), rig.finalizers(parent)) == (None, [OTHER])
    assert not any(call.json["finalizing"] for call in rig.hooks.calls("sync"))
    rig.patch(parent, {"metadata": {"finalizers": None}})


@both_kinds
def test_only_a_failed_delete_holds_a_parent_that_stopped_matching(rig, make):
    finalize = wanting("Invalid_Name", **DONE)
    controller = getattr(rig, make)(rule("ConfigMap"), sync=wanting("a"), finalize=finalize)
    parent = held(rig, controller)
    child = rig.wait("ConfigMap", "a")
    with rig.proxy.fail(403, times=None, verb="delete"):
        rig.patch(parent, {"metadata": {"labels": None}})
        rig.event(parent, "SyncError", "cannot delete ConfigMap")
        assert rig.finalizers(parent) == [finalizer(controller)]
    rig.patch(parent, {"spec": {"wake": 1}})
    eventually(lambda: rig.finalizers(parent) == [])
    assert rig.read(child) is None
    rig.rest()


def test_no_hook_is_called_before_the_finalizer_is_stored(rig):
    with rig.proxy.fail(403, times=None, verb="write", resource="widgets"):
        rig.decorator(sync={}, finalize={})
        rig.event(rig.parent(), "SyncError", "cannot update Widget")
        assert rig.hooks.calls() == []
    eventually(rig.hooks.calls)


@both_kinds
def test_a_finalize_hook_alone(rig, make):
    controller = getattr(rig, make)(finalize=DONE, customize={})
    parent = held(rig, controller)
    rig.rest()
    assert (rig.hooks.calls(), rig.events(parent), rig.field(parent, "status")) == ([], [], None)
    rig.delete(parent)
    gone(rig, parent)
    assert rig.hooks.calls("finalize")


@both_kinds
def test_a_sync_hook_cannot_say_finalized(rig, make):
    parent = held(rig, getattr(rig, make)(sync=DONE, finalize={}))
    rig.poke(parent)
    assert rig.proxy.count(verb="patch", resource="widgets") == 1


def test_without_the_hook_the_finalizer_is_removed_and_terminating_parents_are_synced(rig):
    name = unique("c")
    ours = f"metacontroller.io/decoratorcontroller-{name}"
    unselected = rig.parent("u", metadata={"finalizers": [ours], "labels": {"case": "other"}})
    dying = rig.parent("d", metadata={"finalizers": [ours, OTHER]})
    rig.delete(dying)
    controller = rig.decorator(rule("ConfigMap"), name=name, sync=wanting("a", labels={"x": "y"}))
    eventually(lambda: rig.finalizers(unselected) == [])
    rig.poke(dying)
    assert (rig.finalizers(dying), rig.field(dying, "metadata", "labels", "x")) == ([OTHER], "y")
    assert (rig.get("ConfigMap", "a"), rig.hooks.calls(parent="u")) == (None, [])
    assert rig.finalizers(controller) == []
    rig.patch(dying, {"metadata": {"finalizers": None}})


def test_children_are_left_to_the_garbage_collector_in_a_foreground_deletion(rig):
    slow = config_map("slow", {"finalizers": [OTHER]})
    controller = rig.decorator(
        rule("ConfigMap"),
        resources=[rig.parents("Secret")],
        sync={"attachments": [slow]},
        finalize=wanting("new"),
    )
    parent = held(rig, controller, kind="Secret")
    rig.wait("ConfigMap", "slow")
    rig.proxy.forget()
    rig.delete(parent, "Foreground")
    rig.poke(parent, "finalize")
    assert "foregroundDeletion" in rig.finalizers(parent)
    assert rig.writes(resource="configmaps") == []
    rig.patch(slow, {"metadata": {"finalizers": None}})
    rig.patch(parent, {"metadata": {"finalizers": None}})


@both_kinds
def test_a_controller_that_is_deleted_serves_its_parents_until_they_are_finalized(rig, make):
    controller = getattr(rig, make)(rule("ConfigMap"), sync={}, finalize=DONE)
    rig.hooks.replies["sync"] = lambda call: wanting(call.parent["metadata"]["name"])(call)
    live, unlabelled = held(rig, controller, "live"), held(rig, controller, "unlabelled")
    child = rig.wait("ConfigMap", "live")
    assert rig.finalizers(controller) == [METACONTROLLER_HOLD]
    rig.delete(controller)
    event = rig.event(controller, "AwaitingParents", f"Widget {rig.namespace}/live")
    assert "spec.hooks.finalize" in event["message"]
    late = rig.parent("late")
    rig.delete(child)
    rig.wait("ConfigMap", "live")
    assert rig.finalizers(live) == [finalizer(controller)] and rig.hooks.calls("finalize") == []

    rig.patch(unlabelled, {"metadata": {"labels": None}})
    eventually(lambda: rig.finalizers(unlabelled) == [])
    assert rig.read(controller)
    rig.delete(live)
    gone(rig, live, controller)
    assert rig.hooks.calls("finalize", "live") and rig.hooks.calls("finalize", "unlabelled")
    assert (rig.finalizers(late), rig.hooks.calls(parent="late")) == ([], [])


def test_removing_the_hook_is_the_way_out_even_if_the_controller_cannot_start(rig):
    controller = rig.decorator(sync={}, finalize={})
    dying = held(rig, controller)
    rig.patch(controller, {"spec": {"attachments": [rule("Part", resource="absents")]}})
    rig.delete(dying)
    rig.delete(controller)
    rig.event(controller, "AwaitingParents")
    rig.patch(controller, {"spec": {"hooks": {"finalize": None}}})
    gone(rig, dying, controller)


def test_removing_the_hook_releases_parents_and_the_controller(rig):
    controller = rig.decorator(sync={}, finalize={})
    live, dying = held(rig, controller, "live"), held(rig, controller, "dying")
    rig.delete(dying)
    rig.patch(controller, {"spec": {"hooks": {"finalize": None}}})
    gone(rig, dying)
    eventually(lambda: rig.finalizers(live) == rig.finalizers(controller) == [])
    assert not rig.field(controller, "metadata", "annotations")


def test_a_type_that_is_dropped_while_nothing_runs(rig):
    controller = rig.decorator(resources=[rig.parents(), rig.parents("Part")], sync={}, finalize={})
    kept = held(rig, controller, "kept")
    live, dying = held(rig, controller, "live", "Part"), held(rig, controller, "dying", "Part")
    rig.stop()
    rig.delete(dying)
    rig.patch(controller, {"spec": {"resources": [rig.parents()]}})
    rig.hooks.replies["finalize"] = DONE
    rig.start()
    gone(rig, dying)
    assert {call.parent["metadata"]["name"] for call in rig.hooks.calls("finalize")} == {"dying"}
    rig.event(controller, "AwaitingParents", f"Part {rig.namespace}/live")
    rig.delete(live)
    gone(rig, live)
    assert rig.hooks.calls("finalize", "live")
    annotations = {METACONTROLLER_HOLD: "widgets.meta.test"}
    eventually(lambda: rig.field(controller, "metadata", "annotations") == annotations)
    eventually(lambda: not any(r.open for r in rig.proxy.requests(verb="watch", resource="parts")))
    assert rig.finalizers(kept) == [finalizer(controller)]


def test_a_controller_stays_while_its_parents_cannot_be_listed(idle):
    idle.start(namespace=idle.namespace)
    controller = idle.decorator(sync={}, finalize=DONE)
    parent = held(idle, controller)
    assert idle.finalizers(controller) == [METACONTROLLER_NAMESPACE_HOLD + idle.namespace]
    with idle.proxy.fail(403, times=None, verb="list", resource="widgets"):
        idle.delete(controller)
        idle.event(controller, "AwaitingParents", "cannot be listed")
        idle.delete(parent)
        assert idle.read(controller)
    gone(idle, parent, controller)


def test_the_name_of_a_controller_with_a_finalize_hook(rig):
    long = rig.decorator(name=unique("n" * 35), sync={}, finalize={})
    parent = held(rig, rig.decorator(name=unique("n" * 34), sync={}, finalize={}))
    rig.event(long, "CreateError", "at most 43 characters")
    rig.event(rig.decorator(name=unique("n" * 200), sync={}), "Started")
    assert (len(rig.events(long)), rig.finalizers(long), rig.events(parent)) == (1, [], [])


def test_handing_back(rig, kubeconfig):
    def hand_back(*flags):
        selector = f"--target-label-selector={rig.selector}"
        return run_finis("metacontroller", "--hand-back", selector, *flags, kubeconfig=kubeconfig)

    plain, busy = rig.decorator(sync={}, finalize={}), rig.composite(sync={}, finalize={})
    parent = held(rig, plain)
    eventually(lambda: len(rig.finalizers(parent)) == 2)
    rig.stop()
    rig.delete(busy)
    assert "No controller object has" in hand_back("-n", "elsewhere").stdout
    assert "would be handed back" in hand_back("--dry-run").stdout
    assert rig.finalizers(plain) == [METACONTROLLER_HOLD]

    done = hand_back()
    assert done.stdout == f"DecoratorController {plain['metadata']['name']} is handed back\n"
    assert done.returncode == 1 and f"still on Widget {rig.namespace}/p" in done.stderr
    assert rig.read(plain)["metadata"].keys().isdisjoint({"finalizers", "annotations"})
    assert (rig.finalizers(busy), len(rig.finalizers(parent))) == ([METACONTROLLER_HOLD], 2)


def test_each_hook_has_its_own_version(rig):
    rig.composite(rule("ConfigMap"), sync=wanting("a"), finalize=rig.hook("finalize", DONE, "v2"))
    parent = rig.parent()
    eventually(lambda: list(rig.hooks.last().children["ConfigMap.v1"]) == ["a"])
    rig.delete(parent)
    gone(rig, parent)
    assert list(rig.hooks.last("finalize").children["ConfigMap.v1"]) == [f"{rig.namespace}/a"]


def test_a_controller_that_may_not_be_written_runs_and_leaves_its_parents_waiting(rig, caplog):
    with rig.proxy.fail(403, times=None, verb="write", resource="decoratorcontrollers"):
        controller = rig.decorator(sync={}, finalize=DONE)
        rig.event(controller, "NarrowRole", "cannot patch DecoratorController")
        parent = held(rig, controller)
        rig.event(rig.decorator(resources=[rig.parents("Part")], finalize=DONE), "Started")
        assert caplog.text.count("Controller objects get no finalizer") == 1
        rig.delete(controller)
        rig.event(controller, "Stopped")
    rig.delete(parent)
    assert rig.finalizers(parent) == [finalizer(controller)]
    rig.decorator(name=controller["metadata"]["name"], finalize=DONE)
    gone(rig, parent)


def test_an_uninstall_that_deletes_the_hooks_secret_first(rig, monkeypatch):
    def finalize(call):
        return {"finalized": "spec" in call.parent}

    monkeypatch.setattr("finis.controllers.metacontroller._credentials._FRESH_SECONDS", 0)
    secret = rig.create(manifest("Secret", "s", stringData={"token": "t"}))
    token = {"secretRef": {"name": "s", "namespace": rig.namespace, "key": "token"}}
    controller = rig.decorator(finalize=rig.hook("finalize", finalize, authorization=token))
    parent = held(rig, controller)
    for obj in (secret, parent, controller):
        rig.delete(obj)
    rig.event(controller, "Started", "generation 2")
    rig.patch(parent, {"spec": {"done": True}})
    gone(rig, parent, controller)
    assert rig.hooks.last("finalize").headers["Authorization"] == "Bearer t"


@both_kinds
def test_an_uninstall_that_deletes_a_childs_crd_first(rig, make, monkeypatch):
    api_version = f"{unique('early')}.meta.test/v1"
    monkeypatch.setitem(TYPES, "Early", (api_version, "earlys", True))
    kind = install_crd(rig.plane, api_version, "Early")
    crd = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{crd_name(kind)}"
    controller = getattr(rig, make)(rule("Early"), sync={}, finalize=DONE)
    first, second = (held(rig, controller, name) for name in ("first", "second"))

    # The objects of a version that was dropped are still there, and the hook has to see them.
    drop_version(rig.plane, kind)
    eventually(lambda: rig.patch(first, {"spec": {"n": unique("n")}}) and rig.events(first))
    rig.delete(first)
    rig.event(controller, "CreateError", "'earlys'")
    assert rig.hooks.calls("finalize") == []

    rig.plane.request("DELETE", crd)
    eventually(lambda: rig.read(first) is None)
    rig.delete(controller)
    rig.event(controller, "AwaitingParents")
    rig.delete(second)
    eventually(lambda: rig.read(controller) is None)
    assert rig.hooks.last("finalize", "second").children == {f"Early.{api_version}": {}}
