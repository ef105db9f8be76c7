"""The errors that a handler can get about its children, and what ends its pass."""

from __future__ import annotations

from finis._base.errors import Error
from finis._base.objects import Object


class NotOwned(Error):
    """The name that a child should have belongs to `existing`, which is someone else's."""

    def __init__(self, message: str, existing: Object) -> None:
        super().__init__(message)
        self.existing = existing


class JobFailed(Error):
    """A Job that `ctx.job` started has failed. It is replaced after a back-off.

    `job` is None if someone has deleted it since.
    """

    def __init__(self, message: str, job: Object | None) -> None:
        super().__init__(message)
        self.job = job


class Interrupt(BaseException):
    """The pass is over. No `Exception`, so that an author's `except Exception` lets it through."""


class Pause(Interrupt):
    """It waits for something in the cluster. `seconds` is for what no watch would report."""

    def __init__(self, reason: str, seconds: float = 300) -> None:
        super().__init__(reason)
        self.reason = reason
        self.seconds = seconds


class Failed(Interrupt):
    """A request failed, or the server did not keep what was written."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause))
        self.cause = cause


class Superseded(Interrupt):
    """What the handler was shown no longer holds. The next pass starts at once."""


class Gone(Interrupt):
    """The object no longer exists."""
