"""What cleanup needs can be neither lost nor forged."""

import json
import re
import secrets
import shlex
from dataclasses import replace

import pytest

import finis
from finis._controller import memos
from finis._loop.record.home import Revision
from finis.kinds import ConfigMap, Secret
from finis.names import SPEC_ANNOTATION
from tests.controller.rig import FINALIZER, Widget, config_map, controller, engine_of
from tests.support import until

PINS = "pins.finis.dev/test"


class Databases:
    def __init__(self):
        self.made, self.dropped = {}, []
        self.controller = controller(self.create, self.drop, reads=[Secret])

    async def create(self, obj, ctx):
        name = ctx.pin("name", secrets.token_hex(4))
        self.made.setdefault(obj.name, set()).add(name)
        if "hold" in obj.spec:
            ctx.hold(Secret, "key")
        ctx.status["name"] = name

    async def drop(self, obj, ctx):
        self.dropped.append(ctx.pinned("name"))
        return finis.DONE


async def named(rig, obj):
    return await rig.when(obj, lambda o: o.status.get("name"))


async def write_pins(rig, obj, values, manager):
    """In the form of the first release, and under any manager's name."""
    text = json.dumps({"uid": obj.uid, "values": values})
    kube = finis.Client(replace(rig.kube._api, field_manager=manager), rig.namespace)
    return await kube.patch(obj, {"metadata": {"annotations": {PINS: text}}})


async def obey(rig, obj, which):
    """Do what one of the `kubectl annotate` commands in the object's reason would."""
    message = obj.status["conditions"][0]["message"]
    _, verb, target, _, namespace, *_, note = shlex.split(re.findall("`(.*?)`", message)[which])
    type_, name = target.split("/")
    key, _, value = note.removesuffix("-").partition("=")
    assert verb == "annotate"
    kind = (await rig.kube.resource(type_)).kind
    change = {"metadata": {"annotations": {key: value or None}}}
    await rig.kube.patch(kind, name, change, namespace=namespace)
    return kind


async def test_pins_and_holds_survive_a_replace_and_their_record_goes_at_the_end(rig):
    databases, key = Databases(), await rig.kube.create({**config_map("key"), "kind": "Secret"})

    async def replaced(obj):
        fresh = (await rig.kube.refresh(obj)).to_dict()
        fresh["metadata"] = {k: fresh["metadata"][k] for k in ("name", "resourceVersion")}
        assert not (await rig.kube.replace(fresh)).annotations

    async with rig.running(databases.controller):
        up, down = [await named(rig, await rig.make(n, spec={"hold": 1})) for n in ("up", "down")]
        await replaced(up)
        await rig.when(up, lambda o: PINS in o.annotations)
        await rig.settled()
    await replaced(down)
    await rig.kube.delete(up)
    await rig.kube.delete(key)
    async with rig.running(databases.controller):
        await rig.gone(up)
        await rig.when(down, lambda o: PINS in o.annotations)
        await rig.settled()
        assert await rig.kube.refresh(key)
        await rig.kube.delete(down)
        await rig.gone(key)
        await rig.settled()
    assert databases.dropped == [up.status["name"], down.status["name"]]
    assert [len(names) for names in databases.made.values()] == [1, 1]
    assert ["migrated" in left.name for left in await rig.kube.list(Revision)] == [True]


@pytest.mark.parametrize("manager", ["kubectl-edit", "test"])
async def test_an_edited_or_invented_pin_is_not_believed(rig, manager):
    databases = Databases()
    async with rig.running(databases.controller):
        mine = await named(rig, await rig.make("mine"))
    invented = await rig.make("invented", finalizers=[FINALIZER])
    for obj in (mine, invented):
        await rig.kube.delete(await write_pins(rig, obj, {"name": "theirs"}, manager))
    async with rig.running(databases.controller):
        await rig.gone(mine)
        await obey(rig, await rig.says(invented, "Blocked", "no record"), 1)
        await rig.gone(invented)
    assert databases.dropped == [mine.status["name"], None]


@pytest.mark.parametrize("stores", [True, False], ids=["with records", "without the right to"])
async def test_old_pins_are_believed_only_if_the_controller_wrote_them(rig, stores, caplog):
    databases = Databases()
    ours = await write_pins(rig, await rig.make("ours"), {"name": "old"}, "test")
    edited = await write_pins(rig, await rig.make("edited"), {"name": "theirs"}, "kubectl-edit")
    if not stores:
        rig.proxy.fail(403, times=None, resource="controllerrevisions")
    async with rig.running(databases.controller):
        await rig.says(edited, "Blocked", "no record")
        await write_pins(rig, await named(rig, ours), {"name": "theirs"}, "kubectl-edit")
        await rig.when(ours, lambda o: "theirs" not in o.annotations[PINS])
    assert databases.made == {"ours": {"old"}}
    assert caplog.text.count("in annotations alone") == (not stores)


async def test_a_restored_object_stops_until_a_person_chooses(rig, monkeypatch):
    monkeypatch.setattr(memos, "_POLL_SECONDS", 0.05)
    databases = Databases()
    async with rig.running(databases.controller):
        backups = [await named(rig, await rig.make(name)) for name in ("kept", "fresh")]
    for obj in backups:
        await rig.kube.delete(await rig.kube.remove_finalizer(obj, FINALIZER))
    kept, fresh, copy = [
        await rig.make(name, annotations=dict(backup.annotations), finalizers=[FINALIZER])
        for name, backup in zip(("kept", "fresh", "copy"), [*backups, backups[0]], strict=True)
    ]
    async with rig.running(databases.controller):
        copy = await named(rig, copy)
        kept, fresh = [await rig.says(obj, "Blocked", "restore") for obj in (kept, fresh)]
        # Whoever may edit the object could else have any pins accepted.
        assert await obey(rig, kept, 0) == Revision
        assert await obey(rig, fresh, 1) == Widget
        names = [(await named(rig, obj)).status["name"] for obj in (kept, fresh, copy)]

        async def only_the_living_have_records():
            return len(await rig.kube.list(Revision)) == 4

        await until(only_the_living_have_records)
    assert names[0] == backups[0].status["name"]
    assert len({*names, backups[1].status["name"]}) == 4


async def test_taking_over_includes_the_login_from_the_same_backup(rig, monkeypatch):
    def reconcile(obj, ctx):
        ctx.pin("name", secrets.token_hex(4))
        login = ctx.child(config_map("login", password=secrets.token_hex(4)), once=True)
        ctx.status["name"] = login["data"]["password"]

    monkeypatch.setattr(memos, "_POLL_SECONDS", 0.05)
    async with rig.running(controller(reconcile)):
        backup = await named(rig, await rig.make())
    await rig.kube.patch(ConfigMap, "login", {"metadata": {"ownerReferences": None}})
    await rig.kube.delete(await rig.kube.remove_finalizer(backup, FINALIZER))
    restored = await rig.make(annotations=dict(backup.annotations), finalizers=[FINALIZER])
    async with rig.running(controller(reconcile)):
        await obey(rig, await rig.says(restored, "Blocked", "restore"), 0)
        assert (await named(rig, restored)).status["name"] == backup.status["name"]
        await rig.when(await rig.find(ConfigMap, "login"), lambda o: o.controller)


async def test_the_state_of_a_gone_object_has_its_last_spec_whatever_its_size(rig):
    spec, mirror = {"text": "x" * 100_000}, SPEC_ANNOTATION + "test"
    async with rig.running(controller(lambda obj, ctx: ctx.last_spec(obj))):
        widget = await rig.when(await rig.make(spec=spec), lambda o: o.status)
        state = engine_of(rig).state.memos.believed(widget)
    assert mirror not in widget.annotations
    assert json.loads(state.annotations[mirror])["values"] == {"spec": spec}


async def test_a_pin_whose_reply_is_lost_keeps_its_first_value(rig):
    databases = Databases()
    lost = rig.proxy.drop_reply(
        resource="controllerrevisions", where=lambda request: b"sections" in request.body
    )
    async with rig.running(databases.controller):
        widget = await named(rig, await rig.make())
    records = [r for r in await rig.kube.list(Revision) if widget.uid in r.name]
    assert lost.hits == 1 and len(databases.made["w"]) == 1
    assert widget.status["name"] in str(dict(records[0].annotations))


async def test_a_pin_that_was_replaced_from_another_home_is_not_overruled(rig, monkeypatch):
    monkeypatch.setattr(memos, "_POLL_SECONDS", 0.05)
    databases, away = Databases(), f"{rig.namespace}-away"
    await rig.kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": away}})

    async def migrate(obj, ctx):
        ctx.status["name"] = ctx.pin("name", f"{ctx.pinned('name')}-new", replace=True)
        raise finis.Wait("that is all", seconds=3600)

    async with rig.running(databases.controller):
        widget = await named(rig, await rig.make())
    async with rig.running(controller(migrate, databases.drop), lease=f"{away}/test"):
        moved = await rig.says(widget, "Waiting")
    assert moved.status["name"] == f"{widget.status['name']}-new"
    await rig.kube.delete(widget)
    async with rig.running(databases.controller):
        await obey(rig, await rig.says(widget, "Blocked", "no record"), 0)
        await rig.gone(widget)
    assert databases.dropped == [moved.status["name"]]
