"""The Topic kind. Its CRD is generated from these types."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

import finis
from finis.controllers.topic._pubsub import PROJECT_PATTERN, TOPIC_PATTERN

_DNS_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"


def _rules(*rules: tuple[str, str]) -> dict[str, object]:
    return {"x-kubernetes-validations": [{"rule": r, "message": m} for r, m in rules]}


class SecretKey(Struct, frozen=True):
    """A service-account key, as JSON in a Secret of the same namespace."""

    name: Annotated[str, Meta(pattern=rf"^{_DNS_LABEL}(\.{_DNS_LABEL})*$", max_length=253)] = (
        "google-cloud-key"
    )
    key: Annotated[str, Meta(pattern=r"^\.?[A-Za-z0-9_-][A-Za-z0-9._-]*$", max_length=253)] = (
        "key.json"
    )


class TopicSpec(Struct, frozen=True, rename="camel"):
    """A Google Cloud Pub/Sub topic, and an HTTP endpoint that publishes CloudEvents to it."""

    topic: Annotated[
        str,
        Meta(
            description="The topic's id, without projects/.../topics/. Immutable.",
            pattern=TOPIC_PATTERN,
            max_length=255,
            extra_json_schema=_rules(
                ("self == oldSelf", "topic is immutable"),
                ("!self.startsWith('goog')", "a topic id cannot begin with 'goog'"),
            ),
        ),
    ]
    project: (
        Annotated[
            str,
            Meta(
                description="By default the controller's project, else the key's. Immutable.",
                pattern=PROJECT_PATTERN,
                max_length=128,
            ),
        ]
        | None
    ) = None
    secret: SecretKey = SecretKey()
    propagation_policy: Annotated[
        Literal["CreateDelete", "CreateNoDelete", "NoCreateNoDelete"],
        Meta(description="Whether the topic is created, and whether it goes with this object."),
    ] = "CreateNoDelete"


class _Address(Struct):
    url: str | None = None
    hostname: str | None = None


class _Status(Struct, rename="camel"):
    topic_id: str | None = None
    project_id: str | None = None
    address: _Address | None = None


# On the spec, since a rule on the field would not see it being added or removed.
_SAME_PROJECT = (
    "has(self.project) == has(oldSelf.project)"
    " && (!has(self.project) || self.project == oldSelf.project)"
)
_Spec = Annotated[
    TopicSpec, Meta(extra_json_schema=_rules((_SAME_PROJECT, "project is immutable")))
]

_READY = '.status.conditions[?(@.type=="Ready")]'

Topic = finis.Kind(
    "pubsub.cloud.run/v1alpha1",
    "Topic",
    spec=_Spec,
    crd=finis.Crd(
        own=True,
        categories=("all", "knative", "pubsub"),
        status=_Status,
        columns=(
            {"name": "Ready", "type": "string", "jsonPath": f"{_READY}.status"},
            {"name": "Reason", "type": "string", "jsonPath": f"{_READY}.reason"},
            {"name": "Hostname", "type": "string", "jsonPath": ".status.address.hostname"},
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ),
    ),
)

TopicObject = finis.Object[TopicSpec]
