"""How whatever ended a pass reads on the object."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence

from finis._base.errors import ApiError, Blocked, Error, InvalidSpec, NamespaceTerminating, Wait
from finis._base.objects import Object
from finis._base.text import some_of
from finis._controller.errors import JobFailed, NotOwned, Pause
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
    return isinstance(stop, Exception) and not isinstance(stop, tuple(_STATES))


def reason_for(stop: Exception | Pause) -> Reason:
    name = next((name for state, name in _STATES.items() if isinstance(stop, state)), "Error")
    if isinstance(stop, Pause):
        message = stop.reason
    elif isinstance(stop, JobFailed) and stop.job:
        message = f"{stop.job} failed: {stop}"
    elif isinstance(stop, ApiError):
        message = stop.redacted
    elif isinstance(stop, Error):
        message = str(stop)
    else:
        # Tenants read the object and its Events, and such text quotes URLs and command lines.
        message = f"{_type_of(stop)}: the operator's log has the details"
    # An OSError's text can hold the surrogates of an undecodable file name, which JSON cannot.
    return Reason(name, message[:_MESSAGE_LIMIT].encode(errors="replace").decode())


def _type_of(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return ", ".join(dict.fromkeys(map(_type_of, error.exceptions)))
    return type(error).__name__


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


def unadopted(obj: Object, finalizer: str) -> Blocked:
    path = f"/metadata/finalizers/{obj.finalizers.index(finalizer)}"
    patch = [{"op": "test", "path": path, "value": finalizer}, {"op": "remove", "path": path}]
    return Blocked(
        f"it was deleted before a reconcile could adopt what {finalizer} stands for, and this "
        "controller has no cleanup. Remove that by hand, then run "
        f"`{kubectl('patch', obj, '--type=json', '-p', json.dumps(patch))}`"
    )


def waiting_for(objects: Sequence[Object], what: str = "to go") -> str:
    return f"waiting for {some_of(objects, 1)} {what}"


def kubectl(verb: str, obj: Object, *arguments: str) -> str:
    """A command about an object, for a reason that tells a person what to do."""
    kind = ".".join(filter(None, (obj.kind.kind.lower(), obj.kind.group)))
    scope = ("-n", obj.namespace) if obj.namespace else ()
    return shlex.join(("kubectl", verb, f"{kind}/{obj.name}", *scope, *arguments))
