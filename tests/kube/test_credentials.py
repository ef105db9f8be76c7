import asyncio
import json
import os
import sys
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

import finis
from finis._kube import auth, plugin
from tests.kube.common import b64, both, user_of, whoami
from tests.kube.forwarders import gateway
from tests.support import until

V1 = "client.authentication.k8s.io/v1"
ACCOUNT = "system:serviceaccount:default:rotated"


class Plugin:
    """An exec plugin that prints what the test last gave it, and records its runs."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "runs").touch()
        self.script('echo $KUBERNETES_EXEC_INFO >> "$AT/runs"; cat "$AT/$1"')

    def script(self, text):
        (self.folder / "plugin").write_text(f"#!/bin/sh\n{text}\n")
        (self.folder / "plugin").chmod(0o700)

    def gives(self, **status):
        reply = {"apiVersion": V1, "kind": "ExecCredential", "status": status}
        (self.folder / "reply").write_text(json.dumps(reply))

    def user(self, **changes):
        spec = {
            "apiVersion": V1,
            "command": "./plugin",
            "args": ["reply"],
            "env": [{"name": "AT", "value": str(self.folder)}],
            "interactiveMode": "Never",
        }
        return {"exec": spec | changes}

    @property
    def runs(self):
        return [json.loads(line) for line in (self.folder / "runs").read_text().splitlines()]


@pytest.fixture
def helper(tmp_path):
    return Plugin(tmp_path)


async def becomes(kube, name):
    async def has():
        return (await user_of(kube))["username"] == name

    await until(has)


async def test_a_token_file_is_read_again(control_plane, configure, tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "REREAD", 0)
    file = tmp_path / "token"
    file.write_text(control_plane.token + "\n")
    kubeconfig = configure({"tokenFile": "token"})
    assert await both(control_plane, kubeconfig) == "admin"
    async with finis.connect(kubeconfig) as kube:
        await becomes(kube, "admin")
        file.write_text("")
        assert (await user_of(kube))["username"] == "admin"
        file.write_text(control_plane.service_account_token("rotated"))
        await becomes(kube, ACCOUNT)


async def test_a_token_file_is_read_again_on_401(control_plane, configure, tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "REREAD", 3600)
    (tmp_path / "token").write_text("revoked")
    async with finis.connect(configure({"tokenFile": "token"})) as kube:
        with pytest.raises(finis.Unauthorized, match="log in again"):
            await user_of(kube)
        (tmp_path / "token").write_text(control_plane.token)
        assert (await user_of(kube))["username"] == "admin"


async def test_certificate_files_are_read_again(control_plane, configure, tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "REREAD", 0)
    async with finis.connect(configure({"client-certificate": "c", "client-key": "k"})) as kube:
        for name in ("first", "second"):
            for file, data in zip("ck", control_plane.certificate(name), strict=True):
                (tmp_path / file).write_bytes(data)
            await becomes(kube, name)


async def test_an_oidc_id_token_is_sent(control_plane, configure):
    user = {"auth-provider": {"name": "oidc", "config": {"id-token": control_plane.token}}}
    assert await whoami(configure(user)) == "admin"


async def test_a_plugin_runs_once_for_many_calls(control_plane, configure, helper):
    helper.gives(token=control_plane.token)
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    kubeconfig = configure(helper.user(provideClusterInfo=True), extensions=extensions)
    assert await both(control_plane, kubeconfig) == "admin"
    from_kubectl, from_finis = helper.runs
    assert from_finis == from_kubectl
    async with finis.connect(kubeconfig) as kube:
        await asyncio.gather(*(user_of(kube) for _ in range(20)))
    assert len(helper.runs) == 3


async def test_a_plugins_certificate_is_renewed_on_expiry(control_plane, configure, helper):
    def give(name, seconds):
        certificate, key = control_plane.certificate(name)
        helper.gives(
            clientCertificateData=certificate.decode(),
            clientKeyData=key.decode(),
            expirationTimestamp=(datetime.now(UTC) + timedelta(seconds=seconds)).isoformat(),
        )

    give("first", 1)
    assert await both(control_plane, configure(helper.user())) == "first"
    async with finis.connect(configure(helper.user())) as kube:
        await becomes(kube, "first")
        give("second", 3600)
        await becomes(kube, "second")
        runs = len(helper.runs)
        await user_of(kube)
        assert len(helper.runs) == runs


async def test_requests_go_on_while_a_plugin_renews(control_plane, configure, helper):
    end = datetime.now(UTC) + timedelta(hours=1)
    helper.gives(token=control_plane.token, expirationTimestamp=end.isoformat())
    async with finis.connect(configure(helper.user())) as kube:
        await becomes(kube, "admin")
        identity = await kube._api.transport._credentials.current()
        assert identity.until < identity.usable < end.timestamp()
        identity.until = 0
        helper.gives(token=control_plane.service_account_token("rotated"))
        helper.script('touch "$AT/began"; until [ -e "$AT/go" ]; do sleep 0.05; done; cat "$AT/$1"')
        assert (await user_of(kube))["username"] == "admin"
        await until((helper.folder / "began").exists)
        assert (await user_of(kube))["username"] == "admin"
        (helper.folder / "go").touch()
        await becomes(kube, ACCOUNT)


@pytest.mark.parametrize(
    ("policy", "refusal"),
    [
        ("DenyAll", "DenyAll"),
        ("Denyall", "cannot read kuberc"),
        ("Allowlist\ncredentialPluginAllowlist: [{name: plugin}]", "not on the"),
        ("Allowlist\ncredentialPluginAllowlist: [{name: HERE/plugin}]", None),
        ("Allowlist\ncredentialPluginAllowlist: [{command: HERE/plugin}]", None),
    ],
)
async def test_kuberc_decides_which_plugins_run(
    control_plane, configure, helper, tmp_path, monkeypatch, policy, refusal
):
    helper.gives(token=control_plane.token)
    (tmp_path / ".kube").mkdir()
    text = f"credentialPluginPolicy: {policy.replace('HERE', str(tmp_path))}"
    (tmp_path / ".kube/kuberc").write_text(text)
    monkeypatch.setenv("HOME", str(tmp_path))
    if refusal:
        with pytest.raises(finis.ConfigError, match=refusal):
            await whoami(configure(helper.user()))
        assert not helper.runs
        monkeypatch.setenv("KUBERC", "off")
    assert await whoami(configure(helper.user())) == "admin"


async def test_an_expired_id_token_is_refreshed_once_and_saved(control_plane, configure):
    fresh, unused, used = control_plane.service_account_token("rotated"), {"first"}, []

    async def issue(request):
        form = await request.post()
        if form.get("client_id") != "k8s" or form["refresh_token"] not in unused:
            return web.Response(status=400)
        used.append(unused.pop())
        return web.json_response({"id_token": fresh, "refresh_token": "second"})

    async with gateway(control_plane) as issuer:
        issuer.intercept = lambda request: (
            issue(request)
            if request.method == "POST"
            else web.json_response({"token_endpoint": f"{issuer.url}/token"})
        )
        settings = {
            "id-token": f"e30.{b64(json.dumps({'exp': 1}).encode())}.x",
            "refresh-token": "first",
            "client-id": "k8s",
            "idp-issuer-url": issuer.url,
            "idp-certificate-authority-data": b64(issuer.ca),
        }
        # Text to PyYAML, and to kubectl numbers and booleans unless they stay in quotes.
        lookalikes = ["012345678901", "1234e56", "0o17", "0X1F", "-.5", "y", "N"]
        settings |= {f"x{number}": text for number, text in enumerate(lookalikes)}
        user = {"auth-provider": {"name": "oidc", "config": settings}}
        kubeconfig = configure(user)
        assert await asyncio.gather(whoami(kubeconfig), whoami(kubeconfig)) == [ACCOUNT] * 2
        assert used == ["first"]
        assert "refresh-token: second" in kubeconfig.read_text()
        assert await both(control_plane, kubeconfig) == ACCOUNT
        with pytest.raises(finis.ConfigError, match="HTTP 400; log in again"):
            await whoami(configure(user))
    assert not list(kubeconfig.parent.glob("*.lock"))


async def test_a_plugin_may_print_a_byte_order_mark(control_plane, configure, helper):
    helper.gives(token=control_plane.token)
    helper.script(r'printf "\357\273\277"; cat "$AT/$1"')
    assert await both(control_plane, configure(helper.user())) == "admin"


async def test_a_401_runs_the_plugin_again_once_for_all(control_plane, configure, helper):
    helper.gives(token="revoked")
    async with finis.connect(configure(helper.user())) as kube:
        with pytest.raises(finis.Unauthorized):
            await user_of(kube)
        runs = len(helper.runs)
        helper.gives(token=control_plane.token)
        transport = kube._api.transport
        await asyncio.gather(
            *(transport.request("GET", "/api", what="ask", repeatable=False) for _ in range(20))
        )
        assert len(helper.runs) == runs + 1


async def test_a_watch_renews_on_401_and_then_gives_up(control_plane, configure, helper):
    helper.gives(token="revoked")
    async with finis.connect(configure(helper.user())) as other:

        def watch():
            path, params = "/api/v1/namespaces", {"watch": "true", "resourceVersion": "0"}
            return other._api.transport.stream(path, what="watch", params=params, accept="*/*")

        with pytest.raises(finis.Unauthorized):
            async with watch():
                pass
        helper.gives(token=control_plane.token)
        async with watch() as read:
            assert b'"ADDED"' in await read()


@pytest.mark.parametrize(
    ("script", "changes", "message"),
    [
        ("exit 7", {}, "exit code 7"),
        ("echo token=hunter2", {}, "not an ExecCredential"),
        ("""echo '{"apiVersion": "v9", "status": {"token": "hunter2"}}'""", {}, "speaks 'v9'"),
        (f"""echo '{{"apiVersion": "{V1}"}}'""", {}, "neither a token nor a certificate"),
        ("", {"command": "./absent", "installHint": "Get it here."}, "not installed. Get it here."),
        ("", {"apiVersion": f"{V1}alpha1"}, "set it to"),
        ("", {"interactiveMode": "Always"}, "not a terminal"),
    ],
)
async def test_a_broken_plugin_is_explained(
    configure, helper, monkeypatch, script, changes, message
):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    helper.script(script)
    with pytest.raises(finis.ConfigError, match=message) as caught:
        await whoami(configure(helper.user(**changes)))
    assert "hunter2" not in str(caught.value)


async def test_a_hung_plugin_is_ended(configure, helper, tmp_path, monkeypatch):
    helper.script(f'echo $$ > "$AT/pid"; exec {sys.executable} -c "import time; time.sleep(999)"')
    call = asyncio.ensure_future(whoami(configure(helper.user())))
    pid = int(await until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    call.cancel()
    await asyncio.wait([call])
    await until(lambda: not _runs(pid))
    monkeypatch.setattr(plugin, "PATIENCE", 0.2)
    with pytest.raises(finis.ConfigError, match="no answer"):
        await whoami(configure(helper.user()))


def _runs(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_unusable_credentials_are_explained(control_plane, configure):
    certificate, key = map(b64, control_plane.certificate("a"))
    other_key = b64(control_plane.certificate("b")[1])
    cases = {
        "not the certificate's": {
            "client-certificate-data": certificate,
            "client-key-data": other_key,
        },
        "one is missing": {"client-key-data": key},
        "unencrypted PEM": {"client-certificate-data": certificate, "client-key-data": b64(b"x")},
        "config view --raw": {"client-certificate-data": "DATA+OMITTED"},
        "tokenFile .*absent: No such file": {"tokenFile": "absent"},
        "line break": {"token": "hunter2\nmore"},
        "use the provider's exec plugin": {"auth-provider": {"name": "gcp"}},
    }
    for message, user in cases.items():
        with pytest.raises(finis.ConfigError, match=message) as caught:
            await whoami(configure(user))
        assert "hunter2" not in str(caught.value)
    with pytest.raises(finis.ConfigError, match="no PEM certificate"):
        await whoami(configure(ca=b"nonsense"))
    with pytest.raises(finis.ConfigError, match="remove one"):
        await whoami(configure(insecure_skip_tls_verify=True))
