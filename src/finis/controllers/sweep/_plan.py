"""A sweep in two steps: finding out what it would do, and doing just that."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import finis
from finis.controllers.sweep import _owners
from finis.controllers.sweep._cluster import identify
from finis.controllers.sweep._journal import Journal, Location, is_secret
from finis.controllers.sweep._outcome import Outcome, work_through
from finis.controllers.sweep._remover import Remover
from finis.controllers.sweep._rule import Sweep, protection, read_in_use, spare, stale
from finis.kinds import Namespace

_Group: TypeAlias = tuple[finis.Kind, str | None]

# How many live objects of a kind are asked about each finalizer's owner.
_OWNER_SAMPLE = 3
# One list replaces a GET for each object where it pays, and is small enough to hold and use up.
_LIST_SIZES = range(16, 1001)
_CLAIMS = ("PersistentVolumeClaim", "VolumeSnapshot", "VolumeGroupSnapshot")


class Removal(NamedTuple):
    """The finalizers that one object, known by its metadata, is to lose."""

    object: finis.Object
    finalizers: tuple[str, ...]

    @property
    def vanishes(self) -> bool:
        """Whether the object is being deleted, and nothing else holds it."""
        return bool(self.object.deleting) and not self.others

    @property
    def others(self) -> list[str]:
        """The finalizers that stay, those in a Namespace's spec included."""
        obj = self.object
        own = obj.spec.get("finalizers", ()) if obj.kind == Namespace else ()
        return [*(name for name in obj.finalizers if name not in self.finalizers), *own]

    @property
    def leaks(self) -> dict[str, str]:
        """What abandoning each well-known finalizer leaves behind, by its name."""
        known = {
            name: finis.known_finalizer(name, self.object.kind.kind) for name in self.finalizers
        }
        return {name: row.leaks for name, row in known.items() if row}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What `carry_out` would do. `cascades` are the dependents of the objects that vanish.

    `irreversible` has the UIDs of the removals that cannot be undone: their object is being
    deleted, or is about to be, with its owner or its namespace. `refusal` says why `carry_out`
    would refuse it now: a controller whose cleanup is due is alive.
    """

    sweep: Sweep
    removals: Sequence[Removal]
    cascades: Sequence[finis.Object] = ()
    unseen: Sequence[finis.Unseen] = ()
    warnings: Sequence[str] = ()
    irreversible: frozenset[str] = frozenset()
    refusal: str | None = None
    _scanned: Mapping[_Group, int] = field(default_factory=dict, repr=False)


async def plan(
    kube: finis.Client,
    sweep: Sweep,
    *,
    namespace: str | None = None,
    all_namespaces: bool = False,
    objects: Iterable[finis.Object] = (),
) -> Plan:
    """Find the stale finalizers, on `sweep.kinds` and on `objects`. It changes nothing.

    Raises `Refused` if one of them is protected.
    """
    scanned: Counter[_Group] = Counter()

    def wanted(obj: finis.Object) -> bool:
        scanned[obj.kind, obj.namespace] += 1
        return bool(stale(sweep, obj))

    found, unseen = await kube.scan(
        None if sweep.kinds is None else [await kube.resource(kind) for kind in sweep.kinds],
        namespace=namespace,
        all_namespaces=all_namespaces,
        selector=sweep.selector,
        keep=wanted,
    )
    # After the objects: whatever put a finalizer on one of them is then in the list.
    in_use = await read_in_use(sweep, kube)
    removals = [
        Removal(await _with_spec(kube, obj), names)
        for obj in sorted({obj.uid: obj for obj in (*found, *objects)}.values(), key=_order)
        if (names := spare(sweep, stale(sweep, obj), in_use))
    ]
    if reason := protection(sweep, (name for each in removals for name in each.finalizers)):
        raise finis.Refused(reason)
    cascades, hidden = await kube.dependents([each.object for each in removals if each.vanishes])
    unseen = sorted({entry.resource: entry for entry in (*hidden, *unseen)}.values())
    doomed = {obj.uid for obj in cascades} | await _owners.ending(kube, [o for o, _ in removals])
    irreversible = frozenset(obj.uid for obj, _ in removals if obj.uid in doomed)
    warnings, due = await _live_owners(kube, removals, irreversible)
    vanishing = [each.object for each in removals if each.vanishes]
    warnings += await _lost_data(kube, [*vanishing, *cascades])
    if "kubernetes" in sweep.finalizers:
        warnings.append(
            "a Namespace has `kubernetes` in its spec, where a sweep never removes it, since that "
            "would strand the namespace's contents: `finis why` names what it waits for"
        )
    return Plan(
        sweep=sweep,
        removals=removals,
        cascades=cascades,
        unseen=unseen,
        warnings=warnings,
        irreversible=irreversible,
        refusal=_owners.refusal(due) if due and not sweep.unsafe else None,
        _scanned=scanned,
    )


async def carry_out(
    kube: finis.Client,
    plan: Plan,
    *,
    journal: Location | None = None,
    progress: Callable[[Outcome], None] | None = None,
) -> Outcome:
    """Remove what the plan names, where it is still stale, recording each change first.

    `journal` is a file to append to; by default, a new one under $XDG_STATE_HOME/finis.
    `progress` is given the outcome so far, at the start and after each object.

    Raises `Refused`, before any change, if that would cut short the cleanup of a controller that
    is alive and the sweep is not `unsafe`.
    """
    outcome = Outcome()
    if not plan.removals:
        return outcome
    if not plan.sweep.unsafe:
        # Judged anew: a controller may have come back, or gone, while the plan waited for a yes.
        final = [each for each in plan.removals if each.object.uid in plan.irreversible]
        if due := (await _live_owners(kube, final, plan.irreversible))[1]:
            raise finis.Refused(_owners.refusal(due))
    removals = {each.object.ref: each for each in plan.removals}
    with Journal(journal, await identify(kube)) as opened:
        outcome.journal = opened.path
        remover = Remover(kube, plan.sweep, opened)
        bodies = _Bodies(kube, plan)

        async def change(ref: finis.Ref) -> Sequence[str]:
            planned, names = removals[ref]
            obj = await bodies.take(planned) or await remover.read(planned)
            if obj is None:
                return ()
            return await remover.remove(obj, names, undoable=obj.uid not in plan.irreversible)

        # Live objects first: what vanishes may start their deletion.
        for deleting in (False, True):
            refs = [ref for ref, each in removals.items() if bool(each.object.deleting) == deleting]
            await work_through(refs, change, outcome, progress)
    if not opened.path.exists():
        outcome.journal = None
    return outcome


class _Bodies:
    """Whole objects for the journal, from one list where most of a namespace's are wanted."""

    def __init__(self, kube: finis.Client, plan: Plan) -> None:
        self._kube = kube
        self._selector = plan.sweep.selector
        self._wanted = {each.object.uid for each in plan.removals}
        counts = Counter((each.object.kind, each.object.namespace) for each in plan.removals)
        self._due = {
            group
            for group, size in plan._scanned.items()
            if size in _LIST_SIZES and counts[group] * 4 >= size and not is_secret(group[0])
        }
        self._listed: dict[str, finis.Object] = {}
        self._lock = asyncio.Lock()

    async def take(self, obj: finis.Object) -> finis.Object | None:
        async with self._lock:
            if (obj.kind, obj.namespace) in self._due:
                self._due.remove((obj.kind, obj.namespace))
                # The GET that follows tells each object's own reason.
                with suppress(finis.Error):
                    listed = await self._kube.list(
                        obj.kind, namespace=obj.namespace, selector=self._selector
                    )
                    self._listed |= {each.uid: each for each in listed if each.uid in self._wanted}
        return self._listed.pop(obj.uid, None)


async def _live_owners(
    kube: finis.Client, removals: Sequence[Removal], irreversible: frozenset[str]
) -> tuple[list[str], list[str]]:
    """A text for each finalizer whose owner runs, and those of them whose cleanup is due."""
    asked: Counter[tuple[finis.Kind, str]] = Counter()
    pairs = []
    for obj, names in removals:
        for name in names:
            asked[obj.kind, name] += 1
            # One finalizer can have an owner in each namespace, so no sample can allow a loss.
            if obj.uid in irreversible or asked[obj.kind, name] <= _OWNER_SAMPLE:
                pairs.append((obj, name))
    signs = await _owners.alive(kube, pairs)
    every = {name: text for (_, name), text in signs.items()}
    due = {name: text for (uid, name), text in signs.items() if uid in irreversible}
    return list(every.values()), list(due.values())


async def _with_spec(kube: finis.Client, obj: finis.Object) -> finis.Object:
    if obj.kind == Namespace and obj.deleting:
        with suppress(finis.ApiError):
            return await kube.refresh(obj) or obj
    return obj


async def _lost_data(kube: finis.Client, going: Sequence[finis.Object]) -> list[str]:
    if not (claims := [obj for obj in going if obj.kind.kind in _CLAIMS]):
        return []
    try:
        impact = (await kube.plan_delete(*claims)).impact
    except finis.Error as error:
        return [f"claims vanish, and their data may be destroyed: {error}"]
    return [f"{e.object} goes with {e.via}: {e.detail}" for e in impact if e.effect == "data"]


def _order(obj: finis.Object) -> tuple[str, ...]:
    return (obj.kind.kind, obj.kind.api_version, obj.namespace or "", obj.name)
