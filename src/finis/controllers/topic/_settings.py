"""What the controller's administrator decides."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

import finis
from finis.controllers.topic._google import Endpoints
from finis.controllers.topic._pubsub import PROJECT_PATTERN


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The options of `finis topic`, under the same names. `verify_every` is in seconds.

    Raises `InputError` for a missing image or a malformed value.
    """

    publisher_image: str
    job_image: str | None = None
    project: str | None = None
    ops: Literal["process", "jobs"] = "process"
    allow_delete_in_process: bool = False
    allow_own_identity: bool = False
    publisher: Literal["auto", "knative", "deployment"] = "auto"
    cluster_domain: str = "cluster.local"
    verify_every: float = 600
    endpoints: Endpoints = field(default_factory=Endpoints)

    def __post_init__(self) -> None:
        if not self.publisher_image:
            raise finis.InputError(
                "publishers need an image: set PUBSUB_PUBLISHER_IMAGE or --publisher-image"
            )
        if self.ops not in ("process", "jobs"):
            raise finis.InputError(f"ops is {self.ops!r}; use process or jobs")
        if self.ops == "jobs" and not self.job_image:
            raise finis.InputError("Jobs need an image: set PUBSUB_TOPIC_IMAGE or --job-image")
        if self.publisher not in ("auto", "knative", "deployment"):
            raise finis.InputError(
                f"publisher is {self.publisher!r}; use auto, knative or deployment"
            )
        if self.project is not None and not re.fullmatch(PROJECT_PATTERN, self.project):
            raise finis.InputError(f"{self.project!r} is no Google Cloud project id")
        if not re.fullmatch(r"[a-z0-9-]+(\.[a-z0-9-]+)*", self.cluster_domain):
            raise finis.InputError(f"{self.cluster_domain!r} is no domain, such as cluster.local")
        if not self.verify_every >= 1:
            raise finis.InputError("topics can be verified at most once a second")
