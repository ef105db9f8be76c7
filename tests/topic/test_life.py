"""A Topic from apply to delete, on a real control plane."""

import json
import re
import socket

import pytest
import yaml

import finis
from tests.support import create, eventually, run_finis, unique
from tests.topic.kubelet import environment
from tests.topic.pubsub import PROJECT, LocalPubSub, http
from tests.topic.site import FINALIZER, IMAGES, conditions

POLICIES = ("CreateDelete", "CreateNoDelete", "NoCreateNoDelete")
EVENT = {"specversion": "1.0", "id": "1", "source": "/shop", "type": "sold", "region": "eu"}
EVENT |= {"time": "2030-01-31T12:00:00Z", "datacontenttype": "application/json"}


def as_installed(site):
    """The kubeconfig and the variables that `finis manifests topic` gives the controller."""
    name = unique("topic")
    printed = run_finis(
        "manifests", "topic", "--image", "finis:1", "-n", site.namespace, "--name", name
    )
    *others, deployment = yaml.safe_load_all(printed.stdout)
    site.plane.kubectl("apply", "-f", "-", input=yaml.safe_dump_all(others))
    pod = deployment["spec"]["template"]["spec"]
    env = {entry["name"]: entry.get("value") for entry in pod["containers"][0]["env"]}
    kubeconfig = site.plane.service_account_kubeconfig(
        pod["serviceAccountName"], namespace=site.namespace
    )
    return {"kubeconfig": kubeconfig, "env": {name: env[name] for name in IMAGES}}


@pytest.mark.parametrize(("ops", "server"), [("process", "emulator"), ("jobs", "google")])
def test_under_each_policy_apply_publish_pull_and_delete(site, kubelet, ops, server, request):
    pubsub = site.pubsub = request.getfixturevalue(server)
    names = {policy: unique(policy.lower()) for policy in POLICIES}
    if not pubsub.is_emulator:
        site.secret()
    pubsub.add(names["NoCreateNoDelete"])
    with site.controller("--ops", ops, **as_installed(site)):
        for policy, name in names.items():
            site.topic(name, policy)
        for policy, name in names.items():
            topic = site.ready(name)
            host = f"cre-{name}-publish.{site.namespace}.svc.cluster.local"
            assert {k: v for k, v in topic["status"].items() if k != "conditions"} == {
                "topicId": name,
                "projectId": PROJECT,
                "observedGeneration": 1,
                "address": {"url": f"http://{host}", "hostname": host},
            }
            for type in ("TopicExists", "PublisherReady", "Addressable"):
                assert conditions(topic)[type]["status"] == "True"
            held = FINALIZER in topic["metadata"].get("finalizers", [])
            assert held == (policy != "NoCreateNoDelete")

            service = site.get(f"cre-{name}-publish", "services")["spec"]
            assert [(port["port"], port["targetPort"]) for port in service["ports"]] == [(80, 8080)]
            [pod] = kubelet.pods(",".join(f"{k}={v}" for k, v in service["selector"].items()))
            pull = pubsub.subscribe(name)
            with kubelet.serving(pod) as url:
                binary = {f"ce-{k}": v for k, v in EVENT.items() if k != "datacontenttype"}
                binary["Content-Type"] = "application/json"
                assert http("POST", url, b'{"n": 1}', binary)[0] == 202
                body = json.dumps({**EVENT, "data": {"n": 1}}).encode()
                structured = {"Content-Type": "application/cloudevents+json"}
                assert http("POST", url, body, structured)[0] == 202
            assert pull() == [(b'{"n": 1}', {f"ce-{k}": v for k, v in EVENT.items()})] * 2
        for name in names.values():
            site.delete(name, cascade="Foreground" if ops == "jobs" else "Background")
        for policy, name in names.items():
            site.gone(name)
            assert pubsub.has(name) == (policy != "CreateDelete")
    actions = sorted(action for action, _, code in set(kubelet.ran) if code == 0)
    assert actions == (["create", "create", "delete", "exists"] if ops == "jobs" else [])
    for kind in ("jobs", "deployments", "services"):
        eventually(lambda kind=kind: site.list(kind) == [], f"the {kind} to go")


def test_the_crd_applies_defaults_and_refuses_what_cannot_work(site):
    assert site.topic("plain", None, project=None)["spec"] == {
        "topic": "plain",
        "propagationPolicy": "CreateNoDelete",
        "secret": {"name": "google-cloud-key", "key": "key.json"},
    }
    assert site.topic("named", secret={"name": "k"})["spec"]["secret"]["key"] == "key.json"
    for spec, field in [
        ({"topic": None}, "spec.topic"),
        ({"topic": "projects/p/topics/t"}, "spec.topic"),
        ({"topic": "google"}, "cannot begin with 'goog'"),
        ({"project": "p/../q"}, "spec.project"),
        ({"propagationPolicy": "Delete"}, "spec.propagationPolicy"),
        ({"secret": {"key": "../token"}}, "spec.secret.key"),
    ]:
        with pytest.raises(finis.ApiError, match=field):
            site.topic("bad", **spec)
    for name, spec in [
        ("named", {"topic": "other"}),
        ("named", {"project": "other"}),
        ("named", {"project": None}),
        ("plain", {"project": "other"}),
    ]:
        with pytest.raises(finis.ApiError, match="immutable"):
            site.patch(name, {"spec": spec})
    with pytest.raises(finis.ApiError, match="spec"):
        site.patch("named", {"spec": None})
    # kubectl looks a category up in its cache of discovery, which this refreshes.
    site.plane.kubectl("api-resources")
    table = site.plane.kubectl("get", "pubsub", "-n", site.namespace)
    assert table.split()[:5] == ["NAME", "READY", "REASON", "HOSTNAME", "AGE"]


def test_each_fault_is_named_and_ends_when_it_is_mended(site, kubelet, google):
    with site.controller("--verify-every", "1s") as controller:
        site.topic("orders", project=None)
        missing = f"Secret {site.namespace}/google-cloud-key does not exist"
        topic = site.shows("orders", "TopicExists", "False", "CreateFailed", missing)
        assert conditions(topic)["Ready"]["reason"] == "CreateFailed"
        assert conditions(topic)["PublisherReady"]["status"] == "Unknown"
        assert "observedGeneration" not in topic["status"]
        site.event("orders", "Warning", "InternalError", missing)
        for secret, saying in [
            ({"key": "other.json"}, "there is no key.json in Secret"),
            ({"content": google.key(type="external_account")}, '"type": "service_account"'),
            ({"content": google.key(project_id=None)}, "project is unknown"),
            ({"content": google.key(project_id="a/b")}, "no Google Cloud project id"),
            ({"content": google.key(signer="revoked")}, "invalid_grant"),
        ]:
            site.secret(**secret)
            site.shows("orders", "Ready", "False", "CreateFailed", saying)
        assert site.list("deployments") == []
        site.secret()
        assert site.ready("orders")["status"]["projectId"] == PROJECT

        site.topic("theirs", "NoCreateNoDelete")
        site.shows("theirs", "Ready", "False", "VerifyFailed", "topics/theirs does not exist")
        google.add("theirs")
        site.ready("theirs")

        google.remove("orders")
        google.remove("theirs")
        eventually(lambda: google.has("orders"))
        site.shows("theirs", "Ready", "False", "VerifyFailed")
        assert not google.has("theirs") and site.get("cre-theirs-publish", "deployments")
        shown = controller.output + json.dumps([site.list("events"), site.list("topics")])
        assert not re.search(r"PRIVATE KEY|token-[0-9a-f]{16}|Traceback", shown)


def test_events_and_the_metric_tell_of_what_was_stored(site, kubelet, proxy):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def metric(suffix):
        text = http("GET", f"http://{address}/metrics")[1]
        return float(re.search(rf"^finis_topic_ready_seconds_{suffix} (\S+)", text, re.M)[1])

    def turns_ready(request):
        return b'"address"' in request.body

    site.secret()
    with site.controller("--listen", address, kubeconfig=proxy.kubeconfig):
        with proxy.fail(403, times=None, subresource="status", where=turns_ready):
            site.topic("orders")
            site.event("orders", "Warning", "UpdateFailed")
            assert metric("count") == 0
        site.ready("orders")
        site.event("orders", "Normal", "Updated", "finalizers")
        site.event("orders", "Normal", "Updated", "status")
        site.patch("orders", {"spec": {"propagationPolicy": "CreateNoDelete"}})
        eventually(lambda: site.get("orders")["status"]["observedGeneration"] == 2)
        assert metric("count") == 1 and 0 < metric("sum") < 300


def test_a_strangers_publisher_is_left_alone_and_our_own_is_kept_in_shape(site, kubelet):
    name = "cre-orders-publish"
    manifest = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}}
    theirs = create(site.plane, {**manifest, "spec": {"ports": [{"port": 1}]}}, site.namespace)
    site.secret()
    site.topic("orders")
    with site.controller("--cluster-domain", "example.test"):
        topic = site.shows("orders", "PublisherReady", "False", "NotOwned", name)
        assert conditions(topic)["Ready"]["reason"] == "NotOwned"
        assert "address" not in topic["status"]
        assert site.get(name, "services") == theirs and site.list("deployments") == []
        site.delete(name, "services")
        assert site.ready("orders")["status"]["address"]["url"].endswith(".svc.example.test")

        image = "/spec/template/spec/containers/0/image"
        site.patch(name, [{"op": "replace", "path": image, "value": "drifted"}], "deployments")

        def container():
            return site.get(name, "deployments")["spec"]["template"]["spec"]["containers"][0]

        eventually(lambda: container()["image"] == "finis:publisher")


def test_only_the_administrator_can_lend_the_controllers_identity(site, google, tmp_path):
    (own := tmp_path / "own.json").write_text(google.key(client_email="controller@iam.example"))
    site.topic("orders")
    site.topic("typo", secret={"name": "absent"})
    with LocalPubSub() as decoy:
        # Should google-auth look any further than the file, it finds only the decoy.
        env = {"GOOGLE_APPLICATION_CREDENTIALS": own, "NO_PROXY": "127.0.0.1"}
        env |= {"GCE_METADATA_HOST": decoy.host, "GCE_METADATA_IP": decoy.host}
        env |= {"HTTP_PROXY": decoy.url, "HTTPS_PROXY": decoy.url}
        with site.controller(env=env):
            site.shows("orders", "TopicExists", "False", "CreateFailed", "does not exist")
        assert google.requests == []
        with site.controller("--allow-own-identity", env=env):
            site.shows("orders", "TopicExists", "True")
            site.shows("typo", "TopicExists", "False", "CreateFailed", "absent does not exist")
            deployment = eventually(lambda: site.get("cre-orders-publish", "deployments"))
            site.delete("orders")
            site.gone("orders")
    assert {claims["iss"] for claims in google.claims} == {"controller@iam.example"}
    assert (google.topics, decoy.requests) == (set(), [])
    pod = deployment["spec"]["template"]
    assert "--own-identity" in pod["spec"]["containers"][0]["command"]
    assert "GOOGLE_APPLICATION_CREDENTIALS" not in environment(pod) and "volumes" not in pod["spec"]
