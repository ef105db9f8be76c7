"""One namespace with Topics in it, as their tenant and the controller's administrator see it."""

import contextlib
import functools
import json

from finis import ApiError
from finis._manifests.crd import crd_for
from finis.controllers.topic import Topic
from tests.support import create, eventually, get, run_finis, start_finis
from tests.topic.pubsub import PROJECT

API = "pubsub.cloud.run/v1alpha1"
FINALIZER = "pubsub.cloud.run/topic-cleanup"
IMAGES = {"PUBSUB_TOPIC_IMAGE": "finis:job", "PUBSUB_PUBLISHER_IMAGE": "finis:publisher"}
PREFIXES = {"topics": f"apis/{API}", "jobs": "apis/batch/v1", "deployments": "apis/apps/v1"}
PREFIXES["ksvc"] = "apis/serving.knative.dev/v1"


@functools.cache
def install(plane):
    plane.kubectl("apply", "-f", "-", input=json.dumps(crd_for(Topic)))
    eventually(lambda: "topics" in json.dumps(get(plane, f"/apis/{API}")))
    eventually(lambda: get(plane, f"/apis/{API}/topics?limit=1"))


def conditions(topic):
    return {c["type"]: c for c in topic.get("status", {}).get("conditions", [])}


class Site:
    def __init__(self, plane, namespace, pubsub):
        install(plane)
        self.plane, self.namespace, self.pubsub = plane, namespace, pubsub

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # A Topic left behind would keep a later test from deleting a topic of the same name.
        for topic in self.list("topics"):
            with contextlib.suppress(ApiError):
                self.patch(topic["metadata"]["name"], {"metadata": {"finalizers": None}})
                self.delete(topic["metadata"]["name"])

    def controller(self, *flags, kubeconfig=None, env=None):
        env = {**IMAGES, **self.pubsub.environment(), **(env or {})}
        kubeconfig = kubeconfig or self.plane.kubeconfig
        return start_finis("topic", "-n", self.namespace, *flags, kubeconfig=kubeconfig, env=env)

    def path(self, name="", of="topics"):
        plural = "services" if of == "ksvc" else of
        prefix = f"/{PREFIXES.get(of, 'api/v1')}/namespaces/{self.namespace}/{plural}"
        return f"{prefix}/{name}" if name else prefix

    def get(self, name, of="topics"):
        return get(self.plane, self.path(name, of))

    def list(self, of):
        return self.plane.request("GET", self.path(of=of))["items"]

    def patch(self, name, patch, of="topics"):
        return self.plane.request("PATCH", self.path(name, of), patch)

    def delete(self, name, of="topics", cascade="Background"):
        self.plane.request("DELETE", self.path(name, of), {"propagationPolicy": cascade})

    def delete_namespace(self):
        self.plane.request("DELETE", f"/api/v1/namespaces/{self.namespace}")

    def namespace_is_gone(self):
        return get(self.plane, f"/api/v1/namespaces/{self.namespace}") is None

    def secret(self, name="google-cloud-key", content=None, key="key.json"):
        data = {"stringData": {key: content or self.pubsub.key()}}
        if self.get(name, "secrets"):
            return self.patch(name, data, "secrets")
        return self.plane.request(
            "POST", self.path(of="secrets"), {"metadata": {"name": name}, **data}
        )

    def topic(self, name, policy="CreateDelete", finalizers=(), **spec):
        """Its Pub/Sub topic has the same name, unless `topic=` is given. None omits a field."""
        spec = {"topic": name, "project": PROJECT, "propagationPolicy": policy, **spec}
        manifest = {"apiVersion": API, "kind": "Topic"}
        manifest["metadata"] = {"name": name, "finalizers": list(finalizers)}
        manifest["spec"] = {field: value for field, value in spec.items() if value is not None}
        return create(self.plane, manifest, self.namespace)

    def shows(self, name, type, status, reason=None, saying=""):
        """Wait for a condition, and return the Topic."""

        def shown():
            topic = self.get(name)
            found = conditions(topic).get(type, {})
            assert found.get("status") == status, conditions(topic)
            assert reason in (None, found.get("reason")), found
            assert saying in found.get("message", ""), found
            return topic

        return eventually(shown, f"{type}={status} on {name}")

    def ready(self, name):
        return self.shows(name, "Ready", "True")

    def gone(self, name, of="topics"):
        def absent():
            found = self.get(name, of)
            assert found is None, (found["metadata"].get("finalizers"), found.get("status"))
            return True

        eventually(absent, f"{of}/{name} to go")

    def event(self, name, type, reason, saying=""):
        def sent():
            about = [e for e in self.list("events") if e["involvedObject"]["name"] == name]
            seen = [(e["type"], e["reason"], e["message"]) for e in about]
            assert any(e[:2] == (type, reason) and saying in e[2] for e in seen), seen
            return True

        eventually(sent, f"the Event {reason}")

    def why(self, name):
        target = f"topics.pubsub.cloud.run/{name}"
        done = run_finis("why", target, "-n", self.namespace, kubeconfig=self.plane.kubeconfig)
        assert done.returncode == 0, done.stderr
        return " ".join(done.stdout.split())
