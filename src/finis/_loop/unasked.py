"""The election of a process that was given no Lease, and picks one so that no copy acts beside it.

Nobody asked for this Lease, so it must never be what stops a cleanup. Where it cannot be had, the
process says so and goes on. When it cannot be renewed and no copy is known to stand by, no new pass
starts until the server answers again, but nothing ends.
"""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Sequence

from finis._base.errors import (
    ApiError,
    Error,
    Forbidden,
    Invalid,
    NamespaceTerminating,
    NotFound,
    NotServed,
)
from finis._base.objects import Object
from finis._loop.election import Election
from finis._loop.lease import clock

_log = logging.getLogger("finis")
# How often it tries again for a Lease that was refused.
_REFUSED_SECONDS = 60


class Displaced(Error):
    """A copy acts, or may. The process stops its Loops, and can then stand by."""


class UnaskedElection(Election):
    _failing_since: float | None = None
    _said_blind = False
    _moved = False
    _ended = False

    @property
    def strict(self) -> bool:
        # A standby says so once in each duration, and takes over once the Lease has run out.
        contested = self._standby_seen + 2 * self.duration > (self.deadline or 0) - self._term
        return self.deadline is None or self._ended or self._rival is not None or contested

    async def may_act(self) -> bool:
        while not (self.leading or self.strict):
            await asyncio.sleep(0.05)
        return self.leading

    async def release(self) -> None:
        self._ended = True
        if self.deadline == math.inf and not self._holds():
            self.deadline = clock()
            self.presence.end(released=True)
        else:
            await super().release()

    def _lost(self, why: str) -> Error:
        return Displaced(f"lost {self}: {why}")

    def _goes_on(self, error: Exception, began: float) -> bool:
        homeless = isinstance(error, NamespaceTerminating) or (
            isinstance(error, NotFound) and error.details.get("kind") == "namespaces"
        )
        if homeless and not self._moved:
            self._moved = True
            self._use_stand_in()
            return self.deadline is not None
        lasting = homeless or isinstance(error, Forbidden | NotServed | Invalid)
        # A webhook that is down fails or stalls the writes of a server that works otherwise.
        if not (lasting or isinstance(error, ApiError) or self._read_at >= began):
            self._failing_since = None
            return False
        self._failing_since = self._failing_since or began
        known_copy = self._waiting_for_copy if self.deadline is None else self.strict
        if not lasting and (known_copy or clock() - self._failing_since < self._term):
            return False
        if self.deadline != math.inf:
            _log.warning(
                "going on without a Lease, so a second copy would not see this one: %s",
                str(error) or f"no answer about {self}",
            )
        self.deadline = math.inf
        self._pause = _REFUSED_SECONDS if lasting else self._retry
        return True

    def _renewed(self, sent: float) -> None:
        self._failing_since = None
        super()._renewed(sent)

    async def _read(self) -> None:
        try:
            await super()._read()
        except Forbidden:
            if self._ended:
                raise
            # It may still be allowed to list, and so to see a copy. The write reports the refusal.
            self._lease = None

    async def _others(self) -> Sequence[Object]:
        found = await super()._others()
        if (refusal := self._leases.refusal) and not self._said_blind:
            self._said_blind = True
            seen = ", ".join(map(str, self._leases.scopes))
            where = f"outside namespace {seen}" if seen else "under another Lease"
            _log.warning("a copy that runs %s would not be seen: %s", where, refusal)
        return found
