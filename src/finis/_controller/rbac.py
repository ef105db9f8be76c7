"""What the runtime does on a Controller's behalf, beyond reading the kinds that it watches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from finis._controller.controller import Controller
from finis._loop.record.home import Revision
from finis.kinds import Event, Job


def rules_for(controller: Controller) -> list[Mapping[str, Any]]:
    kind = controller.kind
    rules: list[Mapping[str, Any]] = [
        {"kind": kind, "verbs": ["patch"]},
        {"kind": kind, "subresource": "status", "verbs": ["patch"]},
        {"kind": Event, "verbs": ["create"]},
        {"kind": Revision, "verbs": ["get", "list", "create", "patch", "delete"], "home": True},
    ]
    if controller.owns:
        # Clusters that enforce owner references' permissions ask this for blockOwnerDeletion.
        rules.append({"kind": kind, "subresource": "finalizers", "verbs": ["update"]})
    rules += [{"kind": owned, "verbs": ["create", "patch", "delete"]} for owned in controller.owns]
    if Job in controller.owns:
        # Whether a Job's Pods have ended, what they said, and why it has none.
        rules.append({"apiGroups": [""], "resources": ["pods", "events"], "verbs": ["list"]})
    return [*rules, *controller.rules]
