"""A request as the fault proxy saw it, and choosing among requests."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from finis._base.errors import InputError

_WRITES = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_VERBS = {
    "read": {"get", "list"},
    "write": {*_WRITES.values(), "deletecollection"},
    **{verb: {verb} for verb in ("get", "list", "watch", *_WRITES.values())},
    **{verb: {verb} for verb in ("deletecollection", "discovery")},
}


@dataclass(eq=False)
class Request:
    """`verb`, `resource` and the like are as in RBAC. Whatever names no resource is `discovery`."""

    method: str
    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    status: int | None = None
    """The HTTP status of the reply, even of one that was then dropped; None before that."""
    open: bool = True
    """Whether the proxy is still working on it."""
    verb: str = field(init=False, default="discovery", repr=False)
    group: str = field(init=False, default="", repr=False)
    resource: str = field(init=False, default="", repr=False)
    subresource: str = field(init=False, default="", repr=False)
    namespace: str | None = field(init=False, default=None, repr=False)
    name: str | None = field(init=False, default=None, repr=False)

    def __post_init__(self) -> None:
        match self.path.strip("/").split("/"):
            case ["api", _, *rest] if rest:
                pass
            case ["apis", group, _, *rest] if rest:
                self.group = group
            case _:
                return
        if rest[0] == "namespaces" and len(rest) > 2 and rest[2] not in ("status", "finalize"):
            self.namespace, rest = rest[1], rest[2:]
        self.resource = rest[0]
        self.name = rest[1] if len(rest) > 1 else None
        self.subresource = "/".join(rest[2:])
        if self.method == "DELETE" and not self.name:
            self.verb = "deletecollection"
        elif self.method in _WRITES:
            self.verb = _WRITES[self.method]
        elif self.query.get("watch") in ("true", "1"):
            self.verb = "watch"
        else:
            self.verb = "get" if self.name else "list"

    @property
    def json(self) -> Any:
        """The request's body, decoded; None if it has none."""
        return json.loads(self.body) if self.body else None


class Match(TypedDict, total=False):
    """Which requests are meant. `verb` may also be `read` (get, list) or `write`."""

    verb: str
    group: str
    resource: str
    subresource: str
    namespace: str | None
    name: str | None
    where: Callable[[Request], object]


def matcher(match: Match) -> Callable[[Request], bool]:
    # A misspelt filter would match nothing, and a test that counts to zero would pass.
    if unknown := match.keys() - Match.__annotations__:
        raise InputError(
            f"requests have no {', '.join(sorted(unknown))}: "
            f"match on {', '.join(Match.__annotations__)}"
        )
    if match.get("verb", "get") not in _VERBS:
        raise InputError(f"there is no verb {match['verb']!r}: use one of {', '.join(_VERBS)}")
    exact = {key: value for key, value in match.items() if key not in ("verb", "where")}

    def matches(request: Request) -> bool:
        return (
            ("verb" not in match or request.verb in _VERBS[match["verb"]])
            and all(getattr(request, key) == value for key, value in exact.items())
            and ("where" not in match or bool(match["where"](request)))
        )

    return matches
