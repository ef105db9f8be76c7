import asyncio
import contextlib
import json

import pytest
from aiohttp import web

import finis
from finis._kube import api, watch
from finis._kube.watch import Bookmark, Listed, Seen, follow
from finis.kinds import ConfigMap
from tests.kube.common import config_map
from tests.kube.forwarders import gateway
from tests.support import create, install_crd, rule, unique, until, user_with_role

MINE = {"labels": {"mine": "yes"}}


@contextlib.asynccontextmanager
async def collecting(stream):
    """A list that fills with what the stream yields, and with the error that ends it."""
    items = []

    async def drain():
        try:
            async for item in stream:
                items.append(item)
        except finis.Error as error:
            items.append(error)

    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(drain())
        yield items
        task.cancel()


async def following(kube, kind=ConfigMap, **options):
    resource = await kube.resource(kind)
    return collecting(follow(kube._api, resource, kube.namespace, selector="mine", **options))


def names(events):
    return [event.object.name for event in events if isinstance(event, Seen)]


def lists(events):
    return [event for event in events if isinstance(event, Listed)]


async def watching(proxy, count=1):
    await until(lambda: sum(r.status == 200 for r in proxy.requests(verb="watch")) >= count)


async def test_a_cut_watch_resumes_without_a_list(faulty, proxy, kube):
    troubles = []
    async with await following(faulty, on_trouble=troubles.append) as events:
        await watching(proxy)
        first = await kube.create(config_map("a", **MINE))
        await until(lambda: names(events))
        with proxy.hold_watches():
            await kube.create(config_map("b", **MINE))
            proxy.fail(500, verb="watch")
            assert proxy.cut_watches() == 1
        await until(lambda: names(events) == ["a", "b"])
    assert Bookmark(first.resource_version) in events, "it says so when it has recovered"
    assert proxy.count(verb="list") == 1
    assert [type(trouble) for trouble in troubles] == [finis.Unreachable, finis.ApiError]


async def test_quiet_costs_only_watches_and_silence_is_noticed(proxy, kube):
    troubles = []
    async with (
        finis.connect(proxy.kubeconfig, watch_timeout=2) as client,
        await following(client, on_trouble=troubles.append) as events,
    ):
        await watching(proxy, 2)
        await until(proxy.stall_watches)
        await kube.create(config_map("a", **MINE))
        await until(lambda: names(events) == ["a"])
        await until(lambda: any("no answer in 2 s" in str(trouble) for trouble in troubles))
    assert len(lists(events)) == 1
    assert [r.query["limit"] for r in proxy.requests(verb="read")].count("500") == 1


async def test_a_bookmark_moves_the_point_of_resuming(proxy, kube):
    async with (
        finis.connect(proxy.kubeconfig, watch_timeout=5) as client,
        await following(client) as events,
    ):
        await watching(proxy)
        unseen = await kube.create(config_map("not-mine"))
        await until(lambda: any(isinstance(event, Bookmark) for event in events))
        proxy.cut_watches()

        def resumed_from():
            return int(proxy.requests(verb="watch")[-1].query["resourceVersion"])

        await until(lambda: resumed_from() >= int(unseen.resource_version))
    assert not names(events)


async def test_after_a_410_the_differences_are_told(faulty, proxy, kube):
    old = {name: await kube.create(config_map(name, **MINE)) for name in "abcd"}
    async with collecting(faulty.watch(ConfigMap, selector="mine")) as changes:
        await watching(proxy)
        with proxy.hold_watches():
            await kube.patch(old["a"], {"data": {"k": "v"}})
            await kube.delete(old["b"])
            await kube.delete(old["c"])
            await kube.create(config_map("c", **MINE))
            assert proxy.expire_watches() == 1
        await watching(proxy, 2)
        await kube.delete(old["d"])
        await until(lambda: len(changes) >= 9)
    assert [(change.type, change.object.name, change.listed) for change in changes[4:]] == [
        ("DELETED", "b", True),
        ("DELETED", "c", True),
        ("MODIFIED", "a", True),
        ("ADDED", "c", True),
        ("DELETED", "d", False),
    ]
    assert changes[6].old.resource_version == old["a"].resource_version


async def test_a_paged_list_that_expires_starts_again(faulty, proxy, kube, monkeypatch):
    monkeypatch.setattr(api, "_PAGE_SIZE", "2")
    for name in "abcde":
        await kube.create(config_map(name, **MINE))
    assert len(await faulty.list(ConfigMap, selector="mine")) == 5
    assert proxy.count(verb="list") == 3
    expiry = proxy.fail(410, times=None, where=lambda request: "continue" in request.query)
    assert len(await faulty.list(ConfigMap, selector="mine")) == 5
    async with await following(faulty, keep=lambda obj: obj.name != "c") as events:
        await until(lambda: events)
    assert [obj.name for obj in events[0].objects] == list("abde")
    assert expiry.hits == 2


async def test_an_object_over_a_mebibyte_and_metadata_alone(kube):
    # The server escapes each "<" as six bytes.
    data = {"k": "<" * 500_000}
    async with (
        await following(kube) as whole,
        await following(kube, metadata_only=True) as bare,
    ):
        await until(lambda: whole and bare)
        await kube.create(config_map("big", **MINE) | {"data": data})
        await kube.create(config_map("small", **MINE))
        await until(lambda: names(whole) == names(bare) == ["big", "small"])
    whole, bare = (next(e.object for e in seen if isinstance(e, Seen)) for seen in (whole, bare))
    assert len(whole._raw) > 1 << 20
    assert whole["data"] == data
    assert "data" not in bare
    assert (bare.kind, bare.uid) == (ConfigMap, whole.uid)


async def test_a_watch_that_ends_at_once_does_not_spin(control_plane, configure, monkeypatch):
    waits = []
    monkeypatch.setattr(watch, "backoff", lambda failures, **_: waits.append(failures) or 0)
    async with (
        gateway(control_plane) as front,
        finis.connect(configure(server=front.url, ca=front.ca)) as kube,
    ):
        front.intercept = lambda request: web.Response() if "watch" in request.query else None
        async with await following(kube):
            await until(lambda: any(failures >= 5 for failures in waits))


async def test_a_version_that_is_too_new_relists(control_plane, configure):
    # The server says this only after a wait, and only to some watches.
    details = {"causes": [{"reason": "ResourceVersionTooLarge"}]}
    status = {"kind": "Status", "code": 504, "reason": "Timeout", "details": details}
    replies = [web.Response(text=json.dumps({"type": "ERROR", "object": status}) + "\n")]
    async with (
        gateway(control_plane) as front,
        finis.connect(configure(server=front.url, ca=front.ca)) as kube,
    ):
        front.intercept = lambda r: replies.pop() if replies and "watch" in r.query else None
        async with await following(kube) as events:
            await until(lambda: len(lists(events)) == 2)


async def test_a_removed_crd_ends_its_watch(kube, control_plane):
    kind = install_crd(control_plane, f"{unique('gone')}.wire.test/v1", "Brief")
    async with await following(kube, kind) as events:
        await until(lambda: events)
        control_plane.kubectl("delete", "crd", f"briefs.{kind.group}", "--wait=false")
        await until(lambda: isinstance(events[-1], finis.NotServed))


async def test_what_waiting_cannot_cure_is_raised(kube, control_plane, namespace):
    with pytest.raises(finis.ApiError, match="colour"):
        await anext(kube.watch(ConfigMap, field_selector="colour=red"))
    lister = user_with_role(control_plane, namespace, rule("list", "configmaps"))
    async with finis.connect(lister) as limited, await following(limited) as events:
        await until(lambda: events and isinstance(events[-1], finis.Forbidden))


async def test_a_server_restored_from_a_backup_is_listed_again(
    control_plane, own_plane, configure, monkeypatch
):
    def version(plane):
        return int(plane.request("GET", "/api/v1/configmaps")["metadata"]["resourceVersion"])

    behind, ahead = sorted((own_plane, control_plane), key=version)
    while version(ahead) < version(behind) + 30:
        create(ahead, config_map(unique("filler")), "kube-public")
    name = create(behind, config_map(unique("restored"), **MINE), "kube-public")["metadata"]["name"]
    troubles = []
    async with (
        gateway(ahead) as front,
        finis.connect(
            configure(server=front.url, ca=front.ca), namespace="kube-public", watch_timeout=2
        ) as kube,
        await following(kube, on_trouble=troubles.append) as events,
    ):
        await until(lambda: events)
        front.intercept = lambda _: web.Response(status=503)
        await until(lambda: any(isinstance(trouble, finis.ApiError) for trouble in troubles))
        front.plane, front.intercept = behind, None
        await until(lambda: name in [obj.name for obj in lists(events)[-1].objects])


async def test_a_restart_loses_nothing_and_makes_no_kind_absent_or_forbidden(own_plane):
    kind = install_crd(own_plane, "restart.wire.test/v1", "Survivor")
    user = user_with_role(own_plane, "default", rule("list watch", "survivors", kind.group))
    survivor = {"apiVersion": kind.api_version, "kind": kind.kind}
    async with finis.connect(user) as kube, collecting(kube.watch(kind)) as changes:
        create(own_plane, survivor | {"metadata": {"name": "before"}}, "default")
        await until(lambda: changes)
        async with finis.connect(own_plane.kubeconfig) as admin:
            restart = asyncio.ensure_future(asyncio.to_thread(own_plane.restart_api_server))
            try:
                while not restart.done():
                    admin._api.discovery.invalidate()
                    with contextlib.suppress(finis.Unreachable, finis.ApiError):
                        await admin.resource(kind)
                    (listed,) = await asyncio.gather(kube.list(kind), return_exceptions=True)
                    assert not isinstance(listed, finis.Forbidden | finis.NotServed)
            finally:
                await restart
        create(own_plane, survivor | {"metadata": {"name": "after"}}, "default")
        await until(lambda: len(changes) >= 2)
    assert [change.object.name for change in changes] == ["before", "after"]
