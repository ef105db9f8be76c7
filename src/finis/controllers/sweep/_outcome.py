"""Working through many objects, and what came of it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import finis

# Each costs a TLS handshake, and they share the syncs of the journal.
_WORKERS = 16


@dataclass
class Outcome:
    """The finalizers that `changed` on each object, and why it `failed` for others.

    `unchanged` objects needed nothing any more. `unknown` are those of `failed` whose write got
    no answer, and so may have changed. `journal` is None if none was written or read.
    """

    changed: dict[finis.Ref, tuple[str, ...]] = field(default_factory=dict)
    failed: dict[finis.Ref, str] = field(default_factory=dict)
    unchanged: list[finis.Ref] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    journal: Path | None = None
    unknown: list[finis.Ref] = field(default_factory=list)


class Unconfirmed(finis.Unreachable):
    """A write was sent, and nothing says whether the server stored it."""


@contextmanager
def writing(obj: finis.Object) -> Iterator[None]:
    """Tells a write that may have landed from one that the server refused."""
    try:
        yield
    except (finis.Unreachable, finis.ApiError) as error:
        # A webhook fails before the write. Any other 5xx may be etcd's or a proxy's time-out.
        if isinstance(error, finis.ApiError) and (error.code < 500 or "webhook" in error.message):
            raise
        raise Unconfirmed(f"{obj} may have changed: {error}") from error


async def work_through(
    refs: Iterable[finis.Ref],
    change: Callable[[finis.Ref], Awaitable[Sequence[str]]],
    outcome: Outcome,
    progress: Callable[[Outcome], None] | None,
) -> None:
    """Note what `change` does to each object. One that fails does not stop the rest."""
    waiting = iter(refs)
    silences = 0

    async def worker() -> None:
        nonlocal silences
        for ref in waiting:
            try:
                # Each of thousands would otherwise wait out its own time-outs.
                if silences >= _WORKERS:
                    raise finis.Error("not tried: the API server had stopped answering")
                if names := await change(ref):
                    outcome.changed[ref] = tuple(names)
                else:
                    outcome.unchanged.append(ref)
                silences = 0
            except finis.Error as error:
                silences += isinstance(error, finis.Unreachable)
                outcome.failed[ref] = str(error)
                if isinstance(error, Unconfirmed):
                    outcome.unknown.append(ref)
            if progress:
                progress(outcome)

    if progress:
        progress(outcome)
    async with asyncio.TaskGroup() as workers:
        for _ in range(_WORKERS):
            workers.create_task(worker())
