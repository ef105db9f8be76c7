"""One life of one object under a controller: create, settle, edit, delete, and see what is left."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from finis._base.errors import Error, InputError, NotFound, NotServed
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._client.client import Client
from finis._controller.controller import Controller
from finis._loop.key import Key
from finis._run.serve import Runnable
from finis.names import HOLD_FINALIZER, OWNER_LABEL
from finis.testing._operator import Operator, Passed, call_either
from finis.testing._script import Fault, Mishap, Script

# A controller may take a few complete passes to converge, as when status follows a child.
_MOST_WRITING_PASSES = 8
# On a slow machine, patience alone could run out before the controller has had its chance.
_FEWEST_TRIES = 10
_SLOWEST_PASS = 60
_POLL = 0.005


class Counterexample(Error, AssertionError):
    """The crash explorer found a sequence that goes wrong.

    `problem` is "leaks", "sticks" or "keeps writing", `detail` says what, and `steps` how.
    """

    def __init__(self, who: str, problem: str, detail: str, steps: Sequence[str]) -> None:
        numbered = (f"{number:>4}. {step}" for number, step in enumerate(steps, 1))
        super().__init__("\n".join([f"{who} {problem}: {detail}", *numbered]))
        self.problem = problem
        self.detail = detail
        self.steps = tuple(steps)


@dataclass(frozen=True)
class Setting:
    """What all lives of one exploration share."""

    kube: Client
    controllers: Sequence[Runnable]
    restart: Callable[[], Sequence[Runnable]]
    sample: Mapping[str, Any]
    edits: Sequence[Mapping[str, Any]]
    outside: Callable[[], Any] | None
    meanwhile: Callable[[], Any] | None
    watched: str | None
    patience: float


class Life:
    def __init__(self, setting: Setting, fault: Fault | None) -> None:
        self.script = Script(fault)
        self._setting = setting
        self._kube = setting.kube
        self._name = " with ".join(controller.name for controller in setting.controllers)
        self._controllers = [c for c in setting.controllers if isinstance(c, Controller)]
        self._holds = {HOLD_FINALIZER + c.name for c in self._controllers if c.reads}

    async def live(self) -> None:
        """Raises `Counterexample`. Either way the object and its children are removed."""
        before, held = await self._outside(), await self._held()
        self._obj = await self._kube.create(self._setting.sample)
        self.script.user_acts(f"{self._obj} is created")
        self._operator = self._new_operator()
        try:
            async with asyncio.TaskGroup() as tasks:
                operating = tasks.create_task(self._operate())
                await self._play(before)
                await self._check_leftovers(before, held)
                operating.cancel()
        except BaseException as error:
            await self._tidy(held)
            cause = error
            while isinstance(cause, ExceptionGroup):
                cause = cause.exceptions[0]
            raise cause from cause.__cause__

    async def _play(self, before: set[str]) -> None:
        setting, script = self._setting, self.script
        await self._settle()
        if script.fault is None:
            await self._check_worth_exploring(before)
            await self._check_clock()
        for edit in setting.edits:
            if not script.deleted:
                script.user_acts(f"it is edited: {edit}")
                # A late pass may still bring the fault, and with it the delete.
                with contextlib.suppress(NotFound):
                    await self._caught_up(await self._kube.patch(self._obj, edit))
                await self._settle()
        if not script.deleted:
            script.deleted = True
            script.user_acts("it is deleted")
            await self._caught_up(await self._kube.delete(self._obj))
        await self._retry(self._lingering)

    def _new_operator(self) -> Operator:
        return Operator(self._setting.restart(), Key.of(self._obj), self.script, self._delete)

    async def _operate(self) -> None:
        while True:
            async with asyncio.TaskGroup() as tasks:
                serving = tasks.create_task(self._operator.serve(self._kube, self._setting.watched))
                await self._operator.crashed.wait()
                serving.cancel()
            if self.script.fault and self.script.fault.mishap is Mishap.CRASH_AND_DELETE:
                await self._delete()
            self._operator = self._new_operator()

    async def _delete(self) -> None:
        self.script.deleted = True
        await self._kube.delete(self._obj)

    async def _caught_up(self, written: Object | None) -> None:
        """Wait for the watch, or a forced pass would act on the state before."""
        while written and not self._operator.has_seen(written):
            await asyncio.sleep(_POLL)

    async def _force_pass(self) -> Passed:
        try:
            async with asyncio.timeout(_SLOWEST_PASS + self._setting.patience):
                while not (passed := await self._operator.force_pass()):
                    await asyncio.sleep(_POLL)
        except TimeoutError:
            why = "no pass ends: a handler hangs, a kind cannot be watched, or nothing handles it"
            raise self._found("sticks", why) from None
        return passed

    async def _retry(self, obstacle: Callable[[Passed], Awaitable[str | None]]) -> None:
        """Run passes until there is no obstacle, with no back-off or wait between them."""
        deadline, tries = time.monotonic() + self._setting.patience, 0
        while why := await obstacle(passed := await self._force_pass()):
            tries += 1
            if tries >= _FEWEST_TRIES and time.monotonic() > deadline:
                raise self._found("sticks", why)
            if self._setting.meanwhile:
                await call_either(self._setting.meanwhile)
            if not passed.writes:
                await asyncio.sleep(min(_POLL * tries, 0.2))

    async def _settle(self) -> None:
        writing = 0

        async def unsettled(passed: Passed) -> str | None:
            nonlocal writing
            writing = writing + 1 if passed.writes and not passed.trouble else 0
            if writing > _MOST_WRITING_PASSES:
                raise self._keeps_writing(passed.writes)
            if self.script.deleted or not (passed.writes or passed.trouble):
                return None
            return f"it does not settle: {passed.trouble or passed.writes[-1]}"

        await self._retry(unsettled)

    async def _check_clock(self) -> None:
        """A timestamp in whole seconds changes between no two passes that follow each other."""
        possible, steps = list(self.script.possible), list(self.script.steps)
        for _ in range(2):
            await asyncio.sleep(1.05)
            if not (writes := (await self._force_pass()).writes):
                self.script.possible, self.script.steps = possible, steps
                return
        raise self._keeps_writing(writes)

    async def _check_worth_exploring(self, before: set[str]) -> None:
        # Either would make every run pass, whatever the controller does.
        name = self._name
        if not self.script.possible:
            raise InputError(f"{name} ignores {self._obj}: does the sample match its `when`?")
        if self._setting.outside and not await self._outside() - before:
            raise InputError(
                f"`outside` lists nothing new once {self._obj} is reconciled, so it could show no "
                f"leak; pass None if {name} makes nothing outside the cluster"
            )

    async def _lingering(self, passed: Passed) -> str | None:
        why = passed.trouble
        if not why and (now := await self._kube.refresh(self._obj)):
            why = f"it holds {', '.join(now.finalizers)}"
        return why and f"it does not go: {why}"

    async def _check_leftovers(self, before: set[str], held: dict[str, Object]) -> None:
        children = await self._children()
        ownerless = [str(child) for child in children if not (child.owners or child.deleting)]
        if left := sorted(await self._outside() - before) + ownerless:
            raise self._found("leaks", f"{self._obj} is gone, and left {', '.join(left)}")
        # Do the garbage collector's work: it learns of a new kind only every 30 s.
        children = [rest for child in children if (rest := await self._kube.delete(child))]

        async def leftover(_: Passed) -> str | None:
            for child in children:
                if now := await self._kube.refresh(child):
                    return f"its child {now} does not go: it holds {', '.join(now.finalizers)}"
            kept = [str(obj) for uid, obj in (await self._held()).items() if uid not in held]
            return f"its hold on {kept[0]} does not end" if kept else None

        if children or self._holds:
            await self._retry(leftover)

    async def _tidy(self, held: dict[str, Object]) -> None:
        """After a life that went wrong, leave the cluster as it was found."""
        for obj in (self._obj, *await self._children()):
            if lingering := await self._kube.delete(obj, grace_period=0):
                await self._kube.remove_finalizer(lingering, *lingering.finalizers)
        for uid, obj in (await self._held()).items():
            if uid not in held:
                await self._kube.remove_finalizer(obj, *self._holds)

    async def _outside(self) -> set[str]:
        if self._setting.outside is None:
            return set()
        listed = await call_either(self._setting.outside)
        if isinstance(listed, str | bytes) or not isinstance(listed, Iterable):
            raise InputError(f"`outside` must return a list, not a {type(listed).__name__}")
        return set(map(str, listed))

    async def _children(self) -> list[Object]:
        uid = self._obj.uid
        return [
            obj
            for obj in await self._list(self._operator.watched)
            if obj.labels.get(OWNER_LABEL) == uid or any(owner.uid == uid for owner in obj.owners)
        ]

    async def _held(self) -> dict[str, Object]:
        read = {kind for controller in self._controllers for kind in controller.reads}
        return {o.uid: o for o in await self._list(read) if self._holds & {*o.finalizers}}

    async def _list(self, kinds: Iterable[Kind]) -> list[Object]:
        watched, found = self._setting.watched, []
        for kind in kinds:
            with contextlib.suppress(NotServed, NotFound):
                found += await self._kube.list(
                    kind,
                    namespace=watched,
                    all_namespaces=watched is None,
                    metadata_only=True,
                )
        return found

    def _keeps_writing(self, writes: Sequence[str]) -> Counterexample:
        return self._found("keeps writing", f"nothing changes, yet each pass has to {writes[-1]}")

    def _found(self, problem: str, detail: str) -> Counterexample:
        return Counterexample(self._name, problem, detail, self.script.told())
