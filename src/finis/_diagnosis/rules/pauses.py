"""Whether someone has told an object's controller to leave it alone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from finis import names
from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._graph import managers
from finis._graph.fields import SWITCHES, dig
from finis._graph.inquiry import Inquiry
from finis._graph.owners import get_owner

_PAUSES = re.compile(
    r"(.*-)?(paused?|suspend(ed)?)(-reconcil\w*)?|(skip|disable|ignore)-?reconcil\w*|pausereconcile"
)
_RECONCILES = re.compile(r"reconcil(e|iation)(-?loop|-policy)?")
_OFF = ("false", "no", "off", "0", "disabled", "skip")
_GENERATIONS = 3


class Pause(NamedTuple):
    """`by` says where the switch is, and `undo` is a merge patch that turns it off."""

    obj: Object
    by: str
    undo: object


def pauses(inquiry: Inquiry, obj: Object) -> list[Pause]:
    """Its own, or else those of an owner of the same project: a paused cluster stops its parts."""
    project = managers.organisation(obj.kind.group)
    for _ in range(_GENERATIONS + 1):
        if found := list(_switches(obj)):
            return found
        owner = obj.controller or next(iter(obj.owners), None)
        question = owner and get_owner(inquiry.evidence, obj, owner)
        if not (owner and question and is_custom(obj.kind)):
            break
        if managers.organisation(question.kind.group) != project:
            break
        above = inquiry.peek(question).one
        if not above or above.uid != owner.uid:
            break
        obj = above
    return []


def _switches(obj: Object) -> Iterator[Pause]:
    for field, marks in (("annotation", obj.annotations), ("label", obj.labels)):
        for key, value in marks.items():
            if _is_on(key, value):
                yield Pause(obj, f"the {field} {key}", {"metadata": {f"{field}s": {key: None}}})
    # A paused Deployment or a suspended Job is deleted like any other.
    spec = dig(obj, "spec") if is_custom(obj.kind) else None
    for key in SWITCHES:
        if (value := dig(spec, key)) is True or value == "Unmanaged":
            undo = {"spec": {key: False if value is True else "Managed"}}
            yield Pause(obj, f"spec.{key}", undo)


def _is_on(key: str, value: str) -> bool:
    if key == names.PAUSE_ANNOTATION:
        return value == "true"
    name, off = key.rpartition("/")[2].lower(), value.lower() in _OFF
    if _PAUSES.fullmatch(name):
        return not off
    # On what a deployer applied, this tells the deployer, and not the object's controller.
    return off and bool(_RECONCILES.fullmatch(name)) and not key.endswith("fluxcd.io/reconcile")
