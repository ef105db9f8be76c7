"""Putting back what a journal says was removed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import finis
from finis.controllers.sweep._cluster import identify
from finis.controllers.sweep._journal import Location, read
from finis.controllers.sweep._outcome import Outcome, work_through, writing

_GONE = "it is gone"
_DELETING = "it is being deleted, and Kubernetes accepts no new finalizer then"


async def restore(
    kube: finis.Client,
    journal: Location,
    *,
    dry_run: bool = False,
    progress: Callable[[Outcome], None] | None = None,
) -> Outcome:
    """Append a journal's finalizers to the same UIDs. Objects that are deleting or gone fail.

    Raises `Refused` if the whole journal is from another cluster.
    """
    removed, torn = read(journal)
    here = await identify(kube)
    clusters = {taken.cluster for taken in removed.values()}
    others = sorted(each.server for each in clusters if each and each.is_not(here))
    if others and len(others) == len(clusters):
        raise finis.Refused(
            f"{journal} is from another cluster, at {others[0]}, and this is the one at "
            f"{here.server}: choose that one with --context"
        )
    outcome = Outcome(journal=Path(journal).absolute())
    outcome.warnings += [
        f"{journal}, line {number} is cut short, as by a crash before its change, and is left out"
        for number in torn
    ]

    async def change(ref: finis.Ref) -> Sequence[str]:
        names, cluster = removed[ref]
        try:
            obj = await _current(kube, ref)
        except finis.Unreachable:
            raise
        except finis.Error as error:
            if cluster and cluster.may_not_be(here):
                raise finis.Error(
                    f"it was swept at {cluster.server}, which looks like another cluster; "
                    f"at {here.server}, {error}"
                ) from None
            raise
        # An entry is written before its change, which a crash or a refusal may have prevented.
        missing = [name for name in names if name not in obj.finalizers]
        if missing and obj.deleting:
            raise finis.Error(_DELETING)
        if missing and not dry_run:
            with writing(obj):
                stored = await kube.add_finalizer(obj, *missing)
            if stored is None:
                raise finis.Error(_GONE)
            if not set(missing) <= set(stored.finalizers):
                raise finis.Error(_DELETING if stored.deleting else "admission took it off again")
        return missing

    await work_through(removed, change, outcome, progress)
    return outcome


async def _current(kube: finis.Client, ref: finis.Ref) -> finis.Object:
    kind = finis.Kind(ref.api_version, ref.kind)
    try:
        await kube.resource(kind)
    except finis.NotServed:
        # The journal may be older than the versions that are served now.
        kind = (await kube.resource(f"{kind.kind}.{kind.group}")).kind
    try:
        obj = await kube.get(kind, ref.name, namespace=ref.namespace, metadata_only=True)
    except finis.NotFound:
        raise finis.Error(_GONE) from None
    if obj.uid != ref.uid:
        raise finis.Error(f"{_GONE}; the object of that name is another one")
    return obj
