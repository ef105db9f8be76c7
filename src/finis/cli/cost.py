"""Showing what a delete costs, and asking about it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from finis._base.errors import Refused
from finis._base.objects import Ref
from finis._base.text import count
from finis._deletion.plan import Plan
from finis._deletion.rules.cost import Impact, is_unnamed_data
from finis.cli.output import Part, can_ask, confirm, note
from finis.cli.progress import tally

_LISTED = 20
# Up to this many plain dependents of one object get a line each.
_FEW = 4
_STYLES = {"data": "bold red", "outside": "bold red", "cascade": "dim"}
_Write = Callable[..., None]
_Finalizers = dict[str | None, list[str]]


def show_cost(plan: Plan, write: _Write) -> None:
    """The cost as a tree: under each object is what goes, or breaks, by way of it."""
    if plan.impact:
        write(("Cost:", "bold"))
        for line in _Tree(plan).lines():
            write(*line)


def ask(plan: Plan, *, yes: bool, interactive: bool = False, refuse: Collection[str] = ()) -> bool:
    """Show what the user has to know, and return whether they gave consent. Raises `Refused`."""
    check_refused(plan, refuse)
    needed = [entry for entry in plan.impact if entry.consent]
    lost = [entry for entry in plan.impact if is_unnamed_data(plan.reach, entry)]
    if interactive and plan.waves:
        show_waves(plan, note)
        show_cost(plan, note)
        confirm("Delete all this?", yes=False)
        return True
    # The plan's warnings have named what is stranded.
    _list([e for e in plan.impact if e.effect not in ("cascade", "stranded") and not e.consent])
    if needed:
        note(("This goes beyond what was named, and needs consent:", "bold"))
        _list(needed, _finalizers(plan))
        confirm("Delete them too?", yes=yes)
    elif lost and can_ask():
        confirm(f"Destroy the data of {count(len(lost), 'volume')}?", yes=yes)
    return yes or bool(needed)


def check_refused(plan: Plan, refuse: Collection[str]) -> None:
    if refused := [entry for entry in plan.impact if entry.effect in refuse]:
        _list(refused)
        effects = ", ".join(sorted({entry.effect for entry in refused}))
        raise Refused(f"nothing was changed: --refuse rules out {effects}")


def show_waves(plan: Plan, write: _Write) -> None:
    finalizers = _finalizers(plan)
    for number, wave in enumerate(plan.waves, 1):
        write((f"Wave {number}: {tally(wave)}", "bold"))
        for obj in wave:
            remarks = ["already being deleted"] * bool(obj.deleting)
            remarks += [f"cleanup: {name}" for name in finalizers.get(obj.uid, ())]
            write("  ", str(obj), (f"  ({'; '.join(remarks)})" * bool(remarks), "dim"))


def _finalizers(plan: Plan) -> _Finalizers:
    found: _Finalizers = {}
    for obj, name in plan.cleanups:
        found.setdefault(obj.uid, []).append(name)
    return found


def _list(entries: Sequence[Impact], finalizers: _Finalizers | None = None) -> None:
    """Entries that say the same share one heading. Those with a cleanup come first."""
    cleanups = finalizers or {}
    entries = sorted(entries, key=lambda entry: entry.object.uid not in cleanups)
    groups: dict[tuple[str, Ref | None, str], list[Ref]] = {}
    for entry in entries[:_LISTED]:
        groups.setdefault((entry.effect, entry.via, entry.detail), []).append(entry.object)
    for (effect, via, detail), refs in groups.items():
        note((f"{effect}: ", _STYLES.get(effect, "yellow")), detail, f" (via {via})" * bool(via))
        for ref in refs:
            names = ", ".join(cleanups.get(ref.uid, ()))
            note("  ", (str(ref), "bold"), f"  {names}" * bool(names))
    if len(entries) > _LISTED:
        note(f"  and {len(entries) - _LISTED:,} more; --dry-run -o json lists them all")


class _Tree:
    def __init__(self, plan: Plan) -> None:
        self._entries: dict[Ref, list[Impact]] = {}
        self._below: dict[Ref, list[Ref]] = {}
        self._above: dict[Ref, Ref] = {}
        for entry in plan.impact:
            ref, via = entry.object, entry.via
            self._entries.setdefault(ref, []).append(entry)
            if via and via != ref and ref not in self._above:
                self._above[ref] = via
                self._below.setdefault(via, []).append(ref)
        # What has a real effect is never folded into a count, nor is the way to it.
        self._notable: set[Ref] = set()
        for entry in plan.impact:
            step = entry.object if entry.effect != "cascade" or entry.consent else None
            while step and step not in self._notable:
                self._notable.add(step)
                step = self._above.get(step)

    def lines(self) -> Iterator[Sequence[Part]]:
        roots = [ref for ref in {**self._below, **self._entries} if ref not in self._above]
        # A stack, since owners can nest deeper than Python recurses.
        todo: list[tuple[Ref | str, str, str]] = [(ref, "  ", "  ") for ref in reversed(roots)]
        while todo:
            item, first, rest = todo.pop()
            if isinstance(item, str):
                yield (first, "dim"), (item, "dim")
                continue
            children = self._children(item)
            yield (first, "dim"), (str(item), "bold" if item in self._notable else "")
            for entry in self._entries.get(item, ()):
                if entry.effect != "cascade" or entry.consent:
                    label = entry.effect + ", needs consent" * entry.consent
                    style = _STYLES.get(entry.effect, "yellow") if not entry.consent else "bold red"
                    bar = "│ " if children else "  "
                    yield (rest + bar, "dim"), (f"{label}: ", style), entry.detail
            for index, child in enumerate(reversed(children)):
                todo.append(
                    (child, rest + ("├─ " if index else "└─ "), rest + ("│  " if index else "   "))
                )

    def _children(self, ref: Ref) -> list[Ref | str]:
        below = self._below.get(ref, [])
        notable = [child for child in below if child in self._notable]
        plain = [child for child in below if child not in self._notable]
        shown: list[Ref | str] = [*notable[:_LISTED]]
        if len(notable) > _LISTED:
            shown.append(f"{tally(notable[_LISTED:])} more like these; -o json lists them all")
        if len(plain) <= _FEW:
            return [*shown, *plain]
        for child in plain:
            plain += self._below.get(child, ())
        return [*shown, tally(plain)]
