"""Kinds that cannot be read or written because their conversion webhook does not answer."""

from __future__ import annotations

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


def is_conversion_failure(message: str) -> bool:
    return "conversion webhook for " in message


def blocked(inquiry: Inquiry, kind: Kind, failure: str) -> Step:
    crd = _definition(inquiry, kind)
    name = inquiry.evidence.versions(kind)[0].name
    ref = crd.ref if crd else Ref(_CRD.api_version, _CRD.kind, None, name)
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
    if isinstance(question, Get):
        return Get(kind, question.namespace, question.name)
    return Listing(kind, question.namespace, question.metadata_only)
