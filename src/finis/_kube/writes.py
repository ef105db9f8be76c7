"""What a write's content and outcome tell a cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from finis._base.errors import ApiError, Conflict, NotFound
from finis._base.objects import Object
from finis._base.resource import Resource

Patch = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Observer(Protocol):
    """Hears of every write, so that a cache can show it before the watch does."""

    def before_write(self) -> None:
        """Called before each attempt is sent. Raises where writing is no longer allowed."""

    def wrote(self, obj: Object, *, alone: bool) -> None:
        """`obj` is stored. With `alone`, this write is all that its resourceVersion stands for."""

    def removed(self, obj: Object) -> None:
        """`obj` is gone from the server."""

    def unsure(self, resource: Resource, namespace: str | None, name: str) -> None:
        """A write conflicted or its reply was lost, so what is cached of this may be stale."""


def expected_version(content: Patch) -> str | None:
    """The resourceVersion that a write is conditional on, if any."""
    if isinstance(content, Mapping):
        return (content.get("metadata") or {}).get("resourceVersion") or None
    path = "/metadata/resourceVersion"
    return next((step.get("value") for step in content if step.get("path") == path), None)


def may_have_landed(error: BaseException) -> bool:
    """A write that was cancelled on its way may land, like one whose reply was lost."""
    if not isinstance(error, ApiError):
        return True
    return isinstance(error, Conflict | NotFound) or error.code >= 500
