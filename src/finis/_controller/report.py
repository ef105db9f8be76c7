"""What a pass leaves in its object's status: the handler's own, the reason, and `Ready`."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice

from finis._base.errors import ApiError, Error, InputError
from finis._base.groups import is_custom
from finis._controller.declare import as_json
from finis._controller.errors import Failed
from finis._controller.rules.conditions import (
    DELETING,
    FAILING,
    READY,
    Reason,
    Status,
    find_condition,
    reason_of,
    recovered,
    status_managers,
    unready,
)
from finis._controller.rules.status import rebase
from finis._controller.staged import Staged
from finis._controller.state import State, Unsaved
from finis._controller.status import not_kept
from finis._controller.subject import Subject
from finis._kube.status import is_refusal, is_too_large

# Each costs a write.
_MOST_SALVAGED = 20


class Report:
    def __init__(self, state: State, subject: Subject) -> None:
        self._state = state
        self._subject = subject

    def shown(self) -> Reason | None:
        return reason_of(self._subject.obj, self._state.name)

    async def save(self, staged: Staged) -> None:
        """`ctx.save_status`. Raises `Failed` if the server does not keep it."""
        if staged.status is None:
            return
        base, saved = staged.base, as_json(staged.status, "the status")
        wanted = self._with_readiness(base, saved)
        await self._subject.save_status(base, wanted)
        if lost := not_kept(self._subject.obj, base, wanted):
            raise Failed(lost)
        staged.base = saved

    async def write(
        self,
        staged: Staged,
        reason: Reason | None,
        *,
        failing: bool = False,
        reconciled: int | None = None,
    ) -> None:
        """Store the staged status and `reason`.

        `reconciled` is the generation that a complete reconcile saw.
        """
        state, obj = self._state, self._subject.obj
        if staged.status is None:
            base = wanted = obj.status
        else:
            base, wanted = staged.base, as_json(staged.status, "the status")
        unsaved = Unsaved(base, wanted, obj.generation) if wanted != base else None
        wanted = self._with_readiness(base, wanted, reason if failing else None)
        if reconciled is not None and "conditions" in wanted:
            wanted = recovered(wanted, state.name, datetime.now(UTC))
        observed = reconciled if reconciled is not None and self._speaks_for(staged) else None
        try:
            await self._subject.write_status(base, wanted, reason, observed=observed)
        except BaseException:
            if unsaved:
                state.note(obj.uid).unsaved = unsaved
            raise
        if staged.status is not None and (notes := state.notes.get(obj.uid)):
            notes.unsaved = None

    async def salvage(self, staged: Staged, error: Error) -> None:
        """One bad field must not cost the others, which may have the only trace of a resource."""
        if staged.status is None or not (is_refusal(error) or isinstance(error, InputError)):
            return
        base = staged.base
        changed = {key: value for key, value in staged.status.items() if value != base.get(key)}
        # They would call it ready, in a pass that is failing.
        changed.pop("conditions", None)
        for key, value in islice(changed.items(), _MOST_SALVAGED):
            with suppress(Error):
                wanted = base | as_json({key: value}, "the status")
                await self._subject.write_status(base, wanted, self.shown())

    async def catch_up(self, staged: Staged) -> None:
        """Before a handler: store what the last one staged in vain, or else stage it again."""
        notes, obj = self._state.notes.get(self._subject.obj.uid), self._subject.obj
        if not (notes and (unsaved := notes.unsaved)):
            return
        try:
            await self._subject.write_status(unsaved.base, unsaved.wanted, self.shown())
        except ApiError as error:
            if not is_refusal(error):
                raise
            # The handler or the schema can mend it, but for its size. After an edit the handler may
            # no longer know to.
            if not is_too_large(error) and (obj.deleting or obj.generation == unsaved.generation):
                staged.base = obj.status
                staged.status = as_json(rebase(*unsaved[:2], obj.status), "the status")
                return
        notes.unsaved = None

    def is_ready(self) -> bool:
        """Whether it shows a True `Ready` that this controller answers for."""
        ready = find_condition(self._subject.obj.status, READY)
        return bool(ready and ready.get("status") == "True" and self._owns_ready())

    def _with_readiness(self, base: Status, wanted: Status, fault: Reason | None = None) -> Status:
        state, obj = self._state, self._subject.obj
        if (ready := find_condition(wanted, READY)) is None:
            return wanted
        state.sets_ready |= ready != find_condition(base, READY)
        if obj.deleting:
            why = Reason(DELETING, "its deletion has begun")
        elif fault:
            why = Reason(FAILING, f"{state.name}: {fault.message}")
        else:
            return wanted
        return unready(wanted, obj.status, why, datetime.now(UTC)) if self._owns_ready() else wanted

    def _owns_ready(self) -> bool:
        """A Pod's `Ready`, or that of another operator's kind, is not ours to change."""
        state, obj = self._state, self._subject.obj
        return state.sets_ready or (is_custom(obj.kind) and status_managers(obj) == {state.name})

    def _speaks_for(self, staged: Staged) -> bool:
        """Whether observedGeneration is ours to set, and not the word of the kind's controller."""
        obj = self._subject.obj
        return is_custom(obj.kind) and (
            staged.status is not None or status_managers(obj) <= {self._state.name}
        )
