"""Protections that no longer do what was reported when they were made."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from finis import names
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.text import some_of
from finis._graph.inquiry import Get, Inquiry, Listing, each
from finis._graph.protection import BINDING, POLICY, Protection, Protections, protections, takers
from finis._protect.rules import policy
from finis._protect.rules.cover import beyond_policies


class Gap(NamedTuple):
    """`objects` are those concerned, the protected one first.

    Protecting `protection` again closes the gap, unless it is `stale`: then it can only be lifted.
    """

    objects: Sequence[Ref]
    detail: str
    protection: Protection | None
    stale: bool = False


def gaps(inquiry: Inquiry, namespace: str | None) -> list[Gap]:
    """Those of the policy itself, and those that concern `namespace`, or with None all."""
    question = Get(POLICY, None, names.PROTECT_POLICY)
    inquiry.need(question, Listing(BINDING))
    if inquiry.ask(Listing(BINDING)).unseen:
        return []
    stored = inquiry.once(protections)
    entries = within(stored, namespace)
    answer = inquiry.ask(question)
    found = [] if answer.unseen else _of_the_policy(answer.one, stored, entries)
    if answer.one and not inquiry.unseen:
        found += _lost_bindings(answer.one, stored)
    found += filter(None, each(lambda e: inquiry.once(_of, e), entries))
    # One elsewhere may have come within its reach, as a volume does by a claim. What cannot be
    # read of those is nothing that this namespace lacks.
    aside, own = Inquiry(inquiry.evidence), set(entries)
    others = each(lambda e: aside.once(_of, e), [e for e in within(stored, None) if e not in own])
    return found + [gap for gap in others if gap and namespace in map(_home, gap.objects)]


def within(stored: Protections, namespace: str | None) -> list[Protection]:
    """The protections that keep something of `namespace` from being deleted; with None, all."""
    if namespace is None:
        return [entry for _, entry in sorted(stored.by_key.items())]
    return stored.against(Ref("v1", "Namespace", None, namespace))


def _home(ref: Ref) -> str | None:
    return ref.name if (ref.api_version, ref.kind) == ("v1", "Namespace") else ref.namespace


def _of_the_policy(
    installed: Object | None, stored: Protections, entries: Sequence[Protection]
) -> list[Gap]:
    fault = policy.fault(installed, stored.bindings.values())
    for number, binding in stored.bindings.items():
        manifest = policy.binding(number, stored.entries[number].values(), binding)
        if not (fault or policy.is_stored(manifest, binding)):
            fault = f"the annotations of {binding} have been changed"
    if not (fault and entries):
        return []
    detail = f"no protection can be relied on: {fault}"
    return [Gap([entry.object for entry in entries], detail, entries[0])]


def _lost_bindings(installed: Object, stored: Protections) -> list[Gap]:
    made: dict[str, str] = {}
    with suppress(msgspec.DecodeError):
        text = installed.annotations.get(names.BINDINGS_ANNOTATION, "")
        made = msgspec.json.decode(text, type=dict[str, str])
    there = {binding.name for binding in stored.bindings.values()}
    if not (lost := [name for name in made if name not in there]):
        return []
    detail = (
        f"the {BINDING.kind} {some_of(lost, 3)} has been deleted, and with it the protections that "
        "it held; protect those objects again, or finish with `finis unprotect --uninstall`"
    )
    return [Gap([installed.ref], detail, None)]


def _of(inquiry: Inquiry, entry: Protection) -> Gap | None:
    ref = entry.object
    kind = Kind(ref.api_version, ref.kind)
    versions = inquiry.evidence.versions(kind)
    obj = inquiry.ask(Get(versions[0].kind, ref.namespace, ref.name)).one if versions else None
    if not versions:
        broken = inquiry.evidence.broken
        inquiry.note_unseen(u for u in broken if u.resource.split("/")[0] == kind.group)
    if obj is None or obj.deleting:
        detail = f"{ref} is protected, and yet {'is being deleted' if obj else 'does not exist'}"
        return None if inquiry.unseen else Gap([ref], detail, entry, stale=True)
    stored = inquiry.once(protections)
    open_ = [
        taker
        for taker in takers(inquiry, obj)
        if not (stored.against(taker.object) or taker.object.deleting)
        and not beyond_policies(inquiry, taker.object)
    ]
    if not open_:
        return None
    which = some_of([f"{taker.object} ({taker.role})" for taker in open_], 3)
    detail = f"{ref} is protected, but what would now take it along is not guarded: {which}"
    return Gap([obj.ref, *(taker.object.ref for taker in open_)], detail, entry)
