"""What a teardown that stopped has left, and why."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from finis._base.objects import Object
from finis._base.text import some_of
from finis._deletion.teardown import Teardown
from finis._diagnosis.result import Blocker, Diagnosis
from finis._graph import storage
from finis._graph.graph import CONTAINERS, NAMESPACES
from finis._kube.api import Api

_log = logging.getLogger("finis")
_DIAGNOSIS_SECONDS = 30
_CAUSES = 20


class Leftover(NamedTuple):
    last: Object
    diagnosis: Diagnosis


async def explain_leftovers(api: Api, teardown: Teardown) -> list[Leftover]:
    """As `leftovers`, with a full diagnosis of what is awaited. A failure there is only noted."""
    # Imported late: a delete that finishes never needs it.
    from finis._diagnosis.why import diagnose

    awaited = teardown.awaited
    try:
        async with asyncio.timeout(_DIAGNOSIS_SECONDS):
            found = await diagnose(api, awaited) if awaited else []
    except Exception as error:
        # Whatever went wrong in explaining the time-out, the time-out is what the caller must hear.
        _log.debug("the diagnosis failed", exc_info=True)
        why = str(error) or f"it took over {_DIAGNOSIS_SECONDS}s"
        found = [_from_metadata(obj, f"No full diagnosis: {why}") for obj in awaited]
    return leftovers(
        teardown,
        [
            Leftover(obj, diagnosis if diagnosis.exists else _unreadable(obj, diagnosis))
            for obj, diagnosis in zip(awaited, found, strict=True)
        ],
    )


def leftovers(teardown: Teardown, awaited: Sequence[Leftover] | None = None) -> list[Leftover]:
    """What is awaited, and then what was held back for it. It sends no request."""
    if teardown.pulse.lost:
        note = f"finis lost the API server ({teardown.pulse.lost}); this is the last state it saw."
        return [
            Leftover(obj, Diagnosis(obj.ref, bool(obj.deleting), exists=None, notes=(note,)))
            for obj in (*teardown.awaited, *teardown.untouched)
        ]
    if awaited is None:
        awaited = [Leftover(obj, _from_metadata(obj)) for obj in teardown.awaited]
    explained = {leftover.last.uid: leftover.diagnosis for leftover in awaited}
    result = [*awaited, *(Leftover(obj, _from_metadata(obj)) for obj in teardown.unawaited)]
    for obj, first in held_back(teardown):
        # For a namespace or a CRD, the root causes are those of its contents.
        inside = [explained[o.uid] for o in first if obj in CONTAINERS and o.uid in explained]
        blockers = tuple(
            blocker
            if blocker.object == d.object
            else replace(blocker, path=(d.object, *blocker.path))
            for d in inside
            for blocker in d.blockers
        )
        detail = "finis has not deleted it" + f": {some_of(first, 2)} must go first" * bool(first)
        own = Blocker(obj.ref, "not-deleting", detail=detail)
        diagnosis = Diagnosis(obj.ref, bool(obj.deleting), blockers or (own,), notes=(detail,))
        result.append(Leftover(obj, diagnosis))
    return result


def held_back(teardown: Teardown) -> list[tuple[Object, list[Object]]]:
    """Each object that has not had its turn, with some of those for which it waits."""
    stuck = {obj.uid: obj for obj in (*teardown.awaited, *(obj for obj, _ in teardown.failed))}
    causes = teardown.plan.order.precedence.waiting_for(stuck, _CAUSES)
    return [(obj, [stuck[uid] for uid in causes.get(obj.uid, ())]) for obj in teardown.untouched]


def waits_for(obj: Object) -> str:
    """What an object's own metadata says that it waits for, in a few words."""
    if not obj.deleting:
        who = "its provisioner" if storage.is_volume(obj) else "the garbage collector"
        return f"{who} has yet to delete it"
    if obj.finalizers:
        return f"finalizer{'s' * (len(obj.finalizers) > 1)} {', '.join(obj.finalizers)}"
    return "its contents are being deleted" if obj in NAMESPACES else "it is shutting down"


def _from_metadata(obj: Object, *notes: str) -> Diagnosis:
    blockers = tuple(
        Blocker(obj.ref, "finalizer", name, detail=f"waits for finalizer {name}")
        for name in (obj.finalizers if obj.deleting else ())
    )
    return Diagnosis(obj.ref, bool(obj.deleting), blockers, notes=notes)


def _unreadable(obj: Object, diagnosis: Diagnosis) -> Diagnosis:
    if diagnosis.exists is None:
        known = _from_metadata(obj, "It cannot be read any more; this is its last known state.")
        return replace(
            known, blockers=diagnosis.blockers or known.blockers, unseen=diagnosis.unseen
        )
    return replace(diagnosis, object=obj.ref, notes=("It went just after the time ran out.",))
