"""What one audit is about."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from finis import kinds
from finis._audit.rules.census import Census
from finis._base.objects import Object
from finis._graph.inquiry import Get, Inquiry, Listing


class Scope(NamedTuple):
    """`namespace` None is the whole cluster. What is younger than `older_than` is not overdue."""

    census: Census
    namespace: str | None
    older_than: timedelta


def namespaces(inquiry: Inquiry, name: str | None) -> Sequence[Object]:
    """The Namespace that is audited, or with None all of them."""
    question = Get(kinds.Namespace, None, name) if name else Listing(kinds.Namespace)
    return inquiry.ask(question).objects
