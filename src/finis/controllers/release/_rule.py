"""Whose child an object is, and what is due to it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import finis

T = TypeVar("T")

_NAME = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/"


@dataclass(frozen=True, kw_only=True)
class Release:
    """When a `parent` or its namespace is deleted, `finalizers` come off its `children`.

    A child has an owner reference to the parent, or has the parent's name in its `match_label`
    and matches the selector `match_also`. Children of the kinds in `force_delete` are also
    deleted without a grace period. `parent_finalizer` holds the parent until all that is done.
    """

    parent: finis.Kind
    children: Sequence[finis.Kind]
    finalizers: Sequence[str]
    match_label: str | None = None
    match_also: finis.Selector | str | None = None
    force_delete: Sequence[finis.Kind] = ()
    parent_finalizer: str = finis.names.RELEASE_FINALIZER

    def __post_init__(self) -> None:
        object.__setattr__(self, "finalizers", _each(self.finalizers, str))
        object.__setattr__(self, "force_delete", _each(self.force_delete, finis.Kind))
        children = (*_each(self.children, finis.Kind), *self.force_delete)
        object.__setattr__(self, "children", tuple(dict.fromkeys(children)))
        object.__setattr__(self, "match_also", finis.Selector(self.match_also))
        if not (self.children and self.finalizers):
            raise finis.InputError("a release needs a kind of child, and a finalizer to take off")
        for name in (*self.finalizers, self.parent_finalizer):
            if finis.is_builtin_finalizer(name):
                raise finis.Refused(f"{name} is Kubernetes' own finalizer, and its to release")
            if not re.fullmatch(f"({_DOMAIN})?{_NAME}", name):
                raise finis.InputError(f"{name!r} is no finalizer, such as example.com/drain")
        if "/" not in self.parent_finalizer:
            raise finis.InputError(
                f"the parent's finalizer needs a domain: example.com/{self.parent_finalizer}"
            )
        if self.match_label is None:
            if self.match_also:
                raise finis.InputError("match_also narrows match_label, which is not given")
        elif not re.fullmatch(f"({_DOMAIN})?{_NAME}", self.match_label):
            raise finis.InputError(
                f"{self.match_label!r} is no label key: give the key alone, whose value is "
                "the parent's name"
            )


def kinship(
    release: Release, parent: finis.Object, obj: finis.Object
) -> Literal["child", "stranger", "if-its-controller-descends"]:
    """What `obj`, of a child kind and in the parent's namespace, is to the parent."""
    owned = owns(parent, obj)
    labelled = named_parent(release, obj) == parent.name
    # References vanish within milliseconds under `orphan`: the outcome must not hang on that race.
    if obj.uid == parent.uid or not (labelled or (owned and not is_orphaning(parent))):
        return "stranger"
    if owned:
        return "child"
    # The label holds a name, which an earlier or later parent shares.
    if parents_of(release, obj):
        return "stranger"
    return "if-its-controller-descends" if obj.controller else "child"


def is_to_be_deleted(release: Release, parent: finis.Object, child: finis.Object) -> bool:
    """Whether to force-delete a child that was read after its parent."""
    if child.kind not in release.force_delete or is_orphaning(parent) or not owns(parent, child):
        return False
    if len(child.owners) > 1:
        # The garbage collector spares it for as long as its other owner lives.
        return False
    return not child.deleting or bool(child["metadata"].get("deletionGracePeriodSeconds"))


def named_parent(release: Release, obj: finis.Object) -> str | None:
    if release.match_label and finis.Selector(release.match_also).matches(obj.labels):
        return obj.labels.get(release.match_label)
    return None


def parents_of(release: Release, obj: finis.Object) -> list[finis.OwnerReference]:
    """The object's owners that are of the parent's kind, in any version."""
    wanted = (release.parent.group, release.parent.kind)
    return [o for o in obj.owners if (o.api_version.rpartition("/")[0], o.kind) == wanted]


def owns(parent: finis.Object, obj: finis.Object) -> bool:
    return any(owner.uid == parent.uid for owner in obj.owners)


def is_orphaning(obj: finis.Object) -> bool:
    return "orphan" in obj.finalizers


def _each(given: Iterable[T] | T, single: type[T]) -> tuple[T, ...]:
    return (given,) if isinstance(given, single) else tuple(given)  # type: ignore[arg-type]
