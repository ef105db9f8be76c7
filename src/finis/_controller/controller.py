"""What a Controller is: the values that an author declares."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final, Generic

from finis._base.builtin import BUILTIN
from finis._base.errors import InputError
from finis._base.kind import Kind, Spec
from finis._base.objects import Object, view
from finis._base.selectors import Selector, SelectorLike
from finis._controller.rules.children import NAME
from finis._controller.rules.installations import Installation, is_anothers
from finis._loop.fingerprint import fingerprint
from finis.names import CHILDREN_FINALIZER, INSTALLATION_ANNOTATION

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis._controller.context import Context
    from finis._controller.tasks import TaskContext
    from finis._loop.sources import Events

_QUALIFIED = re.compile(rf"[a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/{NAME.pattern}")


class Done(Enum):
    """The type of `DONE`, the only result of a cleanup that lets its object go."""

    DONE = "done"


DONE: Final = Done.DONE


@dataclass(frozen=True)
class Finalizer(Generic[Spec]):
    """A finalizer, and the cleanup that must return `DONE` before it comes off.

        def remove(disk: finis.Object, ctx: finis.Context) -> finis.Done:
            Path(f"{disk.uid}.img").unlink(missing_ok=True)
            return finis.DONE

        image = finis.Finalizer("example.com/image", remove)

    The cleanup runs at least once, so it must be idempotent. If it raises `Wait`, `Blocked` or
    anything else, or returns another value, the finalizer stays and the cleanup runs again. Where
    `needed(obj)` is false the finalizer is left off, or dropped without cleanup.

    Raises `InputError` for a name that has no domain, or is one of Kubernetes' own.
    """

    name: str
    cleanup: Callable[[Object[Spec], Context], Done | Awaitable[Done]]
    _: KW_ONLY
    needed: Callable[[Object[Spec]], bool] | None = None

    def __post_init__(self) -> None:
        if not _QUALIFIED.fullmatch(self.name) or self.name in BUILTIN:
            raise InputError(
                f"{self.name!r} is no name for a finalizer: use a domain of yours, a slash and up "
                "to 63 characters, such as example.com/storage"
            )


@dataclass(frozen=True)
class PassOutcome:
    """What one pass came to, for `Controller(after_pass=)`.

    It has the object `before` and `after` the pass (None if it is gone), the `error` that the
    handler raised, and the `write_error` from storing a finalizer, a child or the status.
    """

    before: Object
    #: The object as it is stored now; None if it is gone.
    after: Object | None
    #: What the handler raised, `Wait` and `Blocked` included.
    error: Exception | None = None
    #: Why writing a finalizer, a child or the status failed.
    write_error: Exception | None = None


@dataclass(frozen=True, eq=False)
class Controller(Generic[Spec]):
    """Reconciles the objects of `kind`, and keeps its finalizers on until their cleanups end.

        def provide(disk: finis.Object, ctx: finis.Context) -> None:
            Path(f"{disk.uid}.img").touch()
            ctx.condition("Ready", True, "Provided")

        Disk = finis.Kind("example.com/v1", "Disk")
        disks = finis.Controller("disks", Disk, reconcile=provide, finalizers=[image])

    `image` is a `Finalizer`. Nothing runs until the controller is given to `run` or `serve`.

    `owns` are the kinds of its children, and `reads` those that `get`, `list` and `hold` may touch.
    `when`, a label selector or a predicate, picks the objects. `replaces` are finalizer names that
    earlier versions used. `lifespan(kube)` is entered around all passes, and `after_pass(outcome,
    kube)` is awaited after each. `rules` are RBAC rules for what handlers do through `ctx.kube`.
    A handler that takes longer than `timeout` seconds fails its pass.

    `task(obj, ctx)` runs beside the passes for as long as an object lives. Each of `sources` is a
    generator function that is given what `lifespan` yielded, and yields the `namespace/name` of
    each object that an event from outside concerns. One that fails is started again.

    Raises `InputError` for a malformed option.
    """

    name: str
    kind: Kind[Spec]
    _: KW_ONLY
    reconcile: Callable[[Object[Spec], Context], Awaitable[None] | None] | None = None
    owns: Sequence[Kind] = ()
    reads: Sequence[Kind] = ()
    finalizers: Sequence[Finalizer[Spec]] = ()
    when: SelectorLike | Callable[[Object[Spec]], bool] = None
    replaces: Sequence[str] = ()
    lifespan: Callable[[Client], AbstractAsyncContextManager[object]] | None = None
    after_pass: Callable[[PassOutcome, Client], Awaitable[None]] | None = None
    rules: Sequence[Mapping[str, Any]] = ()
    timeout: float | None = 600
    task: Callable[[Object[Spec], TaskContext], Awaitable[None] | None] | None = None
    sources: Sequence[Callable[[Any], Events]] = ()

    def __post_init__(self) -> None:
        if not NAME.fullmatch(self.name):
            raise InputError(
                f"{self.name!r} is no name for a controller: use up to 63 letters, digits, "
                "'-', '_' and '.', since it becomes a label's value"
            )
        lists = {"owns": Kind, "reads": Kind, "finalizers": Finalizer, "replaces": str}
        for field, item_type in lists.items():
            given = getattr(self, field)
            items = None if isinstance(given, item_type) else tuple(given)
            if items is None or not all(isinstance(item, item_type) for item in items):
                raise InputError(f"{self.name}: {field}= takes a list of {item_type.__name__}")
            object.__setattr__(self, field, items)
        if not isinstance(self.kind, Kind):
            raise InputError(f"{self.name}: the kind must be a finis.Kind, not {self.kind!r}")
        names = self._finalizer_names
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"{self.name}: the finalizer {twice} is named twice")
        if builtin := next((name for name in self.replaces if name in BUILTIN), None):
            raise InputError(f"{self.name}: {builtin} is Kubernetes' own, and cannot be replaced")
        if not callable(self.when):
            Selector(self.when)
        if not (isinstance(self.sources, Sequence) and all(map(callable, self.sources))):
            raise InputError(f"{self.name}: sources= takes a list of generator functions")
        if not (self.task is None or callable(self.task)):
            raise InputError(f"{self.name}: task= takes a function of the object and a context")

    @cached_property
    def _finalizer_names(self) -> tuple[str, ...]:
        """Every finalizer that it may hold on its own kind, the replaced ones included."""
        current = (finalizer.name for finalizer in self.finalizers)
        return (*current, *self.replaces, CHILDREN_FINALIZER + self.name)

    @cached_property
    def _identity(self) -> str:
        return fingerprint(self.when)

    @cached_property
    def _installation(self) -> Installation:
        if callable(self.when):
            return Installation(predicate=self._identity)
        return Installation(selector=str(Selector(self.when)))

    def _is_anothers(self, obj: Object, me: Installation) -> bool:
        """Whether another installation, with another `when`, has added the finalizers."""
        signed = obj.annotations.get(INSTALLATION_ANNOTATION + self.name)
        if signed is None or set(obj.finalizers).isdisjoint(self._finalizer_names):
            return False
        return is_anothers(view(obj), signed, me, self._matches)

    def _awaits_cleanup(self, obj: Object) -> bool:
        names = {finalizer.name for finalizer in self.finalizers}
        return bool(names) and not names.union(self.replaces).isdisjoint(obj.finalizers)

    def _held(self, obj: Object, me: Installation | None = None) -> tuple[str, ...]:
        """Its finalizers on a whole object of its kind."""
        if self._is_anothers(obj, me or self._installation):
            return ()
        names = [name for name in obj.finalizers if name in self._finalizer_names]
        # An old name may be shared with other operators (kopf's is), so it counts only on a match.
        if self.replaces and set(names) & set(self.replaces) and not self._matches(view(obj)):
            names = [name for name in names if name not in self.replaces]
        return tuple(names)

    @cached_property
    def _matches(self) -> Callable[[Object], bool]:
        if callable(self.when):
            return self.when
        selector = Selector(self.when)
        return lambda obj: selector.matches(obj.labels)
