"""The errors that a handler can get about its children."""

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
