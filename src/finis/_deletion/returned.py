"""Objects that a controller made again after they were deleted."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from finis._base.errors import Error
from finis._base.objects import Object
from finis._graph.fields import entries
from finis._graph.inventory import INSTANCE, tags
from finis._kube.api import Api
from finis._kube.lookup import look_up

# How long a controller is given to notice, where the object shows that it has one.
_PAUSES = (0.1, 0.3, 0.6)


class Returned(NamedTuple):
    """The new object, and who made it: its controlling owner, or else its field manager."""

    object: Object
    by: str | None

    def to_json(self) -> dict[str, Any]:
        return {"object": self.object.ref.to_json(), "by": self.by}


async def find_returned(
    api: Api, deleted: Sequence[Object], doomed: Collection[str]
) -> list[Returned]:
    """The namesakes of deleted objects. `doomed` are the UIDs of all that went."""
    found: list[Object] = []
    wanted = {obj.ref._replace(uid=None): obj for obj in deleted}
    # The delete has succeeded, whatever becomes of this look.
    with suppress(Error):
        for pause in (0, *_PAUSES):
            await asyncio.sleep(pause)
            now = await look_up(api, wanted)
            found += (obj for ref, obj in now.items() if obj.uid != wanted[ref].uid)
            wanted = {r: o for r, o in wanted.items() if r not in now and _is_managed(o, doomed)}
            if not wanted:
                break
    return [Returned(obj, _maker(obj)) for obj in found]


def _is_managed(obj: Object, doomed: Collection[str]) -> bool:
    if obj.controller:
        # A ReplicaSet or a Job gives its next Pod another name.
        renames = obj.controller.kind in ("ReplicaSet", "DaemonSet", "Job", "CronJob")
        return obj.controller.uid not in doomed and not renames
    deployed = any(tag.tool not in (INSTANCE, "helm.sh") for tag in tags(obj))
    return deployed or b'"manager":"kube-controller-manager"' in obj._raw


def _maker(obj: Object) -> str | None:
    if owner := obj.controller:
        return f"{owner.kind} {owner.name}"
    written = entries(obj, "metadata", "managedFields")
    return min(written, key=lambda entry: entry.get("time") or "", default={}).get("manager")
