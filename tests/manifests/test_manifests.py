"""`finis manifests`, judged by the API server."""

import json
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Literal

import pytest
import yaml

import finis
from finis._base.groups import is_custom
from finis._manifests.crd import plural_of
from finis._manifests.install import Install, crds_of, defined_kinds
from finis._manifests.permissions import is_cluster_scoped, rules_of
from finis._manifests.yaml import as_yaml
from finis._run.serve import loops_of
from finis.cli.root import run
from finis.kinds import ConfigMap, Namespace, Node, Secret
from tests.loop.serving import config_map, serving
from tests.postgres.life import a_tenants_life
from tests.release.life import a_databases_life
from tests.support import ROOT, create, eventually, get, path_of, start_finis, unique, until
from tests.support.postgres import postgres_server


async def idle(key, ctx):
    pass


@pytest.fixture
def manifests(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT)

    def manifests(*arguments):
        assert run(["manifests", *arguments]) == 0
        return capsys.readouterr().out

    return manifests


def of_kind(text, *kinds):
    return [document for document in yaml.safe_load_all(text) if document["kind"] in kinds]


def install(plane, text):
    """Apply it, have its Pod judged at the `restricted` level, and return its workload."""
    plane.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", input=text)
    for crd in of_kind(text, "CustomResourceDefinition"):
        spec = crd["spec"]
        path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
        eventually(lambda path=path: get(plane, path))
    (workload,) = of_kind(text, "Deployment", "StatefulSet")
    # Other tests would take it for a controller that may yet start.
    plane.request("DELETE", path_of(plane, workload))
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": (strict := unique("strict")), "labels": labels}
    plane.request("POST", "/api/v1/namespaces", {"metadata": metadata})
    pod = {"metadata": {"name": "judged"}, "spec": workload["spec"]["template"]["spec"]}
    account = {"metadata": {"name": pod["spec"]["serviceAccountName"]}}
    plane.request("POST", f"/api/v1/namespaces/{strict}/serviceaccounts", account)
    pods = f"/api/v1/namespaces/{strict}/pods?dryRun=All"
    plane.request("POST", pods, pod)
    del pod["spec"]["securityContext"]["seccompProfile"]
    with pytest.raises(finis.ApiError, match='violates PodSecurity "restricted'):
        plane.request("POST", pods, pod)
    return workload


def start_as_its_pod(plane, workload, **env):
    pod = workload["spec"]["template"]["spec"]
    kubeconfig = plane.service_account_kubeconfig(
        pod["serviceAccountName"], namespace=workload["metadata"]["namespace"]
    )
    (container,) = pod["containers"]
    arguments = ["127.0.0.1:0" if word == ":8080" else word for word in container["args"]]
    arguments = [word.replace("$(SHARD)", "0") for word in arguments]
    env |= {entry["name"]: entry["value"] for entry in container.get("env", ()) if "value" in entry}
    return start_finis(*arguments, kubeconfig=kubeconfig, cwd=ROOT, env=env)


def assert_nothing_was_refused(operator):
    assert operator.terminate() == 0
    records = [json.loads(line) for line in operator.output.splitlines()]
    assert [r["msg"] for r in records if "forbidden" in r["msg"] or r["level"] == "error"] == []


def a_buckets_life(plane, namespace):
    bucket = {"apiVersion": "example.com/v1", "kind": "Bucket", "metadata": {"name": "logs"}}
    create(plane, bucket, namespace)
    path, child = (
        path_of(plane, bucket, namespace),
        path_of(plane, config_map("logs-access"), namespace),
    )
    eventually(lambda: get(plane, path).get("status", {}).get("url"))
    plane.request("PATCH", path, {"spec": {"region": "south"}})
    eventually(lambda: get(plane, child)["data"]["region"] == "south")
    plane.request("DELETE", path)
    eventually(lambda: get(plane, path) is None)


def an_expiry(plane, namespace):
    for name, ttl in (("short", "1"), ("long", "3600"), ("wrong", "soon")):
        create(plane, config_map(name, **{"example.com/ttl": ttl}), namespace)
    base = f"/api/v1/namespaces/{namespace}"
    eventually(lambda: get(plane, f"{base}/configmaps/short") is None)
    eventually(lambda: get(plane, f"{base}/events?fieldSelector=reason=BadTtl")["items"])
    assert get(plane, f"{base}/configmaps/long")
    assert get(plane, f"{base}/configmaps/wrong")


LIVES = {"release.py": a_databases_life, "buckets.py": a_buckets_life, "expiry.py": an_expiry}


@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_each_example_runs_under_exactly_the_printed_rbac(
    example, manifests, control_plane, namespace, tmp_path
):
    text = manifests(f"examples/{example}", "-n", namespace, "--namespaced", "--image", "a:1")
    assert "*" not in json.dumps(of_kind(text, "Role", "ClusterRole"))
    assert not of_kind(text, "Namespace")
    workload = install(control_plane, text)
    with ExitStack() as stack:
        if example == "postgres.py":
            url = stack.enter_context(postgres_server())
            life, env = partial(a_tenants_life, url=url), {"POSTGRES_URL": url}
        else:
            life, env = LIVES[example], {"BUCKETS_ROOT": tmp_path}
        operator = stack.enter_context(start_as_its_pod(control_plane, workload, **env))
        life(control_plane, namespace)
        assert_nothing_was_refused(operator)


def test_a_shard_runs_for_every_namespace_from_one_of_its_own(manifests, control_plane, namespace):
    name = unique("expiry")
    text = manifests("examples/expiry.py", "--name", name, "--shards", "1")
    workload = install(control_plane, text)
    assert (workload["kind"], workload["metadata"]["namespace"]) == (
        "StatefulSet",
        f"{name}-system",
    )
    with start_as_its_pod(control_plane, workload) as operator:
        an_expiry(control_plane, namespace)
        assert_nothing_was_refused(operator)
    (workload,) = of_kind(manifests("examples/expiry.py", "--shards", "3"), "StatefulSet")
    assert workload["spec"]["replicas"] == 3
    assert workload["spec"]["template"]["spec"]["containers"][0]["args"][-1] == "$(SHARD)/3"


def test_the_topic_controller_starts_as_printed(manifests, control_plane, namespace):
    text = manifests("topic", "-n", namespace, "--namespaced", "--image", "a:1")
    assert "*" not in json.dumps(of_kind(text, "Role", "ClusterRole"))
    workload = install(control_plane, text)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        emulator = f"127.0.0.1:{unused.getsockname()[1]}"
        with start_as_its_pod(control_plane, workload, PUBSUB_EMULATOR_HOST=emulator) as operator:
            operator.wait_for("topic: started")
            assert_nothing_was_refused(operator)


def test_the_metacontroller_starts_as_printed(manifests, control_plane, namespace):
    workload = install(control_plane, manifests("metacontroller", "-n", namespace))
    with start_as_its_pod(control_plane, workload) as operator:
        operator.wait_for("metacontroller: started")
        assert f"holding Lease {namespace}/metacontroller" in operator.output


@dataclass
class PointSpec:
    y: Literal["n", "1e3", "0o7", "on", "1_0", "2024-01-01", "="] = "n"


async def test_a_cluster_scoped_kind_works_from_one_namespace(control_plane, namespace):
    group, crd = f"{unique('points')}.example.com", finis.Crd(namespaced=False, plural="pointen")
    point = finis.Kind(f"{group}/v1", "Point", spec=PointSpec, crd=crd)

    async def reconcile(obj, ctx):
        ctx.event("Seen", obj.spec.y)

    controller = finis.Controller("points", point, reconcile=reconcile)
    wanted = Install("points", namespace, "a:1", ["run", "points.py"], confined=True)
    (crd,) = crds_of([point])
    install(control_plane, as_yaml([crd, *wanted.rbac(loops_of([controller])), *wanted.workload()]))
    stored = get(control_plane, path_of(control_plane, crd))
    assert stored["spec"]["versions"][0]["schema"] == crd["spec"]["versions"][0]["schema"]

    kubeconfig = control_plane.service_account_kubeconfig("points", namespace=namespace)
    name = unique("point")
    create(
        control_plane, {"apiVersion": f"{group}/v1", "kind": "Point", "metadata": {"name": name}}
    )
    events = f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={name}"
    async with finis.connect(kubeconfig) as kube, serving(kube, controller, lease="points"):
        await until(lambda: get(control_plane, events)["items"])
    control_plane.request("DELETE", path_of(control_plane, crd))


async def test_plurals_and_scopes_agree_with_the_server(kube):
    resources, _ = await kube.resources()
    built_in = [r for r in resources if not is_custom(r.kind)]
    assert len(built_in) > 50
    guessed = [(plural_of(r.kind), not is_cluster_scoped(r.kind)) for r in built_in]
    assert guessed == [(r.plural, r.namespaced) for r in built_in]


def test_rules_are_merged_and_only_what_needs_it_leaves_the_namespace():
    read = ["get", "list", "watch"]
    loop = finis.Loop(
        "rules",
        [ConfigMap],
        idle,
        watches=[finis.Watch(Secret, all_namespaces=True), finis.Watch(Namespace)],
        rules=[
            {"kind": ConfigMap, "verbs": ["delete"]},
            {"kind": Node, "subresource": "status", "verbs": ["patch"]},
            {"apiGroups": ["apps"], "resources": ["a"], "resourceNames": ["b"], "verbs": ["get"]},
            {"nonResourceURLs": ["/metrics"], "verbs": ["get"]},
        ],
    )
    assert rules_of([loop], confined=True) == (
        [
            {"nonResourceURLs": ["/metrics"], "verbs": ["get"]},
            {"apiGroups": [""], "resources": ["namespaces", "secrets"], "verbs": read},
            {"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["patch"]},
        ],
        [
            {"apiGroups": [""], "resources": ["configmaps"], "verbs": [*read, "delete"]},
            {"apiGroups": ["apps"], "resources": ["a"], "resourceNames": ["b"], "verbs": ["get"]},
        ],
    )


@pytest.mark.parametrize(
    "rule",
    [
        {"kind": ConfigMap, "verbs": "get"},
        {"kind": "ConfigMap", "verbs": ["get"]},
        {"resources": ["pods"], "verbs": ["get"]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"], "resourceName": ["a"]},
    ],
)
def test_a_malformed_rule_is_refused(rule):
    with pytest.raises(finis.InputError, match="wrong: the rule"):
        rules_of([finis.Loop("wrong", [], idle, rules=[rule])], confined=False)


def test_no_crd_is_printed_that_could_replace_someone_elses():
    ours, sibling = (finis.Kind("example.com/v1", name, spec=dict) for name in ("Ours", "Sibling"))
    typed = finis.Kind("cert-manager.io/v1", "Certificate", spec=PointSpec)
    untyped = finis.Kind("other.io/v1", "Mouse", crd=finis.Crd(plural="mice"))
    loops = loops_of(
        [finis.Controller("a", ours, owns=[sibling, typed]), finis.Controller("b", untyped)]
    )
    assert defined_kinds(loops, [ours, untyped]) == [ours, sibling]
    assert defined_kinds(loops) == []
    marked = finis.Kind("example.com/v1", "Sibling", spec=dict, crd=finis.Crd(own=True))
    more = [*loops, *loops_of([finis.Controller("c", marked)])]
    assert defined_kinds(more) == defined_kinds(more, [ours]) == [marked]
    assert "mice" in json.dumps(rules_of(loops, confined=False))


def test_crds_alone_and_refusals(manifests, capsys):
    (crd,) = yaml.safe_load_all(manifests("examples/buckets.py", "--crds"))
    assert crd["metadata"]["name"] == "buckets.example.com"
    assert not of_kind(manifests("examples/buckets.py", "--no-crds"), "CustomResourceDefinition")
    for arguments, code, message in [
        (["examples/expiry.py", "--crds"], 1, "has no CRD to print"),
        (["topic", "--shards", "2"], 2, "cannot be sharded"),
        (["topic", "--image", ""], 2, "is no image"),
        (["topic", "--env", "A"], 2, "write NAME=VALUE"),
        (["topic", "--env", "A=1", "--env-secret", "A=b/c"], 2, "A is set twice"),
        (["topic", "--env-secret", "A=b"], 2, "NAME=SECRET/KEY"),
        (["topic", "--mount-secret", "a:b"], 2, "an absolute path"),
        (["topic", "--limits", "memory=1GB"], 2, "is no quantity"),
        (["topic", "--requests", "cpu=2", "--limits", "cpu=1500m"], 2, "above its limit"),
        (["topic", "-n", "Shop"], 2, "is no namespace"),
    ]:
        assert run(["manifests", *arguments]) == code
        printed = capsys.readouterr()
        assert (printed.out, message in printed.err) == ("", True)


def test_variables_secrets_and_resources_need_no_editing(manifests, control_plane, namespace):
    text = manifests(
        *("examples/expiry.py", "-n", namespace, "--namespaced", "--env", "NOTE=$(a), b=c"),
        *("--env-secret", "cloud", "--env-secret", "PASSWORD=db/password"),
        *("--mount-secret", "tls:/etc/tls", "--requests", "cpu=1", "--limits", "memory=64Mi"),
    )
    pod = install(control_plane, text)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["env"] == [
        {"name": "NOTE", "value": "$$(a), b=c"},
        {"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}},
    ]
    assert container["envFrom"] == [{"secretRef": {"name": "cloud"}}]
    assert container["volumeMounts"][-1]["mountPath"] == "/etc/tls"
    assert pod["volumes"][-1]["secret"] == {"secretName": "tls"}
    assert container["resources"] == {
        "requests": {"cpu": "1", "memory": "64Mi"},
        "limits": {"memory": "64Mi"},
    }
