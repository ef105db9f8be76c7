"""What a controller does next with one object, as a table from its state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from finis._base.objects import Object


@dataclass(frozen=True, slots=True)
class Policy:
    """The finalizers of one controller. The predicates are the author's, and asked sparingly."""

    names: Sequence[str]
    # Names that earlier versions used.
    replaces: Sequence[str]
    # The runtime's own, for children that the garbage collector will not remove.
    children: str
    matches: Callable[[Object], bool]
    needed: Callable[[str, Object], bool]
    # With no cleanup to put in its place, an old name may stand for children not yet adopted.
    adopts: bool = False


@dataclass(frozen=True, slots=True)
class Ignore:
    pass


@dataclass(frozen=True, slots=True)
class Reconcile:
    """Remove `release` once it is complete."""

    release: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Unadopted:
    """Deleted before any reconcile took over what these old names stand for."""

    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Add:
    names: tuple[str, ...]
    replacing: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Drop:
    """Remove without cleanup, and only from the very state that this was decided on."""

    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class CleanUp:
    """Run these finalizers' cleanups in order, then remove `release`."""

    names: tuple[str, ...]
    release: tuple[str, ...]


Step = Ignore | Reconcile | Unadopted | Add | Drop | CleanUp


def next_step(obj: Object, policy: Policy) -> Step:
    held = tuple(name for name in policy.names if name in obj.finalizers)
    old = tuple(name for name in policy.replaces if name in obj.finalizers)
    return _ending(obj, policy, held, old) if obj.deleting else _living(obj, policy, held, old)


def _living(obj: Object, policy: Policy, held: tuple[str, ...], old: tuple[str, ...]) -> Step:
    if not policy.matches(obj):
        # Whoever holds, finishes: dropping the finalizer on a label change would leak what it
        # guards, and cleaning up would destroy it.
        return Ignore()
    if policy.adopts:
        return Reconcile(old)
    needed = tuple(name for name in policy.names if policy.needed(name, obj))
    if old or not set(needed) <= set(held):
        # A delete between the side effect and the finalizer would leak. The old name
        # goes in the same write, so that the object is never without one of them.
        return Add(needed, old)
    if spare := tuple(name for name in held if name not in needed):
        return Drop(spare)
    return Reconcile()


def _ending(obj: Object, policy: Policy, held: tuple[str, ...], old: tuple[str, ...]) -> Step:
    # An old name may be shared with other operators (kopf's is), so it counts only on a match.
    if old and policy.matches(obj):
        if policy.adopts:
            return Unadopted(old)
        # A deleting object takes no new finalizer: all cleanups run under the old name.
        needed = tuple(name for name in policy.names if policy.needed(name, obj))
        return CleanUp(needed, held + old) if needed else Drop(held + old)
    if held:
        # One at a time, each removed on its own, so that a restart resumes at the right step.
        first = held[:1]
        return CleanUp(first, first) if policy.needed(held[0], obj) else Drop(first)
    if policy.children in obj.finalizers:
        # Last, since any cleanup may need those children.
        return CleanUp((), (policy.children,))
    return Ignore()
