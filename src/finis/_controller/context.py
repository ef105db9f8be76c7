"""What a handler is given."""

from __future__ import annotations

import builtins
import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar, cast

from finis._base.errors import InputError
from finis._base.kind import Kind, Spec
from finis._base.objects import Object, view
from finis._base.selectors import Selector, SelectorLike
from finis._controller.declare import plain_manifest
from finis._controller.errors import NotOwned
from finis._controller.rules.children import Standing, field_path, standing
from finis._controller.rules.conditions import READY, Reason, make_condition, put_condition
from finis._controller.staged import Event
from finis.names import PINS_ANNOTATION, SPEC_ANNOTATION

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis._client.sync import SyncClient
    from finis._controller.calls import Calls

T = TypeVar("T")


class Context:
    """The cluster, as one run of one handler works with it.

    No method is awaited. One that needs the server blocks a `def` handler's thread, or suspends an
    `async def` handler's task, and returns in place:

        def reconcile(disk, ctx):
            if not ctx.pinned("id"):
                ctx.pin("id", cloud.create_disk())
            ctx.status["tier"] = ctx.get(ConfigMap, "settings")["data"]["tier"]

    If a request fails, or a Job is still running, the method ends the pass with an exception that
    `except Exception` does not catch. What was staged until then is stored, and nothing is pruned.
    Once the pass has ended, every method raises.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    @property
    def kube(self) -> Client:
        """The full client, for an `async def` handler."""
        self._calls.require_open()
        return self._calls.state.kube()

    @property
    def sync_kube(self) -> SyncClient:
        """The full client, for a `def` handler. It is closed with the pass."""
        self._calls.require_open()
        return self._calls.state.sync_kube(self._calls.require_open)

    def lifespan(self, opener: Callable[[Client], AbstractAsyncContextManager[T]], /) -> T:
        """What the controller's `lifespan` yielded. Pass that function, which gives the type.

        Raises `InputError` for any other function.
        """
        return cast("T", self._calls.state.yielded_by(opener))

    def child(
        self,
        manifest: Mapping[str, Any],
        *,
        once: bool | Sequence[str | Sequence[str | int]] = False,
        adopt: Callable[[Object], bool] | None = None,
        recreate: bool = False,
    ) -> Object | None:
        """This child should exist, owned by the object. Returns it as last seen, or as just made.

        One that differs is repaired when the handler ends. If the server refuses to make it, the
        result is None, the handler goes on, and the pass fails.

        With `once=True` it is written only at creation, and a refusal is raised;
        `once=["spec.field", ...]` does that for some fields. `adopt(existing)` may claim a namesake
        that has no owner. With `recreate`, a change to an immutable field deletes the child and
        makes it again; that does not go with `once`. Raises `NotOwned` and `NamespaceTerminating`.
        """
        calls, plain = self._calls, plain_manifest(manifest)
        if not plain["metadata"].get("name"):
            kind = plain.get("kind", "object")
            raise InputError(f"a child {kind} needs a metadata.name, the same on every pass")
        paths = [once] if isinstance(once, str) else once
        fixed = paths if isinstance(paths, bool) else tuple(field_path(plain, p) for p in paths)
        if recreate and fixed:
            raise InputError(
                "recreate= does not go with once=: between the old child and the new, nothing "
                "would keep those values. Put them in a child of their own, such as a Secret"
            )
        options: dict[str, Any] = {"recreate": recreate}
        try:
            return calls.write(calls.child, plain, fixed, options)
        except NotOwned as error:
            # Here and not inside the call: `adopt` may block, or use `ctx` itself.
            found = error.existing
            free = standing(found, calls.seen.uid) is Standing.UNOWNED and not found.deleting
            if not (free and adopt and adopt(view(found))):
                raise
        return calls.write(calls.child, plain, fixed, options | {"claims": found.uid})

    @property
    def status(self) -> dict[str, Any]:
        """The status to store. It starts as the stored one, and is written only if it differs."""
        calls, staged = self._calls, self._calls.staged
        calls.require_open()
        if staged.status is None:
            stored = calls.stored
            staged.base, staged.status = stored.status, view(stored).status
        return staged.status

    @status.setter
    def status(self, status: Mapping[str, Any]) -> None:
        _ = self.status
        self._calls.staged.status = dict(status)

    def condition(
        self, type: str, ok: bool | None, reason: str, message: str = "", **extra: Any
    ) -> None:
        """Set a condition in `status`; `ok=None` is Unknown."""
        said, now = Reason(reason, message), datetime.now(UTC)
        condition = make_condition(self._calls.stored.status, type, ok, said, now, extra)
        self.status.update(put_condition(self.status, type, condition))
        self._calls.state.sets_ready |= type == READY

    def save_status(self) -> None:
        """Store `status` as it is now. If the kind's schema prunes any of it, the pass ends."""
        self._calls.write(self._calls.save_status)

    def event(self, reason: str, message: str, *, warning: bool = False) -> None:
        """Record an Event on the object. Best effort; repeats are dropped for a while."""
        self._calls.require_open()
        self._calls.staged.events.append(Event(reason, message, warning))

    def recheck(self, seconds: float) -> None:
        """Run again after that long, though nothing changed. The shortest of several counts."""
        self._calls.require_open()
        self._calls.staged.recheck_within(seconds)

    def serves(self, kind: Kind) -> bool:
        """Whether the cluster serves a kind of `owns` or `reads`. A change causes a pass."""
        return self._calls.read(self._calls.serves, kind)

    def get(
        self,
        kind: Kind[Spec],
        name: str,
        *,
        namespace: str | None = None,
        metadata_only: bool = False,
    ) -> Object[Spec] | None:
        """A related object or None, by default in the object's namespace. In cleanup it is live.

        A change to the answer causes another pass. Raises `InputError` for a kind that is not in
        `reads`, and for a namespace that the process does not run for.
        """
        return self._calls.read(self._calls.get, kind, name, namespace, metadata_only)

    def list(
        self,
        kind: Kind[Spec],
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        selector: SelectorLike = None,
    ) -> builtins.list[Object[Spec]]:
        """Related objects, as `get` reads one. For a cluster-scoped object: every namespace's.

        Under `-n`, asking for every namespace's raises `InputError`.
        """
        calls = self._calls
        return [*calls.read(calls.list, kind, namespace, all_namespaces, Selector(selector))]

    def pin(self, key: str, value: Any, *, replace: bool = False) -> Any:
        """Remember what cleanup will need, where nobody who edits the object can change it.

        Returns the stored value, once it is stored. The first value for a key wins, unless
        `replace` is given, as after a migration. Raises `InputError` for a value that is not JSON.
        """
        if not isinstance(key, str):
            raise InputError(f"a pin's key must be text, not {key!r}")
        if replace or key not in self._memo(PINS_ANNOTATION):
            self._calls.write(self._calls.pin, key, value, replace)
        return self.pinned(key)

    def pinned(self, key: str) -> Any:
        """What `pin` stored for this object, or None."""
        return copy.deepcopy(self._memo(PINS_ANNOTATION).get(key))

    def last_spec(self, obj: Object[Spec], /) -> Spec | None:
        """The spec that the last complete reconcile saw, of the same type as `obj.spec`.

        It is remembered by each reconcile that calls this, and is None until one has completed.
        Raises `InvalidSpec` if it no longer fits the type.
        """
        self._calls.staged.reads_last_spec = True
        last = self._memo(SPEC_ANNOTATION)
        return Object.from_dict(last, obj.kind).spec if last else None

    def hold(self, kind: Kind, name: str, *, namespace: str | None = None) -> None:
        """Keep another object from vanishing until this one's cleanup is done.

        Returns once the hold is stored. Like a child, it ends with the first complete reconcile
        that does not ask for it. Raises `Wait` while that object does not exist, and `Blocked` if
        it is already being deleted.
        """
        self._calls.write(self._calls.hold, kind, name, namespace)

    def job(self, name: str, manifest: Mapping[str, Any], *, every: float | None = None) -> None:
        """Run a Job once for each distinct manifest, or again `every` so many seconds.

        Returns once it has succeeded; until then it ends the pass. Raises `JobFailed` until a
        failed one is retried, and the server's refusal, such as `NamespaceTerminating`, if it
        cannot be created.
        """
        self._calls.write(self._calls.job, name, manifest, every)

    def drain(self, kind: Kind) -> None:
        """In cleanup: delete the children of a kind. It ends the pass until the server has none."""
        self._calls.write(self._calls.drain, kind)

    def _memo(self, section: str) -> Mapping[str, Any]:
        self._calls.require_open()
        return self._calls.state.memos.of(self._calls.seen.uid, section)
