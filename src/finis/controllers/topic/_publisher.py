"""A Topic's publisher: a Knative Service, or a Deployment and a Service."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import finis
from finis.controllers.topic._manifests import Workloads, publisher_name
from finis.controllers.topic._status import ADDRESSABLE, PUBLISHER_READY, find, mark, mirror, truth

KnativeService = finis.optional(finis.Kind("serving.knative.dev/v1", "Service"))


def reconcile_publisher(workloads: Workloads, ctx: finis.Context) -> None:
    """Declare the publisher, and copy its readiness and its address into the status."""
    try:
        ready, url = _declare(workloads, ctx)
    except finis.NotOwned as error:
        mark(ctx, PUBLISHER_READY, False, "NotOwned", str(error))
        # Events sent to an address recorded earlier would now reach a stranger.
        ctx.status.pop("address", None)
        mark(ctx, ADDRESSABLE, None)
        raise
    if ready:
        mirror(ctx, PUBLISHER_READY, ready)
    else:
        mark(ctx, PUBLISHER_READY, None, "PublisherStatus", "the publisher has no status yet")
    if not truth(ready):
        return
    if hostname := urlsplit(url).hostname:
        ctx.status["address"] = {"url": url, "hostname": hostname}
        mark(ctx, ADDRESSABLE, True)
    else:
        ctx.status.pop("address", None)
        mark(ctx, ADDRESSABLE, False, "emptyHostname", "the publisher is ready but has no address")


def _declare(workloads: Workloads, ctx: finis.Context) -> tuple[Mapping[str, Any], str]:
    """The publisher's own word on its readiness, and its URL within the cluster."""
    settings, topic = workloads.settings, workloads.topic
    if settings.publisher != "deployment" and ctx.serves(KnativeService):
        service = ctx.child(workloads.knative_service())
        status = service.status if service else {}
        return find(status, "Ready"), (status.get("address") or {}).get("url") or ""
    if settings.publisher == "knative":
        problem = "Knative Serving is not installed: install it, or use --publisher deployment"
        mark(ctx, PUBLISHER_READY, False, "KnativeMissing", problem)
        raise finis.Blocked(problem)
    service = ctx.child(workloads.service())
    deployment = ctx.child(workloads.deployment())
    host = f"{publisher_name(topic.name)}.{topic.namespace}.svc.{settings.cluster_domain}"
    return find(deployment.status, "Available") if service and deployment else {}, f"http://{host}"
