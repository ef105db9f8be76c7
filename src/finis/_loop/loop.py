"""What a Loop is: the values that an author declares."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

from finis._base.errors import InputError
from finis._base.kind import Kind
from finis._base.objects import Change, Object
from finis._base.selectors import Selector, SelectorLike
from finis._loop.key import Key
from finis._loop.record.cleanup import Cleanup

if TYPE_CHECKING:
    from finis._loop.context import LoopContext
    from finis._loop.sources import Source


@dataclass(frozen=True, eq=False)
class Watch:
    """A kind that a Loop caches beside its own.

    `to_keys(change, ctx)` names the keys that a change wakes. It must not block. With
    `all_namespaces`, the watch is not confined to the namespace that the process runs for.
    With `belongs_to(obj)`, a shard leaves out of its cache the objects of other shards' keys. It
    is called on standbys too, and a key's namespace is ignored where its kind has none.
    """

    kind: Kind
    to_keys: Callable[[Change, LoopContext], Iterable[Key]] | None = None
    _: KW_ONLY
    selector: SelectorLike = None
    metadata_only: bool = False
    all_namespaces: bool = False
    belongs_to: Callable[[Object], Key | None] | None = None

    def __post_init__(self) -> None:
        str(Selector(self.selector))


@dataclass(frozen=True, eq=False)
class Loop:
    """Calls `await handle(key, ctx)` for each object of `kinds` that appears, changes or goes.

    `handle` reads the caches and writes through `ctx.kube`. It returns None, or the seconds after
    which to run again; it raises `Wait` for the same, and anything else to be retried with
    back-off. A pass that takes longer than `timeout` seconds is cancelled and retried.

    `wakes(change)` may pass over changes to `kinds`. `lifespan(ctx)` is entered before the first
    pass, never on a standby, and left after the last. `rules` are the RBAC rules that
    `handle` needs beyond reading what is watched.
    `backoff` is the first and the longest pause after a failure, in seconds. Its writes carry
    `field_manager`, by default its name.

    A Loop that adds finalizers declares them in `cleanup`, and awaits `ctx.record`.

    Each of `sources` is a generator function `(ctx)`, plain or async, that yields the keys which
    events from outside the cluster concern. One that fails is started again.

    Two processes whose Loops have the same name, kind, `selector` and `wakes` are copies, and only
    one acts. `identity` takes the place of `wakes` in that comparison.

    `sharding` says what shards divide between them: the "passes"; those and the "cache" of
    `kinds`; or "none", so that every shard runs every key.

    Raises `InputError` for a malformed option. This one labels each ConfigMap:

        async def label(key: finis.Key, ctx: finis.LoopContext) -> None:
            found = ctx.cache(key.kind).get(key.name, namespace=key.namespace)
            if found and "seen" not in found.labels:
                await ctx.kube.patch(found, {"metadata": {"labels": {"seen": "yes"}}})

        labels = finis.Loop("labels", [finis.kinds.ConfigMap], label)
    """

    name: str
    kinds: Sequence[Kind]
    handle: Callable[[Key, LoopContext], Awaitable[float | None]]
    _: KW_ONLY
    watches: Sequence[Watch] = ()
    sources: Sequence[Source] = ()
    cleanup: Cleanup | None = None
    metadata_only: bool = False
    selector: SelectorLike = None
    wakes: Callable[[Change], bool] | None = None
    lifespan: Callable[[LoopContext], AbstractAsyncContextManager[object]] | None = None
    rules: Sequence[Mapping[str, Any]] = ()
    timeout: float | None = 600
    backoff: tuple[float, float] = (0.1, 120)
    field_manager: str | None = None
    sharding: Literal["passes", "cache", "none"] = "passes"
    identity: str | None = None

    def __post_init__(self) -> None:
        if not (0 < len(self.name) <= 128 and self.name.isprintable()):
            raise InputError(f"{self.name!r} is no name for a Loop: use 1 to 128 characters")
        if self.sharding not in ("passes", "cache", "none"):
            raise InputError(
                f"{self.name}: sharding is {self.sharding!r}; use passes, cache or none"
            )
        if not 0 < self.backoff[0] <= self.backoff[1]:
            raise InputError(f"{self.name}: backoff is (first, longest), both above 0 seconds")
        kinds = (self.kinds,) if isinstance(self.kinds, Kind) else tuple(self.kinds)
        for field, items, wanted in (("kinds", kinds, Kind), ("watches", self.watches, Watch)):
            if not (isinstance(items, Sequence) and all(isinstance(x, wanted) for x in items)):
                raise InputError(f"{self.name}: {field} takes a list of finis.{wanted.__name__}")
        if not (isinstance(self.sources, Sequence) and all(map(callable, self.sources))):
            raise InputError(f"{self.name}: sources takes a list of generator functions")
        if not isinstance(self.cleanup, Cleanup | None):
            raise InputError(f"{self.name}: cleanup takes a finis.Cleanup")
        object.__setattr__(self, "kinds", kinds)
        object.__setattr__(self, "watches", tuple(self.watches))
        str(Selector(self.selector))
