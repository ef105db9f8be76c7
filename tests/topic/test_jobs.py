"""`--ops jobs`. Kubernetes' Job controller is real; the tests run the Pods."""

import hashlib
import re

from hypothesis import given
from hypothesis import strategies as st

from finis.controllers.topic._manifests import job_label, publisher_name
from tests.support import eventually
from tests.topic.kubelet import environment
from tests.topic.pubsub import PROJECT
from tests.topic.site import conditions


def pod_for(kubelet, name, action):
    [pod] = eventually(lambda: kubelet.pods(f"pubsub.cloud.run/topic={job_label(name, action)}"))
    return pod


def test_a_job_has_the_key_and_the_controller_never_receives_it(site, kubelet, google, proxy):
    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    site.plane.request("PATCH", f"/api/v1/namespaces/{site.namespace}", restricted)
    site.secret("keys", key="sa.json")
    secret = {"name": "keys", "key": "sa.json"}
    uid = site.topic("orders", project=None, secret=secret)["metadata"]["uid"]
    long = "x." * 120 + "x"
    site.topic(long, "CreateNoDelete", topic="long", secret=secret)
    kubelet.paused = {"create", "delete"}
    with site.controller("--ops", "jobs", "--project", PROJECT, kubeconfig=proxy.kubeconfig):
        pod = pod_for(kubelet, "orders", "create")
        site.shows("orders", "Ready", "Unknown", "Creating")
        assert site.list("deployments") == []
        job = site.get(pod["metadata"]["ownerReferences"][0]["name"], "jobs")
        assert job["metadata"]["name"].startswith("pubsub-t-orders-topic-create-")
        assert job["metadata"]["labels"]["pubsub.cloud.run/topic"] == "ops-orders-Topic-create"
        assert [(o["uid"], o["controller"]) for o in job["metadata"]["ownerReferences"]] == [
            (uid, True)
        ]
        assert (job["spec"]["backoffLimit"], job["spec"]["parallelism"]) == (3, 1)
        assert pod["metadata"]["annotations"]["sidecar.istio.io/inject"] == "false"
        [container] = pod["spec"]["containers"]
        assert [container[f] for f in ("name", "image", "imagePullPolicy")] == [
            "job",
            "finis:job",
            "Always",
        ]
        assert environment(pod) == {
            "ACTION": "create",
            "PROJECT_ID": PROJECT,
            "PUBSUB_TOPIC_ID": "orders",
            "GOOGLE_APPLICATION_CREDENTIALS": "/var/secrets/google/sa.json",
            **google.environment(),
        }
        kubelet.paused = {"delete"}
        site.ready("orders")
        site.ready(long)

        site.delete("orders")
        name = pod_for(kubelet, "orders", "delete")["metadata"]["ownerReferences"][0]["name"]
        site.shows("orders", "TopicExists", "Unknown", "Deleting")
        metadata = site.get(name, "jobs")["metadata"]
        assert "ownerReferences" not in metadata and uid in metadata["labels"].values()
        kubelet.paused = set()
        site.gone("orders")
        assert site.get(name, "jobs") is None and not google.has("orders")
    # Its own record of young Topics is in Secrets too.
    about_secrets = [
        r
        for r in proxy.requests(resource="secrets")
        if r.verb != "create" and not (r.name or "").startswith("finis-")
    ]
    accepted = [{k.lower(): v for k, v in r.headers.items()}["accept"] for r in about_secrets]
    assert accepted and all("as=PartialObjectMetadata" in accept for accept in accepted)


def test_a_failed_job_is_reported_and_replaced(site, kubelet, google, proxy):
    site.secret(content=google.key(signer="revoked"))
    site.topic("orders")
    refusal = proxy.fail(403, times=None, verb="write", resource="jobs")
    with site.controller("--ops", "jobs", kubeconfig=proxy.kubeconfig):
        site.shows("orders", "TopicExists", "False", "CreateFailed", "Job")
        refusal.release()
        topic = site.shows("orders", "TopicExists", "False", "CreateFailed", "invalid_grant")
        assert "[BackoffLimitExceeded] Job has reached" in conditions(topic)["Ready"]["message"]
        with google.fail(503):
            site.secret()
            site.shows("orders", "TopicExists", "False", "CreateFailed", "503 UNAVAILABLE")
        site.ready("orders")


def test_an_old_successful_job_hides_no_deleted_topic(site, kubelet, google):
    site.secret()
    site.topic("orders")
    with site.controller("--ops", "jobs", "--verify-every", "2s"):
        before = conditions(site.ready("orders"))["Ready"]
        google.remove("orders")
        eventually(lambda: google.has("orders"))
        assert conditions(site.get("orders"))["Ready"] == before


def test_a_slow_create_job_cannot_run_after_the_delete_job(site, kubelet, google):
    site.secret()
    kubelet.paused = {"create"}
    cascades = ("Background", "Foreground", "Orphan")
    with site.controller("--ops", "jobs"):
        for cascade in cascades:
            site.topic(cascade.lower())
        pods = [pod_for(kubelet, cascade.lower(), "create") for cascade in cascades]
        for cascade, pod in zip(cascades, pods, strict=True):
            kubelet.claim(pod)
            kubelet.bind(pod)
            site.delete(cascade.lower(), cascade=cascade)
        for cascade in cascades:
            site.shows(cascade.lower(), "finis.dev/topic", "False", "Waiting")
        # An orphaned Job, and a Pod whose Job is gone, are no children of the Topic.
        site.shows("orphan", "finis.dev/topic", "False", saying="since it was orphaned")
        site.delete(pods[0]["metadata"]["ownerReferences"][0]["name"], "jobs")
        site.shows("background", "finis.dev/topic", "False", saying="Pod ")
        for pod in pods:
            topic = environment(pod)["PUBSUB_TOPIC_ID"]
            assert kubelet.pods(f"pubsub.cloud.run/topic={job_label(topic, 'delete')}") == []
            kubelet.run(pod)
            kubelet.confirm_stopped(pod)
        for cascade in cascades:
            site.gone(cascade.lower())
    assert google.count("PUT") == 3 and google.topics == set()


def test_a_terminating_namespace_needs_leave_to_delete_in_process(site, kubelet, google):
    site.secret()
    site.topic("orders")
    with site.controller("--ops", "jobs"):
        site.shows("orders", "TopicExists", "True")
        site.delete_namespace()
        site.shows("orders", "TopicExists", "False", "DeleteFailed", "is terminating")
        said = site.why("orders")
        assert "--allow-delete-in-process" in said and "switch to CreateNoDelete" in said
    assert google.has("orders")
    with site.controller("--ops", "jobs", "--allow-delete-in-process"):
        site.gone("orders")
        site.gone("google-cloud-key", "secrets")
    assert not google.has("orders")


def test_a_long_publisher_name_is_shortened_as_the_original_does():
    assert publisher_name("a" * 51) == f"cre-{'a' * 51}-publish"
    digest = hashlib.md5(f"cre-{'a' * 52}".encode()).hexdigest()
    assert publisher_name("a" * 52) == f"cre-{'a' * 19}{digest}-publish"


@given(st.from_regex(r"[a-z0-9]{1,40}([.-][a-z0-9]{1,40}){0,5}", fullmatch=True))
def test_every_topic_name_gives_valid_names_of_its_own(name):
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", publisher_name(name))
    assert re.fullmatch(r"[a-z][A-Za-z0-9.-]{0,61}[a-z]", job_label(name, "create"))
    for other in {name + "x", name.replace(".", "-")} - {name}:
        assert publisher_name(other) != publisher_name(name)
        assert job_label(other, "create") != job_label(name, "create")
