"""Kinds that cannot be read or written because they cannot be converted."""

from __future__ import annotations

import re
from dataclasses import replace

from finis import kinds
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import remedies
from finis._diagnosis.rules.step import Step
from finis._graph.fields import entries
from finis._graph.inquiry import Answer, Get, Inquiry, Listing, each

_CRD = kinds.CustomResourceDefinition
_DROPPED = re.compile(r"convert CR from an invalid group/version: ([a-z0-9.-]+)/([a-z0-9-]+)")


def is_conversion_failure(message: str) -> bool:
    return "conversion webhook for " in message or bool(_DROPPED.search(message))


def dropped(inquiry: Inquiry, kind: Kind, namespace: str | None = None) -> Step:
    """The blocker, if an object of this kind is stored in a version that its CRD has dropped."""
    failure = inquiry.peek(Listing(kind, namespace, metadata_only=True)).failure
    return blocked(inquiry, kind, failure) if _DROPPED.search(failure) else Step()


def blocked(inquiry: Inquiry, kind: Kind, failure: str) -> Step:
    crd = _definition(inquiry, kind)
    name = inquiry.evidence.versions(kind)[0].name
    ref = crd.ref if crd else Ref(_CRD.api_version, _CRD.kind, None, name)
    if match := _DROPPED.search(failure):
        detail = (
            f"objects are stored as {match[2]}, which it no longer declares, and cannot be read"
        )
        remedy = remedies.restore_version(inquiry.evidence, ref, match[2])
        return Step((Blocker(ref, "stored-version", detail=detail, remedies=(remedy,)),))
    blocker = Blocker(
        ref,
        "conversion-webhook",
        detail=failure[failure.index("conversion webhook for ") :],
        advice="Bring the conversion webhook back; it is usually part of the kind's operator.",
        remedies=(remedies.stop_converting(inquiry.evidence, ref),),
    )
    return Step((blocker,))


def read(inquiry: Inquiry, question: Get | Listing) -> Answer:
    """The answer in the first version that can be read. A stored version needs no webhook."""
    answer = inquiry.peek(question)
    if is_conversion_failure(answer.failure):
        for resource in inquiry.evidence.versions(question.kind):
            if not (other := inquiry.peek(_in_version(question, resource.kind))).unseen:
                return other
    return answer


def failing(inquiry: Inquiry, question: Get | Listing, *also: str | None) -> Step:
    """The blocker, if this cannot be had in the storage version or in one of the versions `also`.

    Every write is converted to the storage version, so a failure there stops them all.
    """
    versions = inquiry.evidence.versions(question.kind)
    if len(versions) < 2 or not is_custom(question.kind):
        return Step()
    crd = _definition(inquiry, question.kind)
    needed = {*also, *(() if crd else (versions[0].kind.api_version,))}
    for version in entries(crd, "spec", "versions"):
        if version.get("storage"):
            needed.add(f"{question.kind.group}/{version['name']}")
    tried = [_in_version(question, r.kind) for r in versions if r.kind.api_version in needed]
    for answer in each(inquiry.peek, tried):
        if is_conversion_failure(answer.failure):
            return blocked(inquiry, question.kind, answer.failure)
    return Step()


def _definition(inquiry: Inquiry, kind: Kind) -> Object | None:
    name = inquiry.evidence.versions(kind)[0].name
    return inquiry.ask(Get(_CRD, None, name)).one


def _in_version(question: Get | Listing, kind: Kind) -> Get | Listing:
    return replace(question, kind=kind)
