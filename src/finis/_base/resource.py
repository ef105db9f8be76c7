"""A kind as one cluster serves it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

from finis._base.errors import InputError
from finis._base.kind import Kind

_NEEDS_NO_QUOTING = re.compile(r"[a-z0-9][a-z0-9.-]*")


@dataclass(frozen=True, slots=True)
class Resource:
    """What discovery says about a kind in one version."""

    kind: Kind
    plural: str
    namespaced: bool
    verbs: frozenset[str] = frozenset()
    singular: str = ""
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    subresources: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        """The unambiguous TYPE for a command line: `deployments.apps`, `pods`."""
        group = self.kind.group
        return f"{self.plural}.{group}" if group else self.plural


class Unseen(NamedTuple):
    """A resource or API group that a scan could not read, and why."""

    resource: str
    reason: str

    def to_json(self) -> dict[str, str]:
        """An entry of `unseen` in the commands' JSON."""
        return {"resource": self.resource, "reason": self.reason}


def url_path(
    resource: Resource,
    namespace: str | None = None,
    name: str | None = None,
    subresource: str | None = None,
) -> str:
    """The percent-encoded path of a collection, an object or its subresource."""
    api_version = resource.kind.api_version
    path = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    if resource.namespaced and namespace is not None:
        path += f"/namespaces/{_segment(namespace)}"
    path += f"/{resource.plural}"
    if name is not None:
        path += f"/{_segment(name)}"
    return f"{path}/{_segment(subresource)}" if subresource else path


def selection(selector: str, field_selector: str) -> dict[str, str]:
    """The query parameters that narrow a list or a watch."""
    pairs = (("labelSelector", selector), ("fieldSelector", field_selector))
    return {key: value for key, value in pairs if value}


def _segment(name: str) -> str:
    if isinstance(name, str) and _NEEDS_NO_QUOTING.fullmatch(name):
        return name
    # An empty or dotted name would address the whole collection, or what lies above it.
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "%" in name:
        raise InputError(f"{name!r} is no name: it must be text without '/' or '%', and not dots")
    try:
        return quote(name, safe="")
    except UnicodeEncodeError:
        raise InputError(f"{name!r} is no name: it is not UTF-8") from None
