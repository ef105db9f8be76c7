import asyncio
import json
import ssl

import aiohttp
import pytest

from finis._base.errors import InputError
from finis._kube.config import load
from finis._kube.tls import authority
from finis.testing import FaultProxy, PlaneError, Request
from tests.support import get, rule, until, user_with_role


@pytest.fixture
async def http(proxy):
    """A client that retries nothing, so that each fault shows as it is."""
    config = load(proxy.kubeconfig)
    tls = ssl.create_default_context(cadata=authority(config.cluster).decode())
    async with aiohttp.ClientSession(
        proxy.server,
        connector=aiohttp.TCPConnector(ssl=tls, force_close=True),
        headers={"Authorization": f"Bearer {config.user.token}"},
    ) as session:
        yield session


@pytest.fixture
def maps(namespace):
    return f"/api/v1/namespaces/{namespace}/configmaps"


@pytest.fixture
def add(control_plane, maps):
    return lambda name: control_plane.request("POST", maps, {"metadata": {"name": name}})


async def post(http, maps, name):
    async with http.post(maps, json={"metadata": {"name": name}}) as reply:
        return reply.status


async def watch(http, path):
    version = (await (await http.get(path)).json())["metadata"]["resourceVersion"]
    return await http.get(path, params={"watch": "1", "resourceVersion": version})


async def event(stream):
    found = json.loads(await stream.content.readline())
    return found["object"].get("code") or found["object"]["metadata"]["name"]


def test_kubectl_works_through_it_and_is_recorded(control_plane, proxy, namespace):
    kubectl = ["--kubeconfig", proxy.kubeconfig]
    control_plane.kubectl(*kubectl, "create", "configmap", "one")
    assert "configmap/one" in control_plane.kubectl(*kubectl, "get", "configmaps", "-oname")
    [write] = proxy.requests(verb="write")
    assert (write.resource, write.namespace, write.status) == ("configmaps", namespace, 201)
    assert proxy.count(verb="read") == 1
    assert proxy.count(verb="discovery")
    assert "Authorization" not in write.headers
    proxy.forget()
    assert proxy.count() == 0


def test_it_acts_as_the_user_of_its_kubeconfig(control_plane, namespace):
    reader = user_with_role(control_plane, namespace, rule("list", "configmaps"))
    with FaultProxy(reader) as proxy:
        kubectl = ["--kubeconfig", proxy.kubeconfig, "get"]
        assert "kube-root-ca.crt" in control_plane.kubectl(*kubectl, "configmaps")
        with pytest.raises(PlaneError, match="Forbidden"):
            control_plane.kubectl(*kubectl, "secrets")
    with pytest.raises(PlaneError, match="not running"):
        proxy.cut()


async def test_it_lends_its_credentials_to_nobody_else(http, maps):
    assert (await http.get(maps, headers={"Authorization": "Bearer other"})).status == 401


async def test_fail_answers_in_the_servers_place(control_plane, proxy, http, maps):
    fault = proxy.fail(429, times=2, retry_after=3, verb="create", resource="configmaps")
    assert (await http.get(maps)).status == 200
    reply = await http.post(maps, json={"metadata": {"name": "one"}})
    assert (reply.headers["Retry-After"], (await reply.json())["reason"]) == (
        "3",
        "TooManyRequests",
    )
    assert [await post(http, maps, "one") for _ in range(2)] == [429, 201]
    assert fault.hits == 2


async def test_drop_reply_waits_for_a_write_that_succeeds(control_plane, proxy, http, maps, add):
    add("taken")
    proxy.drop_reply()
    assert await post(http, maps, "taken") == 409
    with pytest.raises(aiohttp.ClientError):
        await post(http, maps, "one")
    assert get(control_plane, f"{maps}/one")
    assert await post(http, maps, "two") == 201


@pytest.mark.parametrize("after", [False, True])
async def test_pause_holds_a_request(control_plane, proxy, http, maps, after):
    async with asyncio.TaskGroup() as tasks:
        with proxy.pause(after=after, verb="create") as fault:
            held = tasks.create_task(post(http, maps, "one"))
            await until(lambda: fault.hits)
            assert await post(http, maps, "two") == 201
            assert bool(get(control_plane, f"{maps}/one")) == after
            assert not held.done()
    assert held.result() == 201


@pytest.mark.parametrize("end", ["release", "drop"])
async def test_a_paused_request_outlives_its_sender(control_plane, proxy, http, maps, end):
    fault = proxy.pause(verb="create")
    async with asyncio.TaskGroup() as tasks:
        held = tasks.create_task(post(http, maps, "one"))
        await until(lambda: fault.hits)
        held.cancel()
    await http.get(maps)
    getattr(fault, end)()
    await until(lambda: not fault.requests[0].open)
    assert bool(get(control_plane, f"{maps}/one")) == (end == "release")


async def test_held_watches_deliver_in_order_when_released(proxy, http, maps, add):
    stream = await watch(http, maps)
    with proxy.hold_watches(resource="configmaps") as fault:
        add("one"), add("two")
        await until(lambda: fault.hits)
        assert stream.content.read_nowait() == b""
    assert [await event(stream), await event(stream)] == ["one", "two"]


async def test_expiring_a_watch_loses_what_was_held(proxy, http, maps, add):
    stream = await watch(http, maps)
    with proxy.hold_watches() as fault:
        add("one")
        await until(lambda: fault.hits)
        assert proxy.expire_watches() == 1
    assert await event(stream) == 410
    assert await stream.content.read() == b""


async def test_a_stalled_watch_is_silent_and_a_new_one_is_not(proxy, http, maps, add):
    old = await watch(http, maps)
    assert proxy.stall_watches() == 1
    new = await watch(http, maps)
    add("one")
    assert await event(new) == "one"
    await http.get(maps)
    assert old.content.read_nowait() == b""
    old.close()
    await until(lambda: [r.open for r in proxy.requests(verb="watch")] == [False, True])


async def test_cut_watches_of_one_resource(proxy, http, maps, add):
    kept, cut = await watch(http, maps), await watch(http, maps.replace("configmaps", "secrets"))
    assert proxy.cut_watches(resource="secrets") == 1
    with pytest.raises(aiohttp.ClientError):
        await event(cut)
    add("one")
    assert await event(kept) == "one"


async def test_cut_breaks_everything_until_released(proxy, http, maps):
    stream = await watch(http, maps)
    with proxy.cut():
        with pytest.raises(aiohttp.ClientError):
            await event(stream)
        with pytest.raises(aiohttp.ClientError):
            await post(http, maps, "one")
    assert await post(http, maps, "one") == 201


async def test_an_event_of_a_mebibyte_arrives_whole(control_plane, http, maps):
    stream = await watch(http, maps)
    control_plane.request("POST", maps, {"metadata": {"name": "big"}, "data": {"x": "y" * 10**6}})
    line = b""
    while not line.endswith(b"\n"):
        line += await stream.content.readany()
    assert len(json.loads(line)["object"]["data"]["x"]) == 10**6


@pytest.mark.parametrize("match", [{"verb": "GET"}, {"kind": "Pod"}])
def test_a_misspelt_filter_is_refused(proxy, match):
    with pytest.raises(InputError):
        proxy.count(**match)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("GET /apis", ("discovery", "", "", None, None)),
        ("GET /apis/apps/v1", ("discovery", "", "", None, None)),
        ("GET /api/v1/namespaces", ("list", "namespaces", "", None, None)),
        ("GET /api/v1/namespaces/a", ("get", "namespaces", "", None, "a")),
        ("PUT /api/v1/namespaces/a/finalize", ("update", "namespaces", "finalize", None, "a")),
        ("DELETE /api/v1/namespaces/a/pods", ("deletecollection", "pods", "", "a", None)),
        ("PATCH /apis/batch/v1/namespaces/a/jobs/b/status", ("patch", "jobs", "status", "a", "b")),
    ],
)
def test_requests_are_named_as_rbac_names_them(line, expected):
    r = Request(*line.split(), {}, {}, b"")
    assert (r.verb, r.resource, r.subresource, r.namespace, r.name) == expected
