"""Which finalizers are stale."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import finis


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The `finalizers` (names, or patterns with `*` and `?`) and those under `prefix` are stale.

    `keep` spares some: names and patterns, or a function `keep(obj, finalizer)` that is sure of
    the object's metadata only. `await in_use(kube)` derives names to spare from the cluster, and is
    asked again before each removal; `reads` are the kinds that it reads.

    `kinds` (by default every kind), `selector` and `terminating` limit the objects. `unsafe` allows
    the removal of Kubernetes' own finalizers, and of one whose controller is alive and has its
    cleanup to run; it also takes an empty `in_use` at its word.

    A change to a kind in `reads` makes `loop` ask `in_use` at once.

    Raises `InputError` if it names nothing, and `Refused` for a pattern with no letter or digit or,
    without `unsafe`, a finalizer of Kubernetes' own.

        stale = Sweep(prefix="old.example.com/", keep=["old.example.com/backup"])
    """

    finalizers: Sequence[str] = ()
    prefix: str | None = None
    keep: Sequence[str] | Callable[[finis.Object, str], bool] = ()
    in_use: Callable[[finis.Client], Awaitable[Iterable[str]]] | None = None
    reads: Sequence[finis.Kind] = ()
    kinds: Sequence[finis.Kind] | None = None
    selector: finis.Selector | str | None = None
    terminating: bool = False
    unsafe: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "finalizers", _patterns(self.finalizers))
        object.__setattr__(self, "selector", finis.Selector(self.selector))
        if not callable(self.keep):
            object.__setattr__(self, "keep", _patterns(self.keep))
        if self.prefix is not None:
            _check_prefix(self.prefix)
        elif not self.finalizers:
            raise finis.InputError("nothing to sweep: name finalizers, or give a prefix")
        for pattern in self.finalizers:
            if not re.search("[A-Za-z0-9]", pattern):
                raise finis.Refused(
                    f"the pattern {pattern!r} names no controller's finalizers: name the stale ones"
                )
        if reason := protection(self, self.finalizers):
            raise finis.Refused(reason)


def stale(sweep: Sweep, obj: finis.Object) -> tuple[str, ...]:
    """The object's finalizers that the sweep selects, before `in_use` is asked."""
    if not obj.finalizers or (sweep.terminating and not obj.deleting):
        return ()
    if not finis.Selector(sweep.selector).matches(obj.labels):
        return ()
    return tuple(
        name
        for name in dict.fromkeys(obj.finalizers)
        if (_matches(name, sweep.finalizers) or (sweep.prefix and name.startswith(sweep.prefix)))
        and not (sweep.keep(obj, name) if callable(sweep.keep) else _matches(name, sweep.keep))
    )


def protection(sweep: Sweep, names: Iterable[str]) -> str | None:
    """Why these may not be removed, if one is Kubernetes' own."""
    own = sorted(filter(finis.is_builtin_finalizer, set(names)))
    if sweep.unsafe or not own:
        return None
    known = filter(None, map(finis.known_finalizer, own))
    leaks = "".join(f" ({row.leaks})" for row in known)
    return (
        f"Kubernetes itself releases {' and '.join(own)}, and removing that by force can lose "
        f"data{leaks}: `finis why` says what it waits for; --unsafe removes it all the same"
    )


def spare(sweep: Sweep, names: Sequence[str], in_use: Collection[str] | None) -> tuple[str, ...]:
    """Those of `names` that are not in use. `in_use` must have been read after the object was."""
    if in_use is None:
        return tuple(names)
    if names and not in_use and not sweep.unsafe:
        kinds = " or ".join(kind.kind for kind in sweep.reads)
        raise finis.Refused(
            f"the list of finalizers in use is empty{f' (there is no {kinds})' if kinds else ''}, "
            "so all would count as stale: if that is right, say so with --unsafe"
        )
    return tuple(name for name in names if name not in in_use)


async def read_in_use(sweep: Sweep, kube: finis.Client) -> frozenset[str] | None:
    if sweep.in_use is None:
        return None
    try:
        names = await sweep.in_use(kube)
    except finis.Error as error:
        raise finis.Error(
            f"cannot tell which finalizers are in use, so all stay: {error}"
        ) from error
    return frozenset([names] if isinstance(names, str) else names)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _patterns(given: Iterable[str]) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) else tuple(given)
    for pattern in patterns:
        # One that can match nothing is worst in `keep`, where it would spare nothing in silence.
        if not re.fullmatch(r"[A-Za-z0-9._/*?-]+", pattern):
            raise finis.InputError(
                f"{pattern!r} is no finalizer: give one name or pattern at a time, "
                "such as example.com/cleanup or '*.example.com/*'"
            )
    return patterns


def _check_prefix(prefix: str) -> None:
    if not re.search("[A-Za-z0-9]", prefix):
        raise finis.Refused(
            f"the prefix {prefix!r} names no controller's finalizers: give one like example.com/"
        )
    if not re.fullmatch(r"[A-Za-z0-9._/-]+", prefix):
        raise finis.InputError(
            f"{prefix!r} starts no finalizer: a prefix is plain text, such as example.com/"
        )
