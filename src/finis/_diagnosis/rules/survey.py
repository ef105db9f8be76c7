"""Every deletion that has taken too long, in a namespace or in the cluster."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple

from finis._base.objects import Object
from finis._base.resource import Resource, Unseen
from finis._diagnosis.result import Diagnosis
from finis._diagnosis.rules import conversion
from finis._diagnosis.rules.contents import age
from finis._diagnosis.rules.decide import decide
from finis._graph.inquiry import Answer, Evidence, Inquiry, Listing, Scan, each


class Scope(NamedTuple):
    """`resources` None is every kind, and `namespace` None the whole cluster.

    `home` is where to look for the kinds that the user may not list in the whole cluster.
    """

    resources: tuple[Resource, ...] | None
    namespace: str | None
    home: str
    older_than: timedelta


def survey(evidence: Evidence, scope: Scope) -> tuple[list[Diagnosis], list[Unseen]]:
    """Their diagnoses, oldest first, and the kinds that could not be looked at."""
    inquiry = Inquiry(evidence)
    diagnoses = decide(evidence, inquiry.once(_overdue, scope))
    return diagnoses, sorted(inquiry.unseen)


def _overdue(inquiry: Inquiry, scope: Scope) -> list[Object]:
    answers = _read(inquiry, scope.resources, scope.namespace)
    unseen = [entry for answer in answers for entry in answer.unseen]
    inquiry.note_unseen(unseen)
    if scope.namespace is None and any(" is forbidden: " in entry.reason for entry in unseen):
        answers += _read(inquiry, scope.resources, scope.home)
    return overdue(inquiry, (obj for answer in answers for obj in answer.objects), scope.older_than)


def overdue(inquiry: Inquiry, objects: Iterable[Object], older_than: timedelta) -> list[Object]:
    """Those whose deletion was asked for at least this long ago, oldest first."""
    found = {
        obj.uid: obj
        for obj in objects
        if obj.deleting and max(age(inquiry, obj), timedelta()) >= older_than
    }
    return sorted(found.values(), key=lambda obj: (-age(inquiry, obj), str(obj)))


def _read(
    inquiry: Inquiry, resources: Sequence[Resource] | None, namespace: str | None
) -> list[Answer]:
    if resources is None:
        return [inquiry.peek(Scan(namespace))]
    return each(
        lambda resource: conversion.read(
            inquiry, Listing(resource.kind, namespace if resource.namespaced else None, True)
        ),
        resources,
    )
