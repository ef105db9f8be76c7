"""Taking our hold off controller objects, before the Go program runs them again."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import suppress

import finis
from finis.controllers.metacontroller import _hold, _spec
from finis.names import METACONTROLLER_HOLD, METACONTROLLER_NAMESPACE_HOLD


async def hand_back(
    kube: finis.Client, selector: str, namespace: str | None, *, dry_run: bool
) -> AsyncIterator[tuple[finis.Object, str]]:
    """Each controller that we held, with why it is still held, or no text if it was let go.

    With `namespace`, it takes off only the hold of the process that ran for that one.
    """
    for kind in (_spec.COMPOSITE, _spec.DECORATOR):
        controllers = []
        with suppress(finis.NotServed):
            controllers = await kube.list(kind, selector=selector)
        for controller in controllers:
            names = [
                name
                for name in dict.fromkeys((*controller.finalizers, *controller.annotations))
                if name == METACONTROLLER_HOLD or name.startswith(METACONTROLLER_NAMESPACE_HOLD)
            ]
            if namespace:
                names = [name for name in names if name == _hold.hold_name(namespace)]
            if names:
                yield controller, await _let_go(kube, controller, names, namespace, dry_run)


async def _let_go(
    kube: finis.Client,
    controller: finis.Object,
    names: list[str],
    namespace: str | None,
    dry_run: bool,
) -> str:
    spec = _spec.spec_of(controller)
    # The Go program knows nothing of these types, and would strand the finalizer on them.
    types = {type_ for name in names for type_ in _hold.types_to_leave(controller, spec, name)}
    outstanding = await _hold.leave(kube, controller, spec, types, namespace, dry_run=True)
    if outstanding.types:
        return str(outstanding)
    current: finis.Object | None = controller
    for name in () if dry_run else names:
        current = current and await _hold.store(kube, current, name, ())
    return ""
