"""What a pass wrote, so that the next one sees it and the watch's echo wakes nobody."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.resource import Resource
from finis._cache.informers import Informers
from finis._loop.loop import Key

if TYPE_CHECKING:
    from finis._loop.runtime import Runtime

# One state of one object: its UID and resourceVersion.
State = tuple[str, str]
Doubts = dict[tuple[Kind, str | None, str], Resource]


@dataclass(slots=True)
class Pass:
    """One call of a Loop's `handle`."""

    loop: str
    key: Key
    runtime: Runtime
    task: asyncio.Task[object] | None
    began: float = field(default_factory=time.monotonic)
    written: set[State] = field(default_factory=set)
    # An echo can come before the write's reply, so these are judged when the pass ends.
    woken_by: set[State] = field(default_factory=set)
    doubts: Doubts = field(default_factory=dict)


current_pass: ContextVar[Pass | None] = ContextVar("finis_pass", default=None)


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
            running.doubts.pop((obj.kind, obj.namespace, obj.name), None)
            if alone:
                running.written.add((obj.uid, obj.resource_version))

    def removed(self, obj: Object) -> None:
        self.informers.removed(obj)
        if running := current_pass.get():
            running.doubts.pop((obj.kind, obj.namespace, obj.name), None)

    def unsure(self, resource: Resource, namespace: str | None, name: str) -> None:
        if running := current_pass.get():
            namespace = namespace if resource.namespaced else None
            running.doubts[resource.kind, namespace, name] = resource
