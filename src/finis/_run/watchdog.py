"""A thread that notices what the event loop cannot notice of itself."""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
import time
import traceback
from contextlib import suppress

from finis._base import metrics
from finis._loop.lease import clock
from finis._loop.runtime import Runtime
from finis._loop.writes import RunningPass, current_pass
from finis._run.last_words import exit_now

_log = logging.getLogger("finis")
_TICK = 0.25
# Counted in ticks and not by the clock, so that a paused process blames no handler.
_BLOCKED_TICKS = 4


class Watchdog:
    """Warns of a handler that blocks the event loop, and exits if one outlives the Lease."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._closed = False
        self._answered = True

    def __enter__(self) -> None:
        threading.Thread(target=self._run, name="finis-watchdog", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._closed = True

    def _run(self) -> None:
        suspect, ticks = None, 0
        # A handler's thread can outlast `serve`, and must not outlast the Lease even so.
        while not self._closed or (self._runtime.election and self._acting()):
            self._enforce_lease()
            blocker = None if self._answered else self._on_the_loop()
            suspect, ticks = blocker, ticks + 1 if blocker is suspect else 0
            if suspect and ticks == _BLOCKED_TICKS:
                self._warn(suspect)
            if self._answered:
                self._answered = False
                with suppress(RuntimeError):  # The event loop is closed.
                    self._loop.call_soon_threadsafe(setattr, self, "_answered", True)
            time.sleep(_TICK)
        if election := self._runtime.election:
            election.presence.end(released=False)

    def _acting(self) -> list[RunningPass]:
        return [*self._runtime.passes(), *self._runtime.threads()]

    def _on_the_loop(self) -> RunningPass | None:
        task = asyncio.current_task(self._loop)
        return next((running for running in self._runtime.passes() if running.task is task), None)

    def _warn(self, blocker: RunningPass) -> None:
        frame = traceback.extract_stack(sys._current_frames()[self._loop_thread], limit=12)
        where = "".join(traceback.format_list(frame)).rstrip()
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(metrics.STALLS.add, blocker.loop)
        record = _log.makeRecord(
            _log.name,
            logging.WARNING,
            __file__,
            0,
            "%s: the handler has blocked the event loop for a second, and with it every other "
            "object; await the slow call, or make the handler a plain `def`",
            (blocker.key,),
            None,
            sinfo=where,
        )
        current_pass.set(blocker)
        _log.handle(record)
        current_pass.set(None)

    def _enforce_lease(self) -> None:
        election = self._runtime.election
        if election is None or election.deadline is None:
            return
        if self._acting():
            election.presence.note_work()
        if not election.strict:
            return
        # A standby waits a third of the duration beyond the deadline. Passes get a fifth of that.
        if clock() > election.deadline + election.duration / 15 and (acting := self._acting()):
            # A log that is blocked, on a full pipe say, must not put off the exit.
            message = "%s: exiting, since its handler still runs and %s is lost"
            saying = threading.Thread(target=_log.error, args=(message, acting[0].key, election))
            saying.start()
            saying.join(election.duration / 30)
            exit_now(self._runtime.api.transport.config, self._runtime.late())
