"""Calling hooks: addresses, failures, 429, ETags, TLS and credentials."""

import base64
import json
import socket
import ssl
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
import trustme
from prometheus_client import REGISTRY
from yarl import URL

from finis.controllers.metacontroller import _spec
from finis.controllers.metacontroller._webhook import access_for, address, retry_after
from tests.kube.forwarders import socks5, tunnel
from tests.metacontroller.hooks import Hooks, Raw
from tests.metacontroller.rig import config_map, manifest, rule, uid
from tests.support import eventually, unique, until


def secret(rig, name, **data):
    encoded = {key.replace("_", "."): encode(value) for key, value in data.items()}
    rig.create(manifest("Secret", name, data=encoded))
    return {"name": name, "namespace": rig.namespace}


def encode(value):
    return base64.b64encode(value if isinstance(value, bytes) else value.encode()).decode()


def test_addresses(rig):
    # NAME.NAMESPACE spells the loopback address, so no name is looked up.
    service = {"name": "127.0", "namespace": "0.1", "port": rig.hooks.port, "protocol": "http"}
    rig.decorator(sync={"webhook": {"service": service, "path": "/by-service"}})
    rig.decorator(sync=rig.hook("by-url?a=b%20c", service=service, path="/beaten"))
    rig.parent()
    eventually(
        lambda: {call.path for call in rig.hooks.calls()} == {"/by-service", "/by-url?a=b%20c"}
    )


def test_rubbish_deletes_no_child_and_names_its_cause(rig):
    cases = {
        "error": (
            Raw(500, b"KeyError: 'spec'\x1b[2J"),
            "answered 500: \"KeyError: 'spec'\\x1b[2J\"",
        ),
        "created": (Raw(201, b"{}"), "answered 201"),
        "moved": (Raw(302, headers={"Location": "/elsewhere"}), "answered 302"),
        "lost": (Raw(307), "answered 307"),
        "unasked": (Raw(304), "answered 304"),
        "empty": (Raw(), "it is empty"),
        "html": (Raw(body=b"<html>"), "malformed"),
        "cut": (Raw(body=b"{}", headers={"Content-Length": "9"}), "broke off"),
        "null": (Raw(body=b"null"), "Expected `object`, got `null`"),
        "deep": (Raw(body=b'{"status":' + b"[" * 100_000), "nested too deeply"),
        "huge": (Raw(body=b"{}" + b" " * 2**26), "more than 64 MiB"),
        "map": ({"attachments": {}}, "$.attachments"),
        "null-child": ({"attachments": [None]}, "$.attachments[0]"),
        "nameless": ({"attachments": [{**config_map(""), "metadata": {}}]}, "`name`"),
        "kindless": ({"attachments": [{"apiVersion": "v1", "metadata": {"name": "a"}}]}, "`kind`"),
        "label": ({"labels": {"a": 1}}, "$.labels"),
        "finalized": ({"finalized": "true"}, "$.finalized"),
        "resync": ({"resyncAfterSeconds": "1"}, "$.resyncAfterSeconds"),
    }
    spoiled = set()

    def sync(call):
        name = call.parent["metadata"]["name"]
        if call.children["ConfigMap.v1"] and name not in spoiled:
            spoiled.add(name)
            return cases[name][0]
        return {"attachments": [config_map(name)]}

    rig.decorator(rule("ConfigMap"), sync=sync)
    parents = [rig.parent(name) for name in cases]
    for parent, (_, cause) in zip(parents, cases.values(), strict=True):
        message = rig.event(parent, "SyncError", cause)["message"]
        assert f"the sync hook at {rig.hooks.address}/sync" in message
    rig.rest()
    assert {write.verb for write in rig.writes()} == {"create"}
    assert rig.hooks.calls("elsewhere") == []


def test_a_hook_without_children_may_answer_null(rig):
    rig.composite(rule("ConfigMap"), sync=Raw(body=b"null\n"), customize=Raw(body=b"null"))
    parent = rig.parent()
    eventually(lambda: rig.field(parent, "status") == {"observedGeneration": 1})


def test_a_slow_or_absent_hook_affects_only_its_own_controller(rig):
    release = threading.Event()
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        down = f"http://me:hunter2@127.0.0.1:{unheard.getsockname()[1]}/?token=hunter2"
        parents = [rig.parent(f"p{n}") for n in range(20)]
        rig.decorator(sync=rig.hook("hung", lambda call: release.wait(90) and {}, timeout="5m"))
        eventually(lambda: len(rig.hooks.calls("hung")) == 16)
        one = [rig.parents(labels={"one": "1"})]
        parent = rig.parent(metadata={"labels": {"one": "1"}})
        slow = rig.hook("slow", lambda call: release.wait(90) and {}, timeout="200ms")
        rig.decorator(resources=one, sync=slow)
        rig.decorator(resources=one, sync={"webhook": {"url": down}})
        rig.decorator(sync={"labels": {"served": "yes"}})
        eventually(lambda: len(rig.list("Widget", "served=yes")) == len(parents) + 1)
        rig.event(parent, "SyncError", "timed out after 0.2s")
        assert "hunter2" not in rig.event(parent, "SyncError", "connection refused")["message"]
        assert len(rig.hooks.calls("hung")) == 16
        release.set()


def test_an_error_page_is_not_quoted_where_it_could_hold_a_secret(rig):
    rig.decorator(resources=[rig.parents("Secret")], sync=lambda call: Raw(500, call.text))
    event = rig.event(rig.parent(kind="Secret"), "SyncError")
    assert event["message"].endswith("answered 500")


def test_strict_and_loose_replies(rig):
    free = {"status": {"any": 1}}
    replies = {
        "unknown": Raw(body=b'{"Status":{}}'),
        "repeated": Raw(body=b'{"finalized":false,"finalized":false}'),
        "free": free,
    }
    modes = {
        "v1": (None, {}, False),
        "v2": ("v2", {}, True),
        "v1-strict": ("v1", {"responseUnMarshallMode": "strict"}, True),
        "v2-loose": ("v2", {"responseUnMarshallMode": "loose"}, False),
    }
    for mode, (version, webhook, _) in modes.items():
        sync = rig.hook(
            mode, lambda call: replies[call.parent["spec"]["reply"]], version, **webhook
        )
        rig.composite(parent=rig.parents(labels={"mode": mode}), sync=sync)
    parents = {
        (mode, reply): rig.parent(
            unique("p"), metadata={"labels": {"mode": mode}}, spec={"reply": reply}
        )
        for mode in modes
        for reply in replies
    }
    for (mode, reply), parent in parents.items():
        if modes[mode][2] and reply != "free":
            rig.event(parent, "SyncError", f"{reply} field")
            assert rig.field(parent, "status") is None
        else:
            eventually(lambda: rig.field(parent, "status"))  # noqa: B023


def test_429_and_back_off(rig):
    def sync(call):
        return Raw(429, headers=call.parent["spec"])

    rig.decorator(sync=sync)
    told, untold = rig.parent("told", spec={"Retry-After": "1"}), rig.parent("untold", spec={})
    calls = rig.hooks.calls
    eventually(lambda: len(calls(parent="told")) >= 2 and len(calls(parent="untold")) >= 8)
    assert calls(parent="told")[1].at - calls(parent="told")[0].at >= 1
    # The seventh delay is 5 ms doubled six times, less a fifth of jitter.
    assert calls(parent="untold")[7].at - calls(parent="untold")[6].at >= 0.25
    assert rig.events(told) == rig.events(untold) == []


def test_retry_after():
    assert 50 < retry_after(formatdate(time.time() + 120, usegmt=True)) <= 120
    assert [retry_after(text) for text in ("7", "", "0", "soon", "nan", "inf")] == [7, *[None] * 5]


@pytest.mark.parametrize("code", [304, 412])
def test_a_kept_reply_is_acted_on_in_full(rig, code):
    def sync(call):
        name = call.parent["metadata"]["name"]
        if call.headers["If-None-Match"] == f'"{name}"':
            return Raw(code)
        body = json.dumps({"attachments": [config_map(name)]})
        return Raw(body=body.encode(), headers={"ETag": f'"{name}"'})

    rig.decorator(rule("ConfigMap"), sync=rig.hook("sync", sync, etag={"enabled": True}))
    parent, _ = rig.parent("a"), rig.parent("b")
    child, _ = rig.wait("ConfigMap", "a"), rig.wait("ConfigMap", "b")
    rig.delete(child)
    eventually(lambda: uid(rig.read(child)) not in (None, uid(child)))
    sent = [call.headers["If-None-Match"] for call in rig.hooks.calls(parent="a")]
    assert sent[0] is None and set(sent[1:]) == {'"a"'}
    assert rig.events(parent) == []


def test_etags_expire_and_are_off_by_default(rig):
    reply = Raw(body=b'{"resyncAfterSeconds":0.1}', headers={"ETag": "e"})
    later = Raw(body=b'{"resyncAfterSeconds":1.1}', headers={"ETag": "e"})
    expiring = {"enabled": True, "cacheTimeoutSeconds": 1}
    rig.decorator(sync=rig.hook("off", reply))
    rig.decorator(
        sync=rig.hook(
            "kept", reply, etag={**expiring, "cacheTimeoutSeconds": 600, "cacheCleanupSeconds": 1}
        )
    )
    rig.decorator(sync=rig.hook("expires", later, etag=expiring))
    rig.parent()
    eventually(lambda: all(len(rig.hooks.calls(name)) > 1 for name in ("off", "kept", "expires")))

    def sent(name):
        return {call.headers["If-None-Match"] for call in rig.hooks.calls(name)[1:]}

    assert (sent("off"), sent("kept"), sent("expires")) == ({None}, {"e"}, {None})


def test_authorization(rig):
    ref = secret(rig, "s", token=" t0k \n", username="me\n", password=" p:w ", u="you", p="pw")
    token = {"authorization": {"secretRef": {**ref, "key": "token"}}}
    basic = {"basicAuth": {"secretRef": ref}}
    here = {"host": f"127.0.0.1:{rig.hooks.port}"}
    endpoints = [{"host": "127.0.0.1", **basic}, {**here, **token}, {**here, **basic}]
    cases = {
        "bearer": (token, "Bearer t0k"),
        "typed": ({"authorization": {**token["authorization"], "type": "Token"}}, "Token t0k"),
        "basic": (basic, f"Basic {encode('me:p:w')}"),
        "keys": (
            {"basicAuth": {"secretRef": ref, "usernameKey": "u", "passwordKey": "p"}},
            f"Basic {encode('you:pw')}",
        ),
        "endpoint": ({}, "Bearer t0k"),
        "own": ({"caBundle": {"inline": trustme.CA().cert_pem.bytes().decode()}}, None),
    }
    for name, (webhook, _) in cases.items():
        rig.composite(sync=rig.hook(name, **webhook), endpointConfigs=endpoints)
    rig.decorator(sync=rig.hook("decorator"), endpointConfigs=[{**here, **basic}])
    rig.parent()
    for name, (_, header) in {**cases, "decorator": cases["basic"]}.items():
        assert eventually(lambda: rig.hooks.last(name)).headers["Authorization"] == header  # noqa: B023


@pytest.mark.parametrize(
    ("url", "host", "applies"),
    [
        ("https://Hook.example/x", "hook.EXAMPLE:443", True),
        ("http://hook.example:80/x", "hook.example", True),
        ("http://[::1]:81/x", "[::1]:81", True),
        ("http://hook.example/x", "hook.example:443", False),
        ("http://hook.example:81/x", "hook.example", False),
    ],
)
def test_which_host_an_endpoint_config_is_for(url, host, applies):
    entry = _spec.EndpointConfig(host=host)
    assert (access_for(_spec.Webhook(), URL(url), [entry]) is entry) == applies


def test_the_defaults_of_a_service():
    def of(**service):
        return address(_spec.Webhook(service=_spec.Service("a", "b", **service), path="/c?d"))

    assert (of(), of(protocol="https")) == (URL("http://a.b:80/c?d"), URL("https://a.b:80/c?d"))


def test_a_redirect_is_followed_with_its_credentials_only_within_the_origin(rig):
    token = {"secretRef": {**secret(rig, "s", token="t"), "key": "token"}}
    with Hooks() as stranger:
        places = {"near": "/new", "far": f"{stranger.address}/sync", "round": "/sync"}

        def sync(call):
            return Raw(308, headers={"Location": places[call.parent["metadata"]["name"]]})

        rig.hooks.replies["new"] = {"attachments": [config_map("a")]}
        rig.decorator(rule("ConfigMap"), sync=rig.hook("sync", sync, authorization=token))
        parents = {name: rig.parent(name) for name in places}
        rig.wait("ConfigMap", "a")
        assert rig.hooks.last("new").headers["Authorization"] == "Bearer t"
        rig.event(parents["far"], "SyncError", f"redirected to {stranger.address}, another origin")
        rig.event(parents["round"], "SyncError", "redirected 10 times")
        assert stranger.calls() == []


def test_the_proxy_variables(idle, monkeypatch):
    with Hooks() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.address)
        # The proxy is sent the name, so nobody looks it up.
        idle.decorator(sync={"webhook": {"url": "http://hook.invalid/sync"}})
        idle.decorator(sync={})
        idle.parent()
        idle.start()
        eventually(lambda: proxy.calls() and idle.hooks.calls())
        assert {call.path for call in proxy.calls()} == {"http://hook.invalid/sync"}


async def test_a_socks_proxy_in_the_variables(idle, monkeypatch):
    async with tunnel(SimpleNamespace(server=idle.hooks.address), socks5()) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"socks5://127.0.0.1:{proxy.port}")
        idle.decorator(sync={"webhook": {"url": "http://hook.invalid/sync"}})
        idle.parent()
        idle.start()
        await until(idle.hooks.calls)
        assert set(proxy.asked) == {b"hook.invalid"}


def test_calls_are_counted_as_by_the_go_program(rig):
    controller = rig.composite(sync=rig.hook("sync", url=f"{rig.hooks.address}/sync?t=x"))
    rig.hooks.replies["sync"] = Raw(500)
    rig.parent()
    labels = {
        "controller_name": controller["metadata"]["name"],
        "controller_type": "CompositeController",
        "url": f"{rig.hooks.address}/sync",
    }

    def value(name, **more):
        return REGISTRY.get_sample_value(f"metacontroller_sync_{name}", labels | more)

    eventually(lambda: value("requests_total", code="500", method="post"))
    assert value("request_duration_histogram_seconds_bucket", method="post", le="+Inf")
    eventually(lambda: value("in_flight_requests") == 0)


def test_tls_and_rotation(rig):
    authority, stranger = trustme.CA(), trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_OPTIONAL
    pem, client = authority.cert_pem.bytes(), authority.issue_cert("client.example")
    chain, key = client.cert_chain_pems[0].bytes(), client.private_key_pem.bytes()
    ref = secret(rig, "s", ca_crt=pem, other=pem, tls_crt=chain, tls_key=key, c=chain, k=key)
    rig.create(manifest("ConfigMap", "s", data={"ca.crt": pem.decode(), "other": pem.decode()}))
    rotated = secret(rig, "rotated", ca_crt=stranger.cert_pem.bytes(), token="old")
    inline = {"caBundle": {"inline": pem.decode()}}
    mutual = {**inline, "clientTLS": {"secretRef": ref}}
    cases = {
        "inline": inline,
        "secret": {"caBundle": {"secretRef": ref}},
        "secret-key": {"caBundle": {"secretRef": {**ref, "key": "other"}}},
        "config": {"caBundle": {"configMapRef": ref}},
        "config-key": {"caBundle": {"configMapRef": {**ref, "key": "other"}}},
        "mutual": mutual,
        "mutual-keys": {
            **inline,
            "clientTLS": {"secretRef": ref, "certKey": "c", "privateKeyKey": "k"},
        },
    }
    with Hooks(tls) as secure:
        for name, webhook in cases.items():
            rig.decorator(sync=secure.hook(name, **webhook))
        endpoints = [{"host": f"127.0.0.1:{secure.port}", **mutual}]
        rig.decorator(sync=secure.hook("mutual-endpoint"), endpointConfigs=endpoints)
        rig.decorator(sync=secure.hook("system-roots"))
        token = {"secretRef": {**rotated, "key": "token"}}
        rig.decorator(
            sync=secure.hook("rotated", caBundle={"secretRef": rotated}, authorization=token)
        )
        parent = rig.parent()
        for name in (*cases, "mutual-endpoint"):
            peer = eventually(lambda: secure.last(name)).peer  # noqa: B023
            assert ("client.example" in str(peer)) == name.startswith("mutual")
        for name in ("system-roots", "rotated"):
            rig.event(parent, "SyncError", f"/{name} has a certificate that is not trusted")

        data = {"ca.crt": encode(pem), "token": encode("new")}
        rig.patch(manifest("Secret", "rotated"), {"data": data})
        assert eventually(lambda: secure.last("rotated")).headers["Authorization"] == "Bearer new"
        assert secure.calls("system-roots") == []
        rig.stop()


def test_a_hook_that_is_set_up_wrongly_is_a_create_error(rig):
    ref = secret(rig, "s", username="a:b", password="hunter2", lines="hunter2\nX-More: 1")
    token = {"secretRef": {**ref, "key": "password"}}
    cases = {
        "exactly one": {"caBundle": {"inline": "x", "secretRef": ref}},
        "no certificate in PEM": {"caBundle": {"inline": "x"}},
        "has no key 'ca.crt'": {"caBundle": {"secretRef": ref}},
        "unencrypted PEM": {
            "clientTLS": {"secretRef": ref, "certKey": "lines", "privateKeyKey": "lines"}
        },
        "cannot be Basic": {"authorization": {**token, "type": "bAsic"}},
        "exclude each other": {"authorization": token, "basicAuth": {"secretRef": ref}},
        "has a colon": {"basicAuth": {"secretRef": ref}},
        "one line": {"authorization": {"secretRef": {**ref, "key": "lines"}}},
        "http[s]://": {"url": "hook.example/sync"},
        "a service and a path": {"url": "", "path": "/sync"},
        "not found": {"authorization": {"secretRef": {**ref, "name": "late", "key": "token"}}},
    }
    controllers = {
        cause: rig.decorator(sync=rig.hook("sync", **case)) for cause, case in cases.items()
    }
    for cause, controller in controllers.items():
        assert "hunter2" not in rig.event(controller, "CreateError", cause)["message"]
    secret(rig, "late", token="t")
    rig.event(controllers["not found"], "Started")
