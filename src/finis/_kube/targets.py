"""From a TYPE as it was typed to its resources. `--help` imports this, so it stays cheap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from finis._base.errors import Refused

if TYPE_CHECKING:
    from finis._base.resource import Resource
    from finis._kube.api import Api


class Target(NamedTuple):
    """One TYPE as it was typed, and a name unless the whole type is meant."""

    type: str
    name: str | None = None


async def resolve_targets(
    api: Api, targets: Iterable[Target], *, writing: bool = False, within: str | None = None
) -> list[tuple[Resource, str | None]]:
    """Each target's resource and name, once. A category such as `all` gives all of its resources.

    With `writing`, a TYPE that two groups serve is refused. `within` is the namespace given by
    `-n`: a whole cluster-scoped TYPE is then refused, since it would reach other teams' objects.
    """
    resolved: dict[tuple[str, str | None], tuple[Resource, str | None]] = {}
    known: dict[str, list[Resource]] = {}
    for type_, name in targets:
        if type_ not in known:
            known[type_] = await api.discovery.expand(type_, writing=writing)
        for resource in known[type_]:
            if within and not (name or resource.namespaced):
                raise Refused(
                    f"{resource.name} are cluster-scoped, so -n would not limit them to {within}; "
                    "name each one as TYPE/NAME, or leave -n out"
                )
            resolved.setdefault((resource.name, name), (resource, name))
    return list(resolved.values())
