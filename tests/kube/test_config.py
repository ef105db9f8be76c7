import json
import traceback

import pytest
import yaml
from yarl import URL

import finis
from finis._base.yaml import load_all
from finis._kube.config import context_names, load
from finis._kube.overrides import Overrides
from finis._kube.proxy import proxy_for

TOKEN = "hunter2"
CLEAN = f"""\
apiVersion: v1
kind: Config
current-context: one
preferences: {{}}
clusters:
- name: c
  cluster:
    server: https://127.0.0.1:6443
contexts:
- name: one
  context: {{cluster: c, user: u, namespace: shop}}
- name: 2024-01-01
  context: {{cluster: c, user: u}}
users:
- name: u
  user:
    exec: null
    token: {TOKEN}
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# für mich\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("namespace: shop", "namespace: other, <<: {namespace: shop}").encode(),
        f"---\n# mine\n---\n{CLEAN}---\n".encode(),
        json.dumps(load_all(CLEAN.encode())[0], indent="\t").encode("utf-16"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(file, data):
    file.write_bytes(data)
    config = load(file)
    assert (str(config.server), config.namespace) == ("https://127.0.0.1:6443", "shop")
    assert config.user.token == TOKEN
    assert context_names(file) == ["2024-01-01", "one"]
    assert TOKEN not in repr(config)
    assert load(file, "2024-01-01").namespace == "default"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TOKEN, f"'{TOKEN}", "line 19: found unexpected end"),
        (TOKEN, f"{TOKEN}: x", "line 18: mapping values"),
        (TOKEN, f"*{TOKEN}", "line 18: found undefined alias"),
        (TOKEN, f"!{TOKEN} x", "line 18: could not determine"),
        (TOKEN, f"!!int {TOKEN}", "does not fit its YAML type"),
        (TOKEN, f"!!bool {TOKEN}", "does not fit its YAML type"),
        (TOKEN, f"[{TOKEN}]", r"Expected `str`.*users\[0\].user.token"),
        (TOKEN, f"{TOKEN}\0", "not UTF-8 or UTF-16 text"),
        (TOKEN, "&a [*a]", "its aliases expand"),
        pytest.param(TOKEN, f"[{'a,' * 500_000}]", "over 500,000 values", id="many"),
        ("    token", "\ttoken", "line 18: .*tab"),
        (CLEAN, TOKEN, "not shaped like one"),
        (CLEAN, "", "defines no context"),
        ("kind: Config", "kind: Secret", "its kind is 'Secret'"),
        ("current-context: one", "", "choose one with --context: '2024-01-01', 'one'"),
        ("current-context: one", "current-context: two", "no context named 'two'; it has: '2024"),
        ("- name: c", "- name: d", "no cluster named 'c'"),
        ("- name: u", "- name: v", "no user named 'u'"),
        ("2024-01-01", "one", "two of its contexts are named 'one'"),
        ("https://127.0.0.1:6443", "", "has no server"),
        ("https://127.0.0.1:6443", f"https://me:{TOKEN}@host:port", "not a URL"),
    ],
)
def test_a_broken_file_is_explained_without_its_token(file, old, new, message):
    file.write_text(CLEAN.replace(old, new))
    with pytest.raises(finis.ConfigError, match=message) as caught:
        load(file)
    assert str(file) in str(caught.value)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_with_no_kubeconfig_nothing_is_guessed(file):
    with pytest.raises(finis.ConfigError, match=r"no kubeconfig at .*\.kube/config.*not a Pod"):
        load()
    with pytest.raises(finis.ConfigError, match="No such file"):
        load(file)
    with pytest.raises(finis.ConfigError, match="Is a directory"):
        load(file.parent)


def test_an_endless_file_is_refused():
    with pytest.raises(finis.ConfigError, match="kubeconfig /dev/zero: it is over 16 MiB"):
        load("/dev/zero")


def test_flags_override_the_file_and_suggestions_leave_out_secrets(file):
    file.write_text(CLEAN.replace("6443", "6443\n    certificate-authority-data: eA=="))
    given = Overrides(
        server="me:pw@other:1", insecure_skip_tls_verify=True, token="pw", as_user="a",
        as_user_extra=("k=1", "k=2"),
    )  # fmt: skip
    config = load(file, None, given)
    assert (str(config.server), config.user.token) == ("https://other:1", "pw")
    assert config.cluster.certificate_authority_data == ""
    assert config.user.as_user_extra == {"k": ["1", "2"]}
    assert " ".join(config.flags[1:]) == (
        "--server=https://other:1 --insecure-skip-tls-verify --token=TOKEN --as=a "
        "--as-user-extra=k=1 --as-user-extra=k=2"
    )
    with pytest.raises(finis.ConfigError, match="no user named 'nobody'"):
        load(file, None, Overrides(user="nobody"))


def test_in_a_pod_a_context_without_a_namespace_gets_the_pods(file, monkeypatch):
    file.write_text(CLEAN.replace("shop", "default"))
    (file.parent / "token").write_text("pod")
    (file.parent / "namespace").write_text("ci\n")
    monkeypatch.setattr("finis._kube.config.SERVICE_ACCOUNT", file.parent)
    monkeypatch.setenv("POD_NAMESPACE", "builds")
    assert load(file, "2024-01-01").namespace == "default", "this is no Pod yet"
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "1")
    assert (load(file).namespace, load(file, "2024-01-01").namespace) == ("default", "builds")
    monkeypatch.delenv("POD_NAMESPACE")
    assert load(file, "2024-01-01").namespace == "ci"
    elsewhere = load(overrides=Overrides(server="https://127.0.0.1:2"))
    assert not elsewhere.user.token_file, "the Pod's token is for the Pod's cluster alone"


def test_yaml_keeps_as_text_what_kubectl_does():
    assert load_all(b"[=, 2024-01-01, 1, yes]") == [["=", "2024-01-01", 1, True]]
    assert not isinstance(yaml.safe_load("2024-01-01"), str), "PyYAML's own loader is untouched"


@pytest.mark.parametrize(
    ("server", "no_proxy", "proxied"),
    [
        ("api.example.com", "", True),
        ("api.example.com", "*", False),
        ("api.example.com", "example.com", False),
        ("example.com", "other, EXAMPLE.com", False),
        ("example.com", ".example.com", True),
        ("api.example.com", "*.example.com", False),
        ("badexample.com", "example.com", True),
        ("example.com:6443", "example.com:6443", False),
        ("example.com", "example.com:6443", True),
        ("10.1.2.3", "svc,10.0.0.0/8", False),
        ("11.1.2.3", "10.0.0.0/8,.3", True),
        ("10.1.2.3:6443", "10.1.2.3:6443", False),
        ("[fd00::1]", "fd00::/8", False),
        ("[fd00::1]", "fd00::1", False),
        ("[fd00::1]:6443", "[fd00::1]:6443", False),
        ("[fd00::1]", "10.0.0.0/8", True),
        ("localhost", "", False),
        ("127.0.0.2", "", False),
    ],
)
def test_no_proxy(server, no_proxy, proxied):
    url = URL(f"https://{server}")
    environment = {"https_proxy": "proxy:3128", "HTTP_PROXY": "other:1", "NO_PROXY": no_proxy}
    assert proxy_for(url, "", environment) == (URL("http://proxy:3128") if proxied else None)
    assert proxy_for(url, "http://own", environment) == URL("http://own")
