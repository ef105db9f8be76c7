"""How whatever ended a pass reads on the object."""

from __future__ import annotations

from collections.abc import Sequence

from finis._base.errors import Blocked, Error, InvalidSpec, NamespaceTerminating, Wait
from finis._base.objects import Object
from finis._controller.errors import JobFailed, NotOwned
from finis._controller.needs import Pause
from finis._controller.rules.children import Standing, standing
from finis._controller.rules.conditions import Reason
from finis.names import OWNER_ANNOTATION

ORPHANING = "it carries the finalizer orphan, so none of its children may be deleted"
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


def not_owned(existing: Object, parent: Object) -> NotOwned:
    if standing(existing, parent.uid) is Standing.UNOWNED:
        whose, way_out = "has no owner", "delete it, or let the handler adopt it"
    else:
        owner = existing.controller or next(iter(existing.owners), None)
        name = f"{owner.kind} {owner.name}" if owner else existing.annotations[OWNER_ANNOTATION]
        if owner and (owner.kind, owner.name) == (parent.kind.kind, parent.name):
            name = f"an earlier {name}"
        whose, way_out = f"belongs to {name}", "it must go before this child can be made"
    return NotOwned(f"{existing} already exists and {whose}: {way_out}", existing)


def waiting_for(children: Sequence[Object]) -> str:
    more = f" and {len(children) - 1} more" if len(children) > 1 else ""
    return f"waiting for {children[0]}{more} to go"
