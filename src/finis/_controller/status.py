"""Writing an object's status, and the reason why its last pass stopped short."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from datetime import UTC, datetime

from finis._base.errors import Blocked, Forbidden, Invalid
from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._base.resource import Resource
from finis._controller.rules.children import covers
from finis._controller.rules.conditions import (
    Reason,
    Status,
    find_condition,
    make_condition,
    put_condition,
    reason_in_status,
    reason_of,
)
from finis._controller.rules.status import (
    Path,
    field_name,
    find_dropped,
    has_path,
    rebase,
    without_dropped,
)
from finis._kube.api import Api, Patch
from finis._kube.finalizers import edit, require_uid, require_version
from finis.names import REASON_ANNOTATION, REASON_CONDITION

_log = logging.getLogger("finis")
_RELEARN_SECONDS = 300
_NEEDED_FOR_A_REASON: tuple[Path, ...] = (
    ("conditions",),
    *(("conditions", None, field) for field in ("type", "reason", "message")),
)


class StatusWriter:
    def __init__(self, api: Api, controller: str) -> None:
        self._api = api
        self._controller = controller
        self._resource: Resource | None = None
        self._dropped: dict[Path, bool] = {}
        self._refuses_reason = False
        self._learning_since = 0.0
        # The UIDs whose status should be showing our reason.
        self._showing: set[str] = set()

    def forget(self, uid: str) -> None:
        self._showing.discard(uid)

    async def write(
        self,
        obj: Object,
        base: Status,
        wanted: Status,
        reason: Reason | None,
        *,
        observed: int | None = None,
    ) -> Object | None:
        """Store the changes from `base` to `wanted`, and show `reason` or that there is none.

        `observed` is the generation that a complete reconcile saw. Returns the stored state, or
        None if this UID is gone.
        """
        resource = await self._served(obj)
        # Without the subresource every status write raises the generation again.
        if observed is not None and "status" in resource.subresources:
            wanted = {**wanted, "observedGeneration": observed}
        if reason is None and wanted == base and reason_of(obj, self._controller) is None:
            self._showing.discard(obj.uid)
            return obj
        as_condition = reason if reason and self._keeps_reason(obj) else None
        try:
            stored = await self._store(resource, obj, base, wanted, as_condition)
        except (Invalid, Forbidden):
            if as_condition is None:
                raise
            stored = await self._store(resource, obj, base, wanted, None)
            self._refuses_reason = True
        if stored is None:
            return None
        if reason and reason_in_status(stored, self._controller) == reason:
            self._showing.add(obj.uid)
            return await self._annotate(stored, None)
        self._showing.discard(obj.uid)
        return await self._annotate(stored, reason)

    async def save(self, obj: Object, base: Status, wanted: Status) -> Object | None:
        """`write` for `save_status`, which sends even what was dropped before: CRDs get mended."""
        resource = await self._served(obj)
        shown = reason_in_status(obj, self._controller)
        return await self._store(resource, obj, base, wanted, shown, insist=is_custom(obj.kind))

    async def _served(self, obj: Object) -> Resource:
        resource = await self._api.resource(obj.kind)
        # Discovery does not show that a schema has been mended.
        stale = time.monotonic() - self._learning_since > _RELEARN_SECONDS and is_custom(obj.kind)
        if resource != self._resource or stale:
            self._resource, self._dropped, self._refuses_reason = resource, {}, False
            self._learning_since = time.monotonic()
        return resource

    def _keeps_reason(self, obj: Object) -> bool:
        # Kubernetes' own kinds, and some operators, write the whole status as they see it. Putting
        # our condition back each time would be a fight without end.
        wiped = obj.uid in self._showing and reason_in_status(obj, self._controller) is None
        return not (
            not is_custom(obj.kind)
            or wiped
            or self._refuses_reason
            or REASON_ANNOTATION + self._controller in obj.annotations
            or any(self._dropped.get(path) for path in _NEEDED_FOR_A_REASON)
        )

    async def _store(
        self,
        resource: Resource,
        obj: Object,
        base: Status,
        wanted: Status,
        reason: Reason | None,
        *,
        insist: bool = False,
    ) -> Object | None:
        type_, sent = REASON_CONDITION + self._controller, None
        dropped = {} if insist else self._dropped

        def patch_for(current: Object) -> Patch | None:
            nonlocal sent
            stored, sent = current.status, None
            status = rebase(base, wanted, stored)
            if reason or find_condition(status, type_):
                said = reason and make_condition(stored, type_, False, reason, datetime.now(UTC))
                status = put_condition(status, type_, said)
            if status == stored or (status := without_dropped(status, dropped)) == stored:
                return None
            sent = status
            # A JSON patch, since /status ignores the UID in a merge patch and writes to a namesake.
            step = {"op": "add", "path": "/status", "value": status}
            return [require_uid(current), require_version(current), step]

        subresource = "status" if "status" in resource.subresources else None
        stored = await edit(self._api, obj, patch_for, subresource=subresource)
        if stored and sent is not None:
            self._learn(resource, sent, stored)
        return stored

    def _learn(self, resource: Resource, sent: Status, stored: Object) -> None:
        for path in [path for path in self._dropped if has_path(stored.status, path)]:
            # Kubernetes' own kinds go on dropping a field whenever it is empty.
            if self._dropped[path] or is_custom(stored.kind):
                del self._dropped[path]
        for path, always in find_dropped(sent, stored.status):
            if always and not self._dropped.get(path):
                # Unless the CRD has gained a status subresource since we last looked.
                self._api.discovery.invalidate()
                ours = path[0] in ("conditions", "observedGeneration")
                _log.log(
                    logging.INFO if ours else logging.WARNING,
                    "%s does not keep %s, so it is left out for some minutes",
                    resource.name,
                    field_name(path),
                )
            self._dropped[path] = always or self._dropped.get(path, False)

    async def _annotate(self, obj: Object, reason: Reason | None) -> Object | None:
        text = reason.to_text() if reason else None
        return await annotate(self._api, obj, {REASON_ANNOTATION + self._controller: text})


def not_kept(stored: Object, base: Status, wanted: Status) -> Blocked | None:
    """Why the changes from `base` to `wanted` are not all in the stored status, if they are not."""
    expected = without_dropped(rebase(base, wanted, stored.status), {})
    if covers(stored.status, expected, omits_empty=not is_custom(stored.kind)):
        return None
    path, _ = next(find_dropped(expected, stored.status), ((), True))
    return Blocked(
        f"the server did not keep {field_name(path)} as it was saved: add it to the schema of "
        f"{stored.kind.kind}, or use ctx.pin"
    )


async def annotate(api: Api, obj: Object, texts: Mapping[str, str | None]) -> Object | None:
    """Set annotations, or for None remove them. Returns the stored state, or None if it is gone."""

    def patch_for(current: Object) -> Patch | None:
        if all(current.annotations.get(key) == text for key, text in texts.items()):
            return None
        guard = {"uid": current.uid, "resourceVersion": current.resource_version}
        return {"metadata": {**guard, "annotations": dict(texts)}}

    return await edit(api, obj, patch_for)
