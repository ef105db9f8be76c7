"""What a pass wrote, so that the next one sees it and the watch's echo wakes nobody."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from finis._base.kind import Kind
from finis._base.objects import Change, Object
from finis._base.resource import Resource
from finis._cache.informers import Informers
from finis._loop.key import Key
from finis._loop.record.entries import Making
from finis._loop.storms import Wrote

# One state of one object: its UID and resourceVersion.
State = tuple[str, str]
Unconfirmed = dict[tuple[Kind, str | None, str], Resource]


class Fenced(Protocol):
    def fence(self) -> None:
        """Raise unless this process may still act."""

    def acted(self, running: RunningPass) -> None:
        """Its handler has been at work until now."""


@dataclass(slots=True)
class RunningPass:
    """One call of a Loop's `handle`."""

    loop: str
    key: Key
    runtime: Fenced
    task: asyncio.Task[object] | None
    began: float = field(default_factory=time.monotonic)
    # Its replies, each with whether that write is all that the state stands for.
    written: dict[State, bool] = field(default_factory=dict)
    # The objects that it changed, and those that it wrote to with no sign of a change.
    changed: dict[Key, Wrote] = field(default_factory=dict)
    touched: dict[State, Key] = field(default_factory=dict)
    # An echo can come before the write's reply, so these are judged when the pass ends. Each comes
    # with whether it wakes the key even if the pass made it.
    woken_by: list[tuple[Change, bool]] = field(default_factory=list)
    # Whether it has asked for its own key's next pass.
    again: bool = False
    unconfirmed: Unconfirmed = field(default_factory=dict)
    # From `ctx.record` until its handler is known to have ended.
    making: Callable[[], Making] | None = None


current_pass: ContextVar[RunningPass | None] = ContextVar("finis_pass", default=None)


@dataclass(frozen=True, slots=True)
class Writes:
    """The observer of every write that a process's loops make."""

    informers: Informers
    fence: Callable[[], None]
    releasing: Callable[[Object, Collection[str] | None], Awaitable[None]]

    def before_write(self) -> None:
        self.fence()

    async def before_release(self, obj: Object, names: Collection[str] | None) -> None:
        await self.releasing(obj, names)

    def wrote(self, obj: Object, *, alone: bool) -> None:
        new = self.informers.wrote(obj)
        if running := current_pass.get():
            key, state = Key.of(obj), (obj.uid, obj.resource_version)
            running.unconfirmed.pop(key, None)
            running.written[state] = alone or running.written.get(state, False)
            if not (new or alone):
                running.touched[state] = key
            elif key.kind.kind != "Event":
                running.changed[key] = Wrote(obj.uid, deleted=False)

    def removed(self, obj: Object) -> None:
        self.informers.removed(obj)
        if running := current_pass.get():
            key = Key.of(obj)
            running.unconfirmed.pop(key, None)
            running.changed[key] = Wrote(obj.uid, deleted=True)

    def unsure(self, resource: Resource, namespace: str | None, name: str) -> None:
        if running := current_pass.get():
            namespace = namespace if resource.namespaced else None
            running.unconfirmed[resource.kind, namespace, name] = resource
