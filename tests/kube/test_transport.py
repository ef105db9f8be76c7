import asyncio
import dataclasses
import email.utils
import json
import logging
import time
import unittest.mock
from datetime import UTC, datetime

import pytest
from aiohttp import web

import finis
from finis._kube import transport
from finis._kube.status import failure
from finis.kinds import ConfigMap
from tests.kube.common import b64, config_map
from tests.kube.forwarders import gateway, tunnel
from tests.support import create, install_crd, new_namespace, unique, until

ROOT_CA = "kube-root-ca.crt"


@pytest.fixture(autouse=True)
def _no_backoff(monkeypatch):
    monkeypatch.setattr(transport, "backoff", lambda *_, **__: 0)


def ask(wire, **options):
    return wire.request("GET", "/version", what="ask", repeatable=True, **options)


@pytest.mark.parametrize("code", [429, 503])
async def test_what_is_turned_away_is_retried_when_asked_even_a_create(faulty, proxy, code):
    proxy.fail(code, retry_after=1, verb="create")
    started = time.monotonic()
    await faulty.create(config_map("a"))
    assert time.monotonic() - started >= 1
    assert [request.status for request in proxy.requests()] == [code, 201]


async def test_only_what_is_safe_is_repeated(faulty, proxy):
    obj = await faulty.create(config_map("a"))
    conditional = {"metadata": {"resourceVersion": obj.resource_version}}
    calls = [
        (True, lambda: faulty.get(ConfigMap, "a")),
        (True, lambda: faulty.patch(obj, conditional)),
        (True, lambda: faulty.apply(config_map("a"))),
        (False, lambda: faulty.create(config_map("b"))),
        (False, lambda: faulty.patch(ConfigMap, "a", {"data": {"k": "v"}})),
        (False, lambda: faulty.replace(config_map("a"))),
    ]
    for fault in (lambda: proxy.fail(500), lambda: proxy.drop_reply(verb="write")):
        for safe, call in calls:
            proxy.forget()
            with fault() as struck:
                if safe:
                    await call()
                else:
                    with pytest.raises((finis.ApiError, finis.Unreachable)):
                        await call()
            assert proxy.count() == 1 + (safe and struck.hits)


async def test_retries_end(faulty, proxy):
    for code, attempts in ((503, 5), (429, 11), (400, 1)):
        with proxy.fail(code, times=None) as fault, pytest.raises(finis.ApiError) as caught:
            await faulty.list(ConfigMap)
        assert (caught.value.code, fault.hits) == (code, attempts)
    with proxy.fail(429, retry_after=3600) as fault, pytest.raises(finis.ApiError):
        await faulty.list(ConfigMap)


async def test_a_request_times_out(proxy):
    async with finis.connect(proxy.kubeconfig, request_timeout=0.5) as kube:
        with proxy.pause(times=None), pytest.raises(finis.Unreachable, match=r"in 0.5 s|timed out"):
            await kube.list(ConfigMap)


async def test_the_queue_is_bounded_and_starves_neither_lease_nor_watch(proxy):
    async with finis.connect(proxy.kubeconfig, concurrency=3, request_timeout=None) as kube:
        wire, sent = kube._api.transport, []
        watch = kube.watch(ConfigMap)
        await anext(watch)
        proxy.forget()
        with proxy.pause(times=3, verb="discovery") as held:
            calls = asyncio.gather(
                *(ask(wire, before_send=lambda: sent.append(1)) for _ in range(9))
            )
            await until(lambda: held.hits == 3)
            await wire.for_lease().request(
                "POST",
                f"/api/v1/namespaces/{kube.namespace}/configmaps",
                what="create",
                body=json.dumps(config_map("a")).encode(),
                repeatable=False,
            )
            assert (await anext(watch)).object.name == "a"
            assert (len(sent), proxy.count(verb="discovery")) == (3, 3)
        await calls
        assert len(sent) == 9
        await watch.aclose()


async def test_before_send_can_stop_a_retry(faulty, proxy):
    def only_once():
        if proxy.count():
            raise finis.Refused("too late")

    proxy.drop_reply(verb="discovery")
    with pytest.raises(finis.Refused):
        await ask(faulty._api.transport, before_send=only_once)
    assert proxy.count() == 1


@pytest.mark.parametrize("method", ["PUT", "DELETE", "PATCH"])
async def test_nothing_is_sent_again_unasked(faulty, proxy, method):
    path = f"/api/v1/namespaces/{faulty.namespace}/configmaps/a"
    await faulty.create(config_map("a"))
    body = json.dumps(config_map("a") if method == "PUT" else {}).encode()
    media_type = f"application/{'merge-patch+' * (method == 'PATCH')}json"
    proxy.forget()
    proxy.drop_reply(verb="write")
    with pytest.raises(finis.Unreachable):
        await faulty._api.transport.request(
            method, path, what="write", body=body, content_type=media_type, repeatable=False
        )
    assert proxy.count() == 1


@pytest.mark.parametrize("body", ['{"kind": "Status", "status": "Success", "metadata": {}}', ""])
async def test_a_delete_whose_reply_proves_nothing_is_followed_by_a_look(
    control_plane, configure, kube, body
):
    there, gone = await kube.create(config_map("a")), await kube.create(config_map("b"))
    await kube.delete(gone)
    async with gateway(control_plane) as front:
        front.intercept = lambda it: web.Response(text=body) if it.method == "DELETE" else None
        async with finis.connect(configure(server=front.url, ca=front.ca)) as other:
            assert (await other.delete(there)).uid == there.uid
            assert await other.delete(gone) is None


async def test_hundreds_of_warnings_are_read(control_plane, configure):
    heard, warnings = [], [("Warning", f'299 - "rule {n}"') for n in range(300)]
    async with gateway(control_plane) as front:
        front.intercept = lambda _: web.Response(headers=warnings)
        kubeconfig = configure(server=front.url, ca=front.ca)
        async with finis.connect(kubeconfig, on_warning=heard.append) as kube:
            await ask(kube._api.transport)
    assert len(heard) == 300


async def test_a_cancelled_write_is_reported_as_unsure(faulty, proxy):
    observer = unittest.mock.Mock()
    api = dataclasses.replace(faulty._api, observer=observer)
    resource = await faulty.resource(ConfigMap)
    with proxy.pause(after=True, verb="create") as held:
        call = asyncio.ensure_future(api.create(resource, faulty.namespace, config_map("a")))
        await until(lambda: held.hits)
        call.cancel()
        await asyncio.wait([call])
    observer.unsure.assert_called_once_with(resource, faulty.namespace, "a")


async def test_qps_spaces_requests_but_not_the_leases(kubeconfig):
    async with finis.connect(kubeconfig, qps=20, burst=2) as kube:
        started = time.monotonic()
        await asyncio.gather(*(ask(kube._api.transport) for _ in range(8)))
        assert time.monotonic() - started >= 0.29
    async with finis.connect(kubeconfig, qps=0.0001, burst=1) as kube:
        await ask(kube._api.transport)
        await ask(kube._api.transport.for_lease())


async def test_connections_are_reused_and_a_closed_one_fails_no_write(
    control_plane, configure, namespace
):
    async with (
        tunnel(control_plane) as between,
        finis.connect(
            configure(server=f"https://127.0.0.1:{between.port}"), namespace=namespace
        ) as kube,
    ):
        await kube.resources()
        opened = len(between.asked)
        for name in "abc":
            await kube.create(config_map(name))
        assert len(between.asked) == opened
        # With no turn of the event loop in between, as when a handler has kept it busy.
        for writer in between.writers:
            writer.write_eof()
        await kube.create(config_map("d"))


async def test_requests_are_counted(faulty, proxy):
    counted = []
    faulty._api.transport.count_requests(lambda *labels: counted.append(labels))
    proxy.drop_reply(verb="list")
    watch = faulty.watch(ConfigMap)
    await anext(watch)
    await faulty.create(config_map("a"))
    await anext(watch)
    await watch.aclose()
    assert counted == [("GET", 0), ("GET", 200), ("POST", 201), ("WATCH", 200)]


async def test_the_servers_clock_is_followed(control_plane, configure):
    then = datetime(2001, 2, 3, tzinfo=UTC)
    async with gateway(control_plane) as front:
        date = email.utils.format_datetime(then, usegmt=True)
        front.intercept = lambda _: web.Response(headers={"Date": date})
        async with finis.connect(configure(server=front.url, ca=front.ca)) as kube:
            wire = kube._api.transport
            assert wire.server_now().year > 2020
            await ask(wire)
            assert 0 <= (wire.server_now() - then).total_seconds() < 60


async def test_warnings_are_shown_once(kubeconfig, kube, namespace, caplog):
    heard = []
    async with finis.connect(kubeconfig, namespace=namespace, on_warning=heard.append) as other:
        for name in "ab":
            await other.create(config_map(name) | {"dta": 1})
    assert heard == ['unknown field "dta"']
    await kube.create(config_map("c") | {f"field{number}": 1 for number in range(200)})
    assert 'the server warns: unknown field "field0"' in caplog.messages


async def test_a_quiet_list_drops_its_warnings(kubeconfig, control_plane):
    heard, kind = [], install_crd(control_plane, "deprecated.wire.test/v1", "Relic")
    crd = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/relics.{kind.group}"
    step = {"op": "add", "path": "/spec/versions/0/deprecated", "value": True}
    control_plane.request("PATCH", crd, [step])
    async with finis.connect(kubeconfig, on_warning=heard.append) as kube:

        async def warns():
            await kube.list(kind)
            return heard

        await until(warns)
    heard.clear()
    async with finis.connect(kubeconfig, on_warning=heard.append) as kube:
        for quiet in (True, False):
            pages = kube._api.pages(await kube.resource(kind), None, quiet=quiet)
            assert [page.objects async for page in pages] == [[]]
            assert len(heard) == (not quiet)


async def test_failures_have_their_classes(kube, control_plane):
    await kube.create(config_map("a"))
    with pytest.raises(finis.NotFound, match=f"cannot get ConfigMap {kube.namespace}/b: "):
        await kube.get(ConfigMap, "b")
    with pytest.raises(finis.Conflict, match="already exists"):
        await kube.create(config_map("a"))
    with pytest.raises(finis.Invalid) as caught:
        await kube.create(config_map("Not_A_Name"))
    assert caught.value.details["causes"][0]["field"] == "metadata.name"
    ending = new_namespace(control_plane)
    create(control_plane, config_map("held", finalizers=["example.com/hold"]), ending)
    control_plane.request("DELETE", f"/api/v1/namespaces/{ending}")

    async def refused():
        try:
            await kube.create(config_map("a"), namespace=ending, dry_run=True)
        except finis.NamespaceTerminating:
            return True

    await until(refused)
    await kube.patch(ConfigMap, "held", {"metadata": {"finalizers": None}}, namespace=ending)


def test_a_proxys_error_page_is_not_quoted():
    error = failure("ask", 502, b"<html>\n<h1>Bad Gateway</h1>")
    assert str(error) == "cannot ask: HTTP 502 Bad Gateway"
    assert str(failure("ask", 503, b"no\nupstream\x1b")).endswith("Unavailable: no upstream\\x1b")


async def test_a_secrets_data_reaches_no_error_warning_or_log(kube, control_plane, caplog):
    caplog.set_level(logging.DEBUG)
    word = unique("hunter")
    encoded = b64(word.encode())
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}}
    obj = await kube.create(secret | {"data": {"k": encoded}, word: 1})
    path = f"/api/v1/namespaces/{kube.namespace}/secrets/s"
    with pytest.raises(finis.ApiError, match=encoded):
        control_plane.request("PATCH", path, {"data": {"other": "?"}})
    calls = [
        kube.patch(obj, {"data": {"other": "?"}}),
        kube.patch(obj, [{"op": "add", "path": "/data/n", "value": {word: 1}}]),
        kube.apply(secret | {"stringData": {"k": [word]}}),
        kube.apply(secret | {"stringData": {f"{word} ": "x"}}),
        kube.apply(secret | {"data": {"k": b64(b"other")}}, field_manager="other"),
        kube.create(secret),
    ]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(error, finis.ApiError) for error in errors)
    said = caplog.text + "".join(f"{error} {vars(error)}" for error in errors)
    assert word not in said
    assert encoded not in said
    assert "warning is withheld" in said
    assert 'conflict with "finis"' in str(errors[-2])
    assert str(errors[-1]).endswith('secrets "s" already exists')


@pytest.mark.parametrize(
    "head",
    [
        'admission webhook "a.example.com" denied the request',
        'Internal error occurred: failed calling webhook "a.example.com"',
        """secrets "s" is forbidden: """
        "ValidatingAdmissionPolicy 'p' with binding 'b' denied request",
    ],
)
def test_who_refused_a_secret_is_still_named(head):
    status = {
        "kind": "Status",
        "reason": "hunter2!",
        "message": f"{head}: the password hunter2 is weak",
    }
    error = failure("write", 400, json.dumps(status).encode(), sensitive=True)
    assert error.reason == ""
    assert error.message == f"{head}; the rest is withheld, since it may quote the Secret"


async def test_metadata_replies_keep_a_secrets_data_away(kube):
    api = dataclasses.replace(kube._api, metadata_replies=True)
    secrets = await kube.resource("secrets")
    manifest = {"metadata": {"name": "s", "finalizers": ["a.io/b"]}, "stringData": {"k": "v"}}
    created = await api.create(secrets, kube.namespace, manifest)
    read = await api.get(secrets, kube.namespace, "s")
    deleting = await api.delete(secrets, read)
    gone = await api.patch(secrets, kube.namespace, "s", {"metadata": {"finalizers": None}})
    assert deleting.deleting
    for reply in (created, read, deleting, gone):
        assert (reply.uid, "data" in reply) == (created.uid, False)
    plain = await api.create(secrets, kube.namespace, {"metadata": {"name": "s"}})
    assert await api.delete(secrets, plain) is None


async def test_a_closed_client_says_so(kubeconfig):
    async with finis.connect(kubeconfig) as kube:
        await kube.resources()
    with pytest.raises(finis.Error, match="client is closed"):
        await kube.get(ConfigMap, ROOT_CA)


@pytest.mark.parametrize(
    "option", [{"concurrency": 0}, {"request_timeout": -1}, {"watch_timeout": 0}, {"qps": 0}]
)
async def test_senseless_options_are_refused(kubeconfig, option):
    with pytest.raises(finis.InputError, match=next(iter(option))):
        await finis.connect(kubeconfig, **option).__aenter__()
