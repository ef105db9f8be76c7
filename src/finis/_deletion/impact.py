"""What a plan does beyond the objects that were named."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from finis._base.builtin import foreign_finalizers
from finis._base.objects import Object
from finis._base.resource import Unseen
from finis._deletion.plan import Plan
from finis._deletion.rules.order import CRDS, NAMESPACES
from finis._deletion.stranded import Abandoned, UnservedHook, find_stranded
from finis._kube.api import Api


class Taken(NamedTuple):
    """How many objects a CRD takes with it, and how many of those were not named."""

    crd: Object
    total: int
    unnamed: int


@dataclass(frozen=True)
class Impact:
    taken: list[Taken]
    #: Unnamed objects that go with a CRD and have a cleanup, and kinds that could hide such.
    surprises: list[Object]
    hidden: list[Unseen]
    #: Each finalizer whose cleanup will run.
    cleanups: list[tuple[Object, str]]
    abandoned: list[Abandoned]
    unserved: list[UnservedHook]


async def assess(api: Api, plan: Plan) -> Impact:
    """Also adds to the plan's `unseen` the kinds that could not be looked at."""
    abandoned, unserved, unseen = await find_stranded(api, plan)
    plan.unseen = sorted({entry.resource: entry for entry in (*unseen, *plan.unseen)}.values())
    named = {obj.uid for obj in plan.named}
    namespaces = {obj.name for obj in plan.named if obj in NAMESPACES}
    crds = [obj for obj in plan.named if obj in CRDS and obj.uid in plan.contents]
    unnamed = {crd.uid: [o for o in plan.contents[crd.uid] if o.uid not in named] for crd in crds}
    return Impact(
        [Taken(c, len(plan.contents[c.uid]), len(unnamed[c.uid])) for c in crds if unnamed[c.uid]],
        [
            obj
            for objects in unnamed.values()
            for obj in objects
            if foreign_finalizers(obj) and obj.namespace not in namespaces
        ],
        [entry for entry in plan.unseen if any(entry.resource == crd.name for crd in crds)],
        [(obj, name) for obj in plan.doomed.values() for name in foreign_finalizers(obj)],
        abandoned,
        unserved,
    )
