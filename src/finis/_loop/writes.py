"""What a pass wrote, so that the next one sees it and the watch's echo wakes nobody."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.resource import Resource
from finis._cache.informers import Informers
from finis._loop.key import Key

# One state of one object: its UID and resourceVersion.
State = tuple[str, str]
Unconfirmed = dict[tuple[Kind, str | None, str], Resource]


class Fenced(Protocol):
    def fence(self) -> None:
        """Raise unless this process may still act."""


@dataclass(slots=True)
class RunningPass:
    """One call of a Loop's `handle`."""

    loop: str
    key: Key
    runtime: Fenced
    task: asyncio.Task[object] | None
    began: float = field(default_factory=time.monotonic)
    written: set[State] = field(default_factory=set)
    # An echo can come before the write's reply, so these are judged when the pass ends.
    woken_by: set[State] = field(default_factory=set)
    unconfirmed: Unconfirmed = field(default_factory=dict)


current_pass: ContextVar[RunningPass | None] = ContextVar("finis_pass", default=None)


@dataclass(frozen=True, slots=True)
class Writes:
    """The observer of every write that a process's loops make."""

    informers: Informers
    fence: Callable[[], None]

    def before_write(self) -> None:
        self.fence()

    def wrote(self, obj: Object, *, alone: bool) -> None:
        self.informers.wrote(obj)
        if running := current_pass.get():
            running.unconfirmed.pop((obj.kind, obj.namespace, obj.name), None)
            if alone:
                running.written.add((obj.uid, obj.resource_version))

    def removed(self, obj: Object) -> None:
        self.informers.removed(obj)
        if running := current_pass.get():
            running.unconfirmed.pop((obj.kind, obj.namespace, obj.name), None)

    def unsure(self, resource: Resource, namespace: str | None, name: str) -> None:
        if running := current_pass.get():
            namespace = namespace if resource.namespaced else None
            running.unconfirmed[resource.kind, namespace, name] = resource
