"""The Jobs and the publisher of a Topic, as manifests."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import finis
from finis.controllers.topic._google import environment
from finis.controllers.topic._pubsub import Action, TopicName
from finis.controllers.topic._resource import TopicObject
from finis.controllers.topic._settings import Settings

Manifest = dict[str, Any]

TOPIC_LABEL = "pubsub.cloud.run/topic"
_CONTROLLER_LABEL = {"pubsub.cloud.run/controller": "cloud-run-events-pubsub-topic-controller"}
_SECRET_VERSION_ANNOTATION = "pubsub.cloud.run/secret-version"

_VOLUME = "google-cloud-key"
_MOUNT = "/var/secrets/google"
_PORT = 8080
_JOB_DEADLINE_SECONDS = 600


def _fit(head: str, tail: str = "", *, limit: int = 63, digits: int = 32, dots: bool = True) -> str:
    """`head + tail` where that is a valid name; else with a hash for the end of `head`."""
    if len(head + tail) <= limit and (dots or "." not in head):
        return head + tail
    digest = hashlib.md5(head.encode(), usedforsecurity=False).hexdigest()[:digits]
    return head[: limit - digits - len(tail)].replace(".", "-") + digest + tail


def publisher_name(name: str) -> str:
    # A Topic's name may have dots, and a Service's may not.
    return _fit(f"cre-{name}", "-publish", dots=False)


def job_label(name: str, action: Action) -> str:
    return _fit(f"ops-{name}", f"-Topic-{action}")


@dataclass(frozen=True, slots=True)
class Workloads:
    """`secret` is the key's Secret, or None where the Pods go without a key."""

    settings: Settings
    topic: TopicObject
    name: TopicName
    secret: finis.Object | None

    def job(self, action: Action) -> Manifest:
        labels = {TOPIC_LABEL: job_label(self.topic.name, action)}
        annotations = {"sidecar.istio.io/inject": "false"}
        if self.secret:
            # A changed Secret makes a new input, so a mended key is tried at once.
            annotations[_SECRET_VERSION_ANNOTATION] = self.secret.resource_version
        container = {"name": "job", "image": self.settings.job_image, "imagePullPolicy": "Always"}
        container["terminationMessagePolicy"] = "FallbackToLogsOnError"
        prefix = _fit(f"pubsub-t-{self.topic.name}", f"-topic-{action}-", limit=52, digits=8)
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"generateName": prefix, "labels": labels},
            "spec": {
                "backoffLimit": 3,
                "parallelism": 1,
                # A Pod that never starts would otherwise hold up the next operation for ever.
                "activeDeadlineSeconds": _JOB_DEADLINE_SECONDS,
                "template": {
                    "metadata": {"labels": labels, "annotations": annotations},
                    "spec": {"restartPolicy": "Never", **self._pod("op", container, ACTION=action)},
                },
            },
        }

    def knative_service(self) -> Manifest:
        manifest = self._publisher("serving.knative.dev/v1", "Service", template=self._template())
        # The publisher asks for no credentials, and Knative would put it on the public ingress.
        manifest["metadata"]["labels"]["networking.knative.dev/visibility"] = "cluster-local"
        return manifest

    def deployment(self) -> Manifest:
        template = self._template(
            ports=[{"name": "http", "containerPort": _PORT}],
            readinessProbe={"httpGet": {"path": "/healthz", "port": _PORT}},
        )
        selector = {"matchLabels": self._labels()}
        return self._publisher("apps/v1", "Deployment", selector=selector, template=template)

    def service(self) -> Manifest:
        ports = [{"name": "http", "port": 80, "targetPort": _PORT}]
        return self._publisher("v1", "Service", selector=self._labels(), ports=ports)

    def _publisher(self, api_version: str, kind: str, **spec: object) -> Manifest:
        metadata = {"name": publisher_name(self.topic.name), "labels": self._labels()}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}

    def _labels(self) -> dict[str, str]:
        return {**_CONTROLLER_LABEL, TOPIC_LABEL: _fit(self.topic.name)}

    def _template(self, **fields: object) -> Manifest:
        container = {"name": "publisher", "image": self.settings.publisher_image, **fields}
        return {"metadata": {"labels": self._labels()}, "spec": self._pod("publish", container)}

    def _pod(self, command: str, container: Manifest, **variables: str) -> Manifest:
        endpoints, key = self.settings.endpoints, self.topic.spec.secret
        variables |= {"PROJECT_ID": self.name.project, "PUBSUB_TOPIC_ID": self.name.id}
        variables |= environment(endpoints)
        container = {
            **container,
            "command": ["finis", "topic", command],
            # What the "restricted" Pod Security level asks, so that any namespace admits the Pod.
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "runAsNonRoot": True,
                "runAsUser": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        pod: Manifest = {"containers": [container]}
        if self.secret:
            variables["GOOGLE_APPLICATION_CREDENTIALS"] = f"{_MOUNT}/{key.key}"
            container["volumeMounts"] = [{"name": _VOLUME, "mountPath": _MOUNT, "readOnly": True}]
            pod["volumes"] = [{"name": _VOLUME, "secret": {"secretName": key.name}}]
        elif not endpoints.emulator_host:
            container["command"].append("--own-identity")
        container["env"] = [{"name": name, "value": value} for name, value in variables.items()]
        return pod
