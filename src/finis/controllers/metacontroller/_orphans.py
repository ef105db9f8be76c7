"""One controller's Loop without the supervisor, for `finis orphans` to run its finalize hook."""

from __future__ import annotations

import math

import finis
from finis.controllers.metacontroller import _spec
from finis.controllers.metacontroller._definition import define, webhooks
from finis.controllers.metacontroller._events import Recorder
from finis.controllers.metacontroller._instance import Instance
from finis.controllers.metacontroller._settings import COMPONENT, Settings


async def loop_named(kube: finis.Client, name: str) -> finis.Loop:
    """Raises `Error` if that controller is gone, cannot start or has no finalize hook."""
    prefix, _, controller_name = name.partition("/")
    kind = _spec.DECORATOR if prefix == _spec.DECORATOR.kind.lower() else _spec.COMPOSITE
    try:
        controller = await kube.get(kind, controller_name)
    except finis.NotFound:
        raise finis.Error(f"{kind.kind} {controller_name} is gone: apply it again") from None
    spec = _spec.spec_of(controller)
    if not _spec.finalizes(spec):
        raise finis.Error(f"{controller} has no finalize hook any more")
    types = [await kube.resource(rule.type_name) for rule in spec.parent_rules]
    # Only a controller that is being deleted has to be told which of its types still count.
    definition = await define(kube, controller, spec, types if controller.deleting else ())
    settings = Settings(
        server_side_apply=False,
        apply_manager=COMPONENT,
        discovery_interval=math.inf,
        resync_interval=math.inf,
    )
    hooks = webhooks(controller, spec)
    return Instance(controller, definition, hooks, settings, Recorder(0, 0), {}, lambda: None).loop
