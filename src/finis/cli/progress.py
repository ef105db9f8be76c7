"""What `finis delete` shows while it waits: a live display on a terminal, else plain lines."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

from finis._base.objects import Object, Ref
from finis._base.text import count, duration, printable, some_of
from finis._deletion.leftovers import waits_for
from finis._deletion.teardown import Teardown
from finis._diagnosis.layout import label
from finis._diagnosis.result import Blocker, Diagnosis
from finis._kube.api import Api
from finis.cli.output import console, is_fancy, note

_ROWS = 8
# Most deletes are over before either: they then print nothing, and cost no diagnosis.
_QUIET_SECONDS = 1
_UNDIAGNOSED_SECONDS = 5
_PLAIN_EVERY_SECONDS = 5


async def with_progress(api: Api, teardown: Teardown, work: Awaitable[bool]) -> bool:
    progress = _Progress(api, teardown)
    async with asyncio.TaskGroup() as tasks:
        display = tasks.create_task(progress.live() if is_fancy(stderr=True) else progress.plain())
        doctor = tasks.create_task(progress.keep_diagnosing())
        finished = await work
        display.cancel()
        doctor.cancel()
    return finished


def tally(objects: Sequence[Object | Ref]) -> str:
    """`3 Buckets, 1 Secret`."""
    kinds = Counter(o.kind if isinstance(o, Ref) else o.kind.kind for o in objects).most_common()
    shown = len(kinds) if len(kinds) <= 5 else 4
    parts = [count(number, kind) for kind, number in kinds[:shown]]
    if rest := sum(number for _, number in kinds[shown:]):
        parts.append(f"{rest:,} more")
    return ", ".join(parts)


class _Progress:
    def __init__(self, api: Api, teardown: Teardown) -> None:
        self._api, self._teardown = api, teardown
        self._started = time.monotonic()
        self._diagnoses: dict[str | None, Diagnosis] = {}

    async def keep_diagnosing(self) -> NoReturn:
        pause = _UNDIAGNOSED_SECONDS
        while True:
            await asyncio.sleep(pause)
            from finis._diagnosis.why import diagnose

            pause = min(60, pause * 2)
            if sample := [objects[0] for objects in self._groups()[:_ROWS]]:
                # It only adds detail to the display: nothing that goes wrong here ends the wait.
                with suppress(Exception):
                    self._diagnoses = {d.object.uid: d for d in await diagnose(self._api, sample)}

    async def plain(self) -> NoReturn:
        shown, quiet_until = set[tuple[str, str]](), 0.0
        while True:
            await asyncio.sleep(0.1)
            now = time.monotonic()
            if self._teardown.pulse.lost or now >= max(quiet_until, self._started + _QUIET_SECONDS):
                rows = self._rows()
                for who, reason in rows:
                    if (who, reason) not in shown:
                        note(f"waiting for {who}: {reason}")
                        quiet_until = now + _PLAIN_EVERY_SECONDS
                shown = set(rows)
                quiet_until = max(quiet_until, now + _QUIET_SECONDS)

    async def live(self) -> NoReturn:
        await asyncio.sleep(0.3)
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.spinner import Spinner
        from rich.table import Table
        from rich.text import Text

        teardown, spinner = self._teardown, Spinner("dots", style="cyan")
        steps = list(teardown.plan.order.steps.values())
        total, title = len(steps), printable(f"Deleting {tally(steps)}")
        with Live(console=console(stderr=True), auto_refresh=False, transient=True) as live:
            while True:
                gone = len(teardown.deleted)
                elapsed = duration(timedelta(seconds=time.monotonic() - self._started))
                head = Table.grid(padding=(0, 1))
                head.add_row(
                    spinner,
                    Text(title, "bold"),
                    ProgressBar(total, gone, width=16),
                    Text(f"{gone:,} of {total:,} gone, {elapsed}", "dim"),
                )
                screen = Table.grid()
                screen.add_row(head)
                body = Table.grid(padding=(0, 2))
                for who, reason in self._rows():
                    body.add_row(Text(f"  {printable(who)}"), Text(printable(reason), "yellow"))
                screen.add_row(body)
                live.update(screen, refresh=True)
                await asyncio.sleep(0.125 if total < 2000 else 0.5)

    def _groups(self) -> list[list[Object]]:
        """Each awaited object alone, or where they are many, together with those like it."""
        awaited = self._teardown.awaited
        if len(awaited) <= _ROWS:
            return [[obj] for obj in awaited]
        groups: dict[tuple[str, str], list[Object]] = {}
        for obj in awaited:
            groups.setdefault((obj.kind.kind, waits_for(obj)), []).append(obj)
        return list(groups.values())

    def _rows(self) -> list[tuple[str, str]]:
        if self._teardown.pulse.lost:
            return [("the API server", "it has stopped answering")]
        groups = self._groups()
        rows = []
        for objects in groups[:_ROWS]:
            first = objects[0]
            diagnosis = self._diagnoses.get(first.uid) if first.deleting else None
            blockers = diagnosis.blockers if diagnosis else ()
            # A finalizer may have been released since.
            current = [
                b for b in blockers if b.object.uid != first.uid or b.finalizer in first.finalizers
            ]
            reason = _reason(first, current[0]) if current else waits_for(first)
            rows.append((some_of(objects, 1), reason))
        if rest := sum(map(len, groups[_ROWS:])):
            rows.append((f"{rest:,} more", "other reasons"))
        return rows


def _reason(obj: Object, blocker: Blocker) -> str:
    text = label(blocker)
    if blocker.object.uid != obj.uid:
        text = f"{blocker.object}: {text}"
    if blocker.owner and blocker.owner.state == "gone":
        text += f"; {blocker.owner.manager or 'its controller'} appears to be gone"
    if blocker.said:
        text += f"; {(blocker.said[0].message or blocker.said[0].reason)[:200]}"
    return text
