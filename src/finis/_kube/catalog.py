"""What a cluster serves at one moment, and what a TYPE on a command line means there."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence

from finis._base.errors import Refused
from finis._base.groups import is_custom
from finis._base.resource import Resource


class Catalog:
    """`resources` come in the server's order of preference, by group and then by version.

    `broken` maps each apiVersion that could not be read to the reason. A catalog that is not
    `complete` may lack anything, so it proves no absence.
    """

    def __init__(
        self, resources: Iterable[Resource], broken: Mapping[str, str], *, complete: bool
    ) -> None:
        self.complete = complete
        self.all = tuple(resources)
        self.broken = broken
        self.by_kind: dict[tuple[str, str], Resource] = {}
        self.by_plural: dict[tuple[str, str], Resource] = {}
        self.versions: dict[tuple[str, str], list[Resource]] = {}
        for resource in self.all:
            kind = resource.kind
            self.by_plural[kind.api_version, resource.plural] = resource
            if self.by_kind.setdefault((kind.api_version, kind.kind), resource) is resource:
                self.versions.setdefault((kind.group, kind.kind), []).append(resource)
        self.preferred = _once(self.all)

    def broken_in(self, group: str) -> str | None:
        """An apiVersion of this group that could not be read."""
        return next((name for name in self.broken if name.rpartition("/")[0] == group), None)

    def match(self, text: str, *, writing: bool) -> Resource | None:
        """The resource that `name`, `name.group` or `name.version.group` means to kubectl."""
        name, dot, qualifier = text.lower().partition(".")
        version, second_dot, group = qualifier.partition(".")
        scopes: Sequence[Iterable[Resource]] = [self.all]
        if dot:
            scopes = [
                (r for r in self.all if (r.kind.version, r.kind.group) == (version, group)),
                (r for r in self.all if r.kind.group == qualifier),
                # kubectl takes the start of a group too: `storageclass.storage`.
                (r for r in self.all if qualifier and r.kind.group.startswith(qualifier)),
            ][0 if second_dot or qualifier == "v1" else 1 :]
        for scope in map(list, scopes):
            found = _once(r for r in scope if name in (r.plural, r.singular, r.kind.kind.lower()))
            found = found or _once(r for r in scope if name in r.short_names)
            if found:
                return _choose(text, found, writing)
        return None

    def category(self, text: str) -> list[Resource]:
        return [resource for resource in self.preferred if text.lower() in resource.categories]

    def suggest(self, text: str) -> list[str]:
        names: dict[str, str] = {}
        for resource in self.preferred:
            for name in (resource.plural, resource.kind.kind.lower(), *resource.short_names):
                names.setdefault(name, resource.name)
        close = difflib.get_close_matches(text.lower().partition(".")[0], names, n=6, cutoff=0.7)
        return list(dict.fromkeys(names[name] for name in close))[:3]


def _once(resources: Iterable[Resource]) -> list[Resource]:
    """Each resource in the first version in which it comes."""
    first: dict[str, Resource] = {}
    for resource in resources:
        first.setdefault(resource.name, resource)
    return list(first.values())


def _choose(text: str, found: list[Resource], writing: bool) -> Resource:
    built_in = next((resource for resource in found if not is_custom(resource.kind)), None)
    if writing and not built_in and len(found) > 1:
        names = " or ".join(resource.name for resource in found)
        raise Refused(f"the type {text!r} is ambiguous; say {names}")
    return built_in or found[0]
