"""Each route to a cluster. Wherever kubectl can be asked, it must get in the same way."""

import asyncio
import datetime
import ipaddress
import os
import socket
import ssl

import pytest
import trustme
import yaml
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

import finis
from finis._kube import config
from finis.kinds import ConfigMap
from tests.kube.common import b64, both, user_of, whoami
from tests.kube.forwarders import gateway, http_connect, serving, socks5, tunnel
from tests.support import run_finis

FAR = "api.finis.test"


@pytest.fixture(autouse=True)
def _no_dns(monkeypatch):
    """`FAR` stands for a remote host, since loopback is never proxied. It is loopback too."""
    real = socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *args, **kwargs: real("127.0.0.1" if host == FAR else host, *args, **kwargs),
    )


@pytest.fixture
def far(control_plane):
    port = URL(control_plane.server).port
    return {"server": f"https://{FAR}:{port}", "tls_server_name": "localhost"}


async def test_several_files_are_merged_and_paths_follow_their_file(
    control_plane, tmp_path, monkeypatch
):
    certificate, key = control_plane.certificate("alice")
    files = {
        "a/config": {
            "current-context": "work",
            "users": [{"name": "u", "user": {"client-certificate": "c", "client-key": "../a/k"}}],
        },
        "b/config": {
            "current-context": "loses",
            "users": [{"name": "u", "user": {"token": control_plane.token}}],
            "contexts": [
                {"name": "work", "context": {"cluster": "c", "user": "u", "namespace": "shop"}}
            ],
            "clusters": [
                {
                    "name": "c",
                    "cluster": {"server": control_plane.server, "certificate-authority": "ca"},
                }
            ],
        },
    }
    contents = {name: yaml.safe_dump(body).encode() for name, body in files.items()}
    contents |= {"a/c": certificate, "a/k": key, "b/ca": control_plane.ca_file.read_bytes()}
    for name, data in (contents | {"empty": b""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["absent", "", "empty", *files]))
    assert await both(control_plane) == "alice"
    async with finis.connect() as kube:
        assert kube.namespace == "shop"


async def test_the_file_in_the_home_folder(control_plane, configure, tmp_path, monkeypatch):
    (tmp_path / ".kube").mkdir()
    configure().rename(tmp_path / ".kube/config")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert await both(control_plane) == "admin"


async def test_inline_certificates(control_plane, configure):
    certificate, key = control_plane.certificate("bob")
    user = {"client-certificate-data": b64(certificate), "client-key-data": b64(key)}
    assert await both(control_plane, configure(user)) == "bob"


async def test_in_a_pod(control_plane, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(control_plane.service_account_token("in-pod"))
    (tmp_path / "ca.crt").write_bytes(control_plane.ca_file.read_bytes())
    (tmp_path / "namespace").write_text("shop")
    monkeypatch.setattr(config, "SERVICE_ACCOUNT", tmp_path)
    async with tunnel(control_plane, host="::1") as six:
        for host, port in (("127.0.0.1", URL(control_plane.server).port), ("::1", six.port)):
            monkeypatch.setenv("KUBERNETES_SERVICE_HOST", host)
            monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(port))
            async with finis.connect() as kube:
                assert (await user_of(kube))["username"] == "system:serviceaccount:default:in-pod"
                assert kube.namespace == "shop"
    (tmp_path / "empty").touch()
    with pytest.raises(finis.ConfigError, match="defines no context"):
        await whoami(tmp_path / "empty")


async def test_impersonation(control_plane, configure):
    user = {
        "token": control_plane.token,
        "as": "carol",
        "as-uid": "7",
        "as-groups": ["dev", "ops"],
        "as-user-extra": {"example.com/scope": ["a", "b"]},
    }
    assert await both(control_plane, configure(user)) == "carol"
    async with finis.connect(configure(user)) as kube:
        assert await user_of(kube) == {
            "username": "carol",
            "uid": "7",
            "groups": ["dev", "ops", "system:authenticated"],
            "extra": {"example.com/scope": ["a", "b"]},
        }
    async with finis.connect(configure(), as_user="zoë", as_groups=["qa"]) as kube:
        assert (await user_of(kube))["groups"][0] == "qa"
        assert kube._api.flags[1:] == ("--as=zoë", "--as-group=qa")
        with pytest.raises(finis.Forbidden, match='User "zoë" cannot list'):
            await kube.list(ConfigMap)
    with pytest.raises(finis.ConfigError, match="needs a user"):
        await whoami(configure(), as_groups=["qa"])
    with pytest.raises(finis.ConfigError, match="control character"):
        await whoami(configure(), as_user="a\r\nb")


async def test_an_ipv6_address(control_plane, configure):
    async with tunnel(control_plane, host="::1") as six:
        assert await both(control_plane, configure(server=f"https://[::1]:{six.port}")) == "admin"


async def test_a_server_without_a_scheme(control_plane, configure):
    server = control_plane.server.removeprefix("https://")
    assert await whoami(configure(server=server)) == "admin"


@pytest.mark.parametrize("slash", ["", "/"])
async def test_a_path_prefix(control_plane, configure, slash):
    async with gateway(control_plane, prefix="/k8s/clusters/c-1") as front:
        kubeconfig = configure(server=front.url + slash, ca=front.ca)
        assert await both(control_plane, kubeconfig) == "admin"
        with pytest.raises(finis.ApiError, match="is not a Kubernetes API") as caught:
            await whoami(configure(server=front.url.replace("c-1", "c-2"), ca=front.ca))
        assert not isinstance(caught.value, finis.NotFound)


async def test_tls_server_name(control_plane, configure, far):
    assert await whoami(configure(**far)) == "admin"
    with pytest.raises(finis.Unreachable, match=r"mismatch.*tls-server-name"):
        await whoami(configure(server=far["server"]))


async def test_an_unknown_authority_is_refused_unless_checks_are_off(control_plane, configure):
    for untrusted in ({"ca": trustme.CA().cert_pem.bytes()}, {"certificate_authority_data": None}):
        with pytest.raises(finis.Unreachable, match=r"not trusted.*certificate-authority"):
            await whoami(configure(**untrusted))
    insecure = configure(certificate_authority_data=None, insecure_skip_tls_verify=True)
    assert await both(control_plane, insecure) == "admin"


def test_a_command_falls_back_on_the_systems_authorities(control_plane, configure):
    kubeconfig = configure(certificate_authority_data=None)
    env = {"SSL_CERT_FILE": control_plane.ca_file}
    assert run_finis("delete", "cm/never-made", kubeconfig=kubeconfig, env=env).returncode == 0


async def test_a_bundle_may_pin_the_servers_own_certificate(control_plane, configure):
    pinned = "# Zertifikat für Tests\n".encode()
    pinned += (control_plane.directory / "server.crt").read_bytes()
    assert await both(control_plane, configure(ca=pinned)) == "admin"


async def test_an_authority_that_strict_checks_reject(control_plane, configure, tmp_path):
    now, key = datetime.datetime.now(datetime.UTC), ec.generate_private_key(ec.SECP256R1())

    def issue(name, extension):
        def named(text):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

        day = datetime.timedelta(days=1)
        # No key identifiers, no key usage, and basic constraints that are not critical.
        builder = x509.CertificateBuilder(
            named("old-ca"), named(name), key.public_key(), len(name), now - day, now + day
        )
        certificate = builder.add_extension(extension, False).sign(key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)

    ca = issue("old-ca", x509.BasicConstraints(True, None))
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    (tmp_path / "server.pem").write_bytes(
        issue("kube-apiserver", x509.SubjectAlternativeName([address]))
        + key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem")
    async with gateway(control_plane, tls=tls) as front:
        assert await both(control_plane, configure(server=front.url, ca=ca)) == "admin"
        strict = ssl.create_default_context(cadata=ca.decode())
        strict.verify_flags |= ssl.VERIFY_X509_STRICT
        with pytest.raises(ssl.SSLCertVerificationError):
            await asyncio.open_connection("127.0.0.1", URL(front.url).port, ssl=strict)


async def test_proxy_url_with_a_password(control_plane, configure, far):
    async with tunnel(control_plane, http_connect(b64(b"me:p@ss"))) as proxy:
        kubeconfig = configure(proxy_url=f"http://me:p%40ss@127.0.0.1:{proxy.port}", **far)
        assert await both(control_plane, kubeconfig) == "admin"
        assert set(proxy.asked) == {far["server"].removeprefix("https://")}
        with pytest.raises(finis.Unreachable, match="HTTP 407") as caught:
            await whoami(configure(proxy_url=f"http://me:hunter2@127.0.0.1:{proxy.port}"))
        assert "hunter2" not in str(caught.value)


async def test_a_proxy_that_speaks_tls(control_plane, configure):
    authority = trustme.CA()
    tls = serving(authority.issue_cert("127.0.0.1"))
    async with tunnel(control_plane, http_connect(), tls=tls) as proxy:
        bundle = control_plane.ca_file.read_bytes() + authority.cert_pem.bytes()
        kubeconfig = configure(proxy_url=f"https://127.0.0.1:{proxy.port}", ca=bundle)
        assert await both(control_plane, kubeconfig) == "admin"
        assert len(proxy.asked) >= 2


async def test_a_socks_proxy(control_plane, configure, far):
    async with tunnel(control_plane, socks5()) as proxy:
        url = f"socks5://127.0.0.1:{proxy.port}"
        assert await both(control_plane, configure(proxy_url=url, **far)) == "admin"
        assert set(proxy.asked) == {FAR.encode()}
        with pytest.raises(finis.Unreachable, match="not trusted"):
            await whoami(configure(proxy_url=url, server=far["server"]))
    async with tunnel(control_plane, socks5((b"me", b"pass"))) as proxy:
        url = f"socks5://me:pass@127.0.0.1:{proxy.port}"
        assert await both(control_plane, configure(proxy_url=url)) == "admin"
        with pytest.raises(finis.Unreachable, match=r"proxy refuses: .*password"):
            await whoami(configure(proxy_url=url.replace("pass", "wrong")))


async def test_https_proxy_and_no_proxy(control_plane, configure, far, monkeypatch):
    async with tunnel(control_plane, http_connect()) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{proxy.port}")
        assert await both(control_plane, configure(**far)) == "admin"
        proxy.asked.clear()
        assert await whoami(configure(**far)) == "admin"
        assert proxy.asked
        proxy.asked.clear()
        monkeypatch.setenv("no_proxy", "example.com, .finis.test")
        assert await whoami(configure(**far)) == "admin"
        assert not proxy.asked


async def test_a_redirect_is_not_followed(control_plane, configure):
    async with gateway(control_plane) as front:
        front.intercept = lambda _: web.Response(status=307, headers={"Location": "/login"})
        with pytest.raises(finis.ApiError, match="redirects"):
            await whoami(configure(server=front.url, ca=front.ca))
        assert "/login" not in front.paths


async def test_no_credentials_go_over_plain_http(configure):
    heads = []

    async def record(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))

    async with tunnel(None, record) as listener:
        with pytest.raises(finis.Unreachable):
            await whoami(configure(server=f"http://127.0.0.1:{listener.port}"))
    assert heads
    assert not any(b"Authorization" in head for head in heads)


async def test_a_dead_server_is_named(configure):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(finis.Unreachable, match=f"{server}: connection refused"):
            await whoami(configure(server=server))
