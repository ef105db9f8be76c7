"""One life of one object under a controller: create, settle, edit, delete, and see what is left."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from finis._base.errors import Error, InputError, NotFound, NotServed
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._client.client import Client
from finis._controller.controller import Controller
from finis._loop.loop import Key
from finis.names import CONTROLLER_LABEL, HOLD_FINALIZER, OWNER_LABEL
from finis.testing._operator import Operator, Passed, call_either
from finis.testing._script import Fault, Mishap, Script

# A controller may take a few complete passes to converge, as when status follows a child.
_MOST_WRITING_PASSES = 8
# On a slow machine, patience alone could run out before the controller has had its chance.
_FEWEST_TRIES = 10
_SLOWEST_PASS = 60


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
    controller: Controller
    restart: Callable[[], Controller]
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
        except ExceptionGroup as group:
            first: BaseException = group
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from first.__cause__
        finally:
            await self._tidy(held)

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
        await self._retry("it does not go", self._is_gone)

    def _new_operator(self) -> Operator:
        return Operator(self._setting.restart(), Key.of(self._obj), self.script, self._delete)

    async def _operate(self) -> None:
        while True:
            dying = self._operator
            async with asyncio.TaskGroup() as tasks:
                serving = tasks.create_task(dying.serve(self._kube, self._setting.watched))
                await dying.crashed.wait()
                serving.cancel()
            if self.script.fault and self.script.fault.mishap is Mishap.CRASH_AND_DELETE:
                await self._delete()
            self._operator = self._new_operator()
            dying.changed.set()

    async def _delete(self) -> None:
        self.script.deleted = True
        await self._kube.delete(self._obj)

    async def _caught_up(self, written: Object | None) -> None:
        """Wait for the watch, or a forced pass would act on the state before."""
        while written:
            ctx = None if self._operator.crashed.is_set() else self._operator.ctx
            if ctx and (cache := ctx.cache(written.kind)).ready:
                cached = cache.get(written.name, namespace=written.namespace)
                if cached is None or int(cached.resource_version) >= int(written.resource_version):
                    return
            await asyncio.sleep(0.005)

    async def _force_pass(self) -> tuple[Passed, list[str]]:
        """Run a pass now, as a resync would. Returns it, and what was written meanwhile."""
        try:
            async with asyncio.timeout(_SLOWEST_PASS + self._setting.patience):
                while True:
                    operator = self._operator
                    if operator.ctx and not operator.crashed.is_set():
                        earlier, written = operator.started, len(operator.writes)
                        operator.ctx.enqueue(Key.of(self._obj))
                        while not operator.crashed.is_set():
                            if operator.last and operator.last.number > earlier:
                                return operator.last, operator.writes[written:]
                            await _next(operator.changed)
                    if operator is self._operator:
                        await _next(operator.changed)
        except TimeoutError:
            why = "no pass ends: a handler hangs, or a kind that it needs cannot be watched"
            raise self._found("sticks", why) from None

    async def _retry(self, failure: str, reached: Callable[[Passed, list[str]], Any]) -> None:
        """Run passes until `reached`, without the back-off and the waits that they ask for."""
        deadline, tries = time.monotonic() + self._setting.patience, 0
        while not await reached(*(ended := await self._force_pass())):
            tries += 1
            if tries >= _FEWEST_TRIES and time.monotonic() > deadline:
                raise self._found(
                    "sticks", f"{failure}: {ended[0].trouble or await self._held_by()}"
                )
            if self._setting.meanwhile:
                await call_either(self._setting.meanwhile)
            if not ended[1]:
                await asyncio.sleep(min(0.005 * tries, 0.2))

    async def _settle(self) -> None:
        writing = 0

        async def settled(passed: Passed, writes: list[str]) -> bool:
            nonlocal writing
            writing = writing + 1 if writes and not passed.trouble else 0
            if writing > _MOST_WRITING_PASSES:
                raise self._keeps_writing(writes)
            return self.script.deleted or not (writes or passed.trouble)

        await self._retry("it does not settle", settled)

    async def _check_clock(self) -> None:
        """A timestamp in whole seconds changes between no two passes that follow each other."""
        possible, steps = list(self.script.possible), list(self.script.steps)
        for _ in range(2):
            await asyncio.sleep(1.05)
            if not (writes := (await self._force_pass())[1]):
                self.script.possible, self.script.steps = possible, steps
                return
        raise self._keeps_writing(writes)

    async def _check_worth_exploring(self, before: set[str]) -> None:
        # Either would make every run pass, whatever the controller does.
        name = self._setting.controller.name
        if not self.script.possible:
            raise InputError(f"{name} ignores {self._obj}: does the sample match its `when`?")
        if self._setting.outside and not await self._outside() - before:
            raise InputError(
                f"`outside` lists nothing new once {self._obj} is reconciled, so it could show no "
                f"leak; pass None if {name} makes nothing outside the cluster"
            )

    async def _is_gone(self, passed: Passed, writes: list[str]) -> bool:
        return passed.seen is None and not passed.trouble

    async def _held_by(self) -> str:
        now = await self._kube.refresh(self._obj)
        return f"it holds {', '.join(now.finalizers)}" if now else "the watch lags"

    async def _check_leftovers(self, before: set[str], held: dict[str, Object]) -> None:
        # The garbage collector is trusted with the rest. It learns of a new kind only every 30 s.
        children = [c for c in await self._children() if not (c.owners or c.deleting)]
        if left := sorted(await self._outside() - before) + [str(child) for child in children]:
            raise self._found("leaks", f"{self._obj} is gone, and left {', '.join(left)}")

        async def released(passed: Passed, writes: list[str]) -> bool:
            return (await self._held()).keys() <= held.keys()

        if self._setting.controller.reads:
            await self._retry("what it held is not let go", released)

    async def _tidy(self, held: dict[str, Object]) -> None:
        """Leave the cluster as it was found, for the next life or the next test."""
        kube, controller = self._kube, self._setting.controller
        if lingering := await kube.delete(self._obj):
            await kube.remove_finalizer(lingering, *controller.finalizer_names)
        for uid, obj in (await self._held()).items():
            if uid not in held:
                await kube.remove_finalizer(obj, HOLD_FINALIZER + controller.name)
        deadline = time.monotonic() + self._setting.patience
        for child in await self._children():
            lingering = await kube.delete(child)
            while lingering and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
                lingering = await kube.refresh(lingering)

    async def _outside(self) -> set[str]:
        if self._setting.outside is None:
            return set()
        listed = await call_either(self._setting.outside)
        if isinstance(listed, str | bytes) or not isinstance(listed, Iterable):
            raise InputError(f"`outside` must return a list, not a {type(listed).__name__}")
        return set(map(str, listed))

    async def _children(self) -> list[Object]:
        controller = self._setting.controller
        selector = f"{CONTROLLER_LABEL}={controller.name},{OWNER_LABEL}={self._obj.uid}"
        return await self._list(controller.owns, selector)

    async def _held(self) -> dict[str, Object]:
        controller = self._setting.controller
        listed = await self._list(controller.reads, "")
        return {o.uid: o for o in listed if HOLD_FINALIZER + controller.name in o.finalizers}

    async def _list(self, kinds: Iterable[Kind], selector: str) -> list[Object]:
        watched, found = self._setting.watched, []
        for kind in kinds:
            with contextlib.suppress(NotServed, NotFound):
                found += await self._kube.list(
                    kind,
                    namespace=watched,
                    all_namespaces=watched is None,
                    selector=selector,
                    metadata_only=True,
                )
        return found

    def _keeps_writing(self, writes: Sequence[str]) -> Counterexample:
        return self._found("keeps writing", f"nothing changes, yet each pass has to {writes[-1]}")

    def _found(self, problem: str, detail: str) -> Counterexample:
        return Counterexample(self._setting.controller.name, problem, detail, self.script.told())


async def _next(event: asyncio.Event) -> None:
    event.clear()
    await event.wait()
