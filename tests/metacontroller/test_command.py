"""`finis metacontroller` as a process: the Go program's flags, the examples and the benchmark."""

import json
import re
import shutil
import socket
import urllib.request
from datetime import UTC, datetime

import click
import pytest

from finis.cli import metacontroller as cli
from finis.cli.serving import Serving
from tests.metacontroller.rig import TYPES, config_map, manifest, rule
from tests.support import ROOT, eventually, get, new_namespace, start_finis, start_python
from tests.support.command import FINIS, Background

EXAMPLES = ROOT / "examples" / "metacontroller"


@pytest.fixture
def parse(monkeypatch):
    """What the command would serve with, given these words."""
    seen = {}

    def run(serving, connection, source, **overrides):
        monkeypatch.setattr("finis._client.connect.connect", lambda **options: options)
        seen.update(serving._asdict(), **overrides, opened=connection.open())

    monkeypatch.setattr(Serving, "run", run)
    monkeypatch.setattr(Serving, "set_up_logging", lambda self: seen.update(logs=self.log_format))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def parse(*words):
        cli.command.main(list(words), standalone_mode=False)
        return dict(seen)

    return parse


def test_defaults_open_no_port_outside_a_pod_and_the_go_programs_inside(parse, monkeypatch):
    plain = parse()
    assert (plain["workers"], plain["lease"], plain["listen"]) == (5, None, [])
    assert "qps" not in plain["opened"]
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert parse()["listen"] == [":8081", ":9999"]
    assert parse("--metrics-address=0")["listen"] == [":8081"]
    assert parse("--listen", ":80")["listen"] == [":80"]


@pytest.mark.parametrize(
    ("words", "field", "value"),
    [
        ("-workers 7", "workers", 7),
        ("-leader-election -workers=2", "lease", "metacontroller"),
        ("--leader-election=false --leader-election-id=x", "lease", None),
        (
            "-leader-election=true -leader-election-id x -leader-election-namespace=y",
            "lease",
            "y/x",
        ),
        ("-leader-election -leader-election-id n", "lease", "n"),
        ("--zap-log-level=4", "log_level", "info"),
        ("--zap-log-level=4", "logs", "json"),
        ("--zap-log-level=4", "no_lease", True),
        ("--zap-log-level=4 --leader-election", "no_lease", False),
        ("--workers=1", "no_lease", False),
        ("--zap-devel", "logs", "text"),
        ("--zap-devel --zap-encoder=json", "logs", "json"),
        ("--zap-encoder=json --log-format=text", "logs", "text"),
        ("--workers=1", "logs", None),
        ("--zap-log-level=5 --zap-devel", "log_level", "debug"),
        ("-zap-log-level error", "log_level", "error"),
        ("--zap-devel=true", "log_level", "debug"),
        ("--leader-election --leader-election-namespace=", "lease", "metacontroller"),
        ("--leader-election-id= --leader-election-resource-lock=configmaps", "lease", None),
        ("--leader-election false --workers=9", "workers", 5),
        ("--metrics-address= --health-probe-bind-address=", "listen", [":8080"]),
        ("--apply-strategy= --events-burst=0 --events-qps=0 --kubeconfig=", "workers", 5),
        ("--cache-flush-interval=-1s --target-label-selector= --workers=0", "workers", 1),
    ],
)
def test_flags(parse, words, field, value):
    assert parse(*words.split())[field] == value


def test_throttling_only_when_asked(parse):
    assert parse("-client-go-qps=50")["opened"].items() >= {"qps": 50, "burst": 10}.items()
    assert parse("--client-go-burst", "99")["opened"].items() >= {"qps": 5, "burst": 99}.items()
    zeros = parse("--client-go-qps=0", "--client-go-burst=0")["opened"]
    assert zeros.items() >= {"qps": 5, "burst": 10}.items()
    assert "qps" not in parse("--client-go-qps=-1")["opened"]


@pytest.mark.parametrize(
    "words",
    [
        "--zap-log-level=loud",
        "--apply-strategy=other",
        "--target-label-selector=a=(",
        "--discovery-interval=0s",
        "--metrics-address=nowhere",
        "--leader-election --leader-election-resource-lock=configmaps",
        "--leader-election --leader-election-id=",
        "--leader-election --lease=x",
        "--leader-election --leader-election-namespace=Not_One",
        "--dry-run",
    ],
)
def test_wrong_flags(parse, words):
    with pytest.raises(click.UsageError):
        parse(*words.split())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_every_go_flag_at_once_and_the_go_programs_lease(idle, kubeconfig):
    rig, health, metrics = idle, free_port(), free_port()
    leases = f"/apis/coordination.k8s.io/v1/namespaces/{rig.namespace}/leases"
    held = {
        "holderIdentity": "metacontroller-0_go",
        "leaseDurationSeconds": 600,
        "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
    }
    rig.plane.request("POST", leases, {"metadata": {"name": "metacontroller"}, "spec": held})
    rig.decorator(rule("ConfigMap"), sync={"attachments": [config_map("a", v="1")]})
    rig.parent()
    flags = f"""
        -kubeconfig={kubeconfig} --workers=2 --target-label-selector={rig.selector}
        --discovery-interval=20s -cache-flush-interval 30m0s --client-go-qps=100
        --client-go-burst=200 --events-qps=0.5 --events-burst=5 --apply-strategy=server-side-apply
        --apply-strategy-ssa-field-manager=mine --leader-election -leader-election-id=metacontroller
        --leader-election-namespace={rig.namespace} --leader-election-resource-lock=leases
        --health-probe-bind-address=127.0.0.1:{health} --metrics-address=127.0.0.1:{metrics}
        --zap-log-level=4 --zap-devel --zap-encoder=json --zap-stacktrace-level error
        --zap-time-encoding=millis --pprof-address=0
    """
    with start_finis("metacontroller", *flags.split()) as process:
        process.wait_for(held["holderIdentity"])
        rig.rest()
        assert rig.hooks.calls() == []
        rig.plane.request("PATCH", f"{leases}/metacontroller", {"spec": {"holderIdentity": ""}})
        assert rig.wait("ConfigMap", "a")["metadata"]["managedFields"][0]["manager"] == "mine"
        for port, path in (health, "healthz"), (health, "readyz"), (metrics, "metrics"):
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}") as reply:
                assert reply.status == 200
        assert process.terminate() == 0
    assert all(json.loads(line)["ts"] > 1e12 for line in process.output.splitlines())


def apply_example(plane, name, hook):
    hook.wait_for("listening on port")
    port = re.search(r"port (\d+)", hook.output)[1]
    text = re.sub(r":800\d/", f":{port}/", (EXAMPLES / f"{name}.yaml").read_text())
    plane.kubectl("apply", "-f", "-", input=text)


def test_the_examples(idle, monkeypatch):
    rig, plane = idle, idle.plane
    monkeypatch.setitem(TYPES, "Crew", ("example.com/v1", "crews", True))
    monkeypatch.setitem(TYPES, "ResourceQuota", ("v1", "resourcequotas", True))
    rig.selector = "example.com/example"
    rig.start()
    with start_python(EXAMPLES / "tenants.py", 0) as hook:
        apply_example(plane, "tenants", hook)
        shop = manifest("Namespace", name := new_namespace(plane))
        for size, pods in ("small", "10"), ("large", "100"):
            rig.patch(shop, {"metadata": {"labels": {"example.com/size": size}}})
            quota = rig.wait("ResourceQuota", "tenant", name)
            eventually(lambda: rig.field(quota, "spec", "hard", "pods") == pods)  # noqa: B023
        rig.patch(shop, {"metadata": {"labels": {"example.com/size": None}}})
        eventually(lambda: rig.finalizers(shop) == [])
        assert rig.get("ResourceQuota", "tenant", name) is None
        assert rig.field(shop, "metadata", "annotations") is None

    def images():
        return [pod["spec"]["containers"][0]["image"] for pod in rig.list("Pod")]

    with start_python(EXAMPLES / "crews.py", 0) as hook:
        apply_example(plane, "crews", hook)
        eventually(lambda: get(plane, "/apis/example.com/v1/crews"))
        crew = rig.parent("web", "Crew", spec={"size": 2, "image": "one"})
        eventually(lambda: images() == ["one", "one"])
        rig.patch(crew, {"spec": {"image": "two"}})
        eventually(lambda: images() == ["two", "one"])
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        rig.patch(rig.get("Pod", "web-0"), ready, "/status")
        eventually(lambda: images() == ["two", "two"] and rig.field(crew, "status", "ready") == 1)


def test_many_parents_converge_and_then_cost_nothing(kubeconfig, metacontroller_crds):
    flags = "--parents=30", "--quiet=1", f"--kubeconfig={kubeconfig}"
    with start_python(ROOT / "bench" / "metacontroller.py", *flags) as bench:
        assert bench.wait(240) == 0
        assert json.loads(bench.output)["converging"] == {"writes": 60, "hook_calls": 60}


def test_the_docs(own_plane, tmp_path):
    page = (ROOT / "docs" / "metacontroller.md").read_text()
    try_it, way_out = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[:2]
    port, copy = str(free_port()), tmp_path / "examples" / "metacontroller"
    shutil.copytree(EXAMPLES, copy)
    (copy / "tenants.yaml").write_text(
        (EXAMPLES / "tenants.yaml").read_text().replace("8001", port)
    )
    script = f"""
        trap 'kill $(jobs -p); wait' EXIT
        {try_it.replace("8001", port)}
        {way_out}
        while kubectl get namespace shop -o yaml | grep metacontroller.io/; do sleep 0.2; done
    """
    environment = own_plane.environment()
    environment["PATH"] = f"{FINIS.parent}:{environment['PATH']}"
    with Background(["bash", "-ec", script], env=environment, cwd=tmp_path) as shell:
        assert shell.wait(240) == 0
    assert get(own_plane, "/api/v1/namespaces/shop/resourcequotas/tenant")
