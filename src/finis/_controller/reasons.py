"""How whatever ended a pass reads on the object."""

from __future__ import annotations

from finis._base.errors import (
    Blocked,
    Error,
    InvalidSpec,
    JobFailed,
    NamespaceTerminating,
    NotOwned,
    Wait,
)
from finis._controller.needs import Pause
from finis._rules.conditions import Reason

_MESSAGE_LIMIT = 2000
# States of the world, each of which knows what will end it. Anything else is a fault.
_STATES: dict[type[BaseException], str] = {
    Wait: "Waiting",
    Pause: "Waiting",
    Blocked: "Blocked",
    InvalidSpec: "InvalidSpec",
    NotOwned: "NotOwned",
    JobFailed: "JobFailed",
    NamespaceTerminating: "NamespaceTerminating",
}


def is_fault(stop: BaseException) -> bool:
    """Whether it is retried with back-off and logged as an error."""
    return not isinstance(stop, tuple(_STATES))


def reason_for(stop: Exception | Pause) -> Reason:
    name = next((name for state, name in _STATES.items() if isinstance(stop, state)), "Error")
    if isinstance(stop, Pause):
        message = stop.reason
    elif isinstance(stop, JobFailed) and stop.job:
        message = f"{stop.job} failed: {stop}"
    elif isinstance(stop, Error):
        message = str(stop)
    else:
        message = f"{type(stop).__name__}: {stop}".removesuffix(": ")
    # An OSError's text can hold the surrogates of an undecodable file name, which JSON cannot.
    return Reason(name, message[:_MESSAGE_LIMIT].encode(errors="replace").decode())
