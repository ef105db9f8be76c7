import base64
import secrets
from dataclasses import dataclass

import pytest

import finis
from finis.kinds import ConfigMap, Job, Namespace, Secret
from finis.testing import run_cleanup, run_reconcile


@dataclass
class Spec:
    size: int = 1


Disk = finis.Kind("example.com/v1", "Disk", spec=Spec)
Route = finis.optional(finis.Kind("example.com/v1", "Route"))
DISK = {"metadata": {"name": "a"}}


def controller(reconcile=None, cleanup=lambda disk, ctx: finis.DONE):
    return finis.Controller(
        "disks",
        Disk,
        reconcile=reconcile,
        owns=[ConfigMap, Secret, Job, Route],
        reads=[Secret, Namespace],
        finalizers=[finis.Finalizer("example.com/disk", cleanup)],
    )


def manifest(kind, name, **more):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **more}


async def test_what_a_handler_staged_is_returned_in_an_async_test_too():
    async def reconcile(disk, ctx):
        ctx.child(manifest("ConfigMap", "settings", data={"size": str(disk.spec.size)}))
        ctx.condition("Ready", True, "Made")
        ctx.event("Made", "it is there")
        ctx.recheck(60)

    result = run_reconcile(controller(reconcile), {**DISK, "spec": {"size": 3}})
    assert result.done
    assert result.children == [manifest("ConfigMap", "settings", data={"size": "3"})]
    assert result.status["conditions"][0]["status"] == "True"
    assert (result.events, result.recheck) == ([("Made", "it is there", False)], 60)


def test_pins_and_once_children_last_into_the_next_pass_and_the_rest_is_pruned():
    def reconcile(disk, ctx):
        ctx.pin("id", secrets.token_hex())
        login = manifest("Secret", "login", stringData={"password": secrets.token_hex()})
        ctx.status["password"] = ctx.child(login, once=True)["data"]["password"]
        ctx.save_status()
        ctx.child(manifest("ConfigMap", f"size-{disk.spec.size}"))

    disks = controller(reconcile)
    first = run_reconcile(disks, DISK)
    second = run_reconcile(disks, {**first.object, "spec": {"size": 2}}, first.existing)
    assert len(first.pins["id"]) == len(base64.b64decode(first.status["password"])) == 64
    assert (second.pins, second.status) == (first.pins, first.status)
    assert (first.deleted, second.deleted) == ([], ["ConfigMap default/size-1"])


def test_reads_see_only_what_exists():
    def reconcile(disk, ctx):
        ctx.status["gold"] = [secret.name for secret in ctx.list(Secret, selector="tier=gold")]
        ctx.status["home"] = bool(ctx.get(Namespace, disk.namespace))
        ctx.status["routes"] = ctx.serves(Route)

    gold = {"labels": {"tier": "gold"}}
    existing = [
        manifest("Secret", "plain"),
        manifest("Secret", "", metadata={"name": "here", **gold}),
        manifest("Secret", "", metadata={"name": "there", "namespace": "other", **gold}),
        manifest("Namespace", "default"),
    ]
    result = run_reconcile(controller(reconcile), DISK, existing, unserved=[Route])
    assert result.status == {"gold": ["here"], "home": True, "routes": False}


def test_a_hold_waits_for_its_object():
    disks = controller(lambda disk, ctx: ctx.hold(Secret, "key"))
    waiting = run_reconcile(disks, DISK)
    assert (waiting.done, waiting.reason) == (False, "Waiting")
    assert waiting.message == "Secret default/key does not exist"
    assert run_reconcile(disks, DISK, [manifest("Secret", "key")]).holds == ["Secret default/key"]


@pytest.mark.parametrize(("ending", "reason"), [("Complete", None), ("Failed", "JobFailed")])
def test_a_cleanup_waits_for_its_job(ending, reason):
    def cleanup(disk, ctx):
        ctx.job("wipe", {"spec": {"template": {}}})
        return finis.DONE

    disks = controller(cleanup=cleanup)
    first = run_cleanup(disks, DISK)
    assert first.message.endswith("is running")
    first.jobs["wipe"]["status"] = {"conditions": [{"type": ending, "status": "True"}]}
    second = run_cleanup(disks, first.object, first.existing)
    assert (second.done, second.reason) == (reason is None, reason)


def test_drain_deletes_children_and_waits_for_those_that_are_held():
    def cleanup(disk, ctx):
        assert disk.deleting
        ctx.drain(ConfigMap)
        return finis.DONE

    disks = controller(lambda disk, ctx: ctx.child(manifest("ConfigMap", "one")), cleanup)
    alive = run_reconcile(disks, DISK)
    ended = run_cleanup(disks, alive.object, alive.existing)
    assert (ended.done, ended.deleted, ended.existing) == (True, ["ConfigMap default/one"], [])
    alive.existing[0]["metadata"]["finalizers"] = ["example.com/other"]
    assert run_cleanup(disks, alive.object, alive.existing).reason == "Waiting"


def test_states_are_results_and_faults_are_raised():
    claims = controller(lambda disk, ctx: ctx.child(manifest("ConfigMap", "one")))
    assert run_reconcile(claims, DISK, [manifest("ConfigMap", "one")]).reason == "NotOwned"
    assert run_reconcile(claims, {**DISK, "spec": {"size": "big"}}).reason == "InvalidSpec"
    with pytest.raises(ZeroDivisionError):
        run_reconcile(controller(lambda disk, ctx: 1 / 0), DISK)
    with pytest.raises(finis.Error, match=r"only finis\.DONE lets go"):
        run_cleanup(controller(cleanup=lambda disk, ctx: None), DISK)


def test_a_client_is_the_tests_to_give():
    disks = controller(lambda disk, ctx: ctx.status.update(client=ctx.sync_kube))
    assert run_reconcile(disks, DISK, kube="stand-in").status == {"client": "stand-in"}
    with pytest.raises(finis.InputError, match="pass kube="):
        run_reconcile(disks, DISK)


@pytest.mark.parametrize(
    ("obj", "options", "said"),
    [
        ({}, {}, "needs a metadata.name"),
        ({**DISK, "kind": "Tape"}, {}, "disks handles Disk"),
        ({"metadata": {"name": "a", "labels": {"n": 1}}}, {}, "Disk a is malformed"),
        (DISK, {"finalizer": "example.com/tape"}, "finalizer=: example.com/disk"),
    ],
)
def test_bad_input_is_named(obj, options, said):
    with pytest.raises(finis.InputError, match=said):
        run_cleanup(controller(), obj, **options)


def test_the_pass_is_the_runtimes_own():
    def reconcile(disk, ctx):
        ctx.status["keys"] = ctx.get(Secret, "key", metadata_only=True).get("data")
        ctx.condition("Ready", True, "Made")
        ctx.job("create", {"spec": {"template": {}}})

    async def blocking(disk, ctx):
        ctx.sync_kube.refresh(disk)

    disks = controller(reconcile)
    alive = run_reconcile(disks, DISK, [manifest("Secret", "key", data={"a": "YQ=="})])
    assert (alive.reason, alive.status.get("keys")) == ("Waiting", None)
    ended = run_cleanup(disks, alive.object, alive.existing)
    assert ended.deleted == [f"Job default/{alive.jobs['create']['metadata']['name']}"]
    with pytest.raises(finis.InputError, match="would block the event loop"):
        run_reconcile(controller(blocking), DISK, kube="stand-in")


def test_a_secret_is_read_as_the_server_stores_it():
    def reconcile(disk, ctx):
        ctx.status["key"] = ctx.get(Secret, "key")["data"]

    given = manifest("Secret", "key", stringData={"a": "a"})
    assert run_reconcile(controller(reconcile), DISK, [given]).status["key"] == {"a": "YQ=="}
