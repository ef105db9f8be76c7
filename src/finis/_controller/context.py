"""What a handler is given."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar, cast

from finis._base.builtin import ORPHAN
from finis._base.errors import SHORTEST_WAIT, Blocked, InputError, NotServed, Wait
from finis._base.kind import Kind, Spec, kind_of
from finis._base.objects import Object, describe, view
from finis._base.selectors import Selector, SelectorLike
from finis._controller.controller import Controller
from finis._controller.declare import as_json, plain_manifest
from finis._controller.jobs import Jobs
from finis._controller.needs import (
    Create,
    Delete,
    Event,
    Hold,
    Interrupt,
    Pause,
    Place,
    Query,
    Record,
    SaveStatus,
    Staged,
    World,
)
from finis._controller.reasons import ORPHANING, not_owned, waiting_for
from finis._controller.rules.children import Child, Standing, field_path, may_reference, standing
from finis._controller.rules.conditions import Reason, make_condition, put_condition
from finis._controller.rules.records import read_record
from finis.kinds import Job
from finis.names import HOLD_FINALIZER, HOLDS_ANNOTATION, JOB_LABEL, PINS_ANNOTATION

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis._client.sync import SyncClient

Method = TypeVar("Method", bound=Callable[..., Any])


def _may_interrupt(method: Method) -> Method:
    """Remember the interrupt, which `except:` and `gather(return_exceptions=True)` swallow."""

    @functools.wraps(method)
    def call(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(ctx, *args, **kwargs)
        except Interrupt as interrupt:
            ctx._interrupt = ctx._interrupt or interrupt
            raise

    return cast(Method, call)


class Context:
    """One run of one handler.

    No method does I/O. Most stage a write, which the runtime commits when the handler ends. One
    that needs the server ends the handler, which the runtime then runs again from the top.
    """

    # The first that a method raised. However the handler ends after that, it was not complete.
    _interrupt: Interrupt | None = None

    def __init__(
        self,
        controller: Controller,
        obj: Object,
        world: World,
        *,
        cleanup: bool,
        saved_status: dict[str, Any] | None = None,
    ) -> None:
        self._controller = controller
        self._obj = obj
        self._world = world
        self._cleanup = cleanup
        # What `save_status` last sent in this pass, which a schema may have kept only in part.
        self._saved_status = saved_status
        self._staged = Staged()

    @property
    def kube(self) -> Client:
        """The full client, for an `async def` handler."""
        return self._world.kube

    @property
    def sync_kube(self) -> SyncClient:
        """The full client, for a `def` handler."""
        return self._world.sync_kube

    @_may_interrupt
    def child(
        self,
        manifest: Mapping[str, Any],
        *,
        once: bool | Sequence[str | Sequence[str | int]] = False,
        adopt: Callable[[Object], bool] | None = None,
    ) -> Object | None:
        """This child should exist, owned by the object. Returns it as last seen, or None.

        With `once=True` it is written only at creation, and the call returns only once it is
        stored; `once=["spec.field", ...]` does that for some fields. `adopt(existing)` may claim a
        namesake that has no owner. Raises `NotOwned` and `NamespaceTerminating`.
        """
        plain = plain_manifest(manifest)
        kind, metadata = self._declared(kind_of(plain), "owns"), plain["metadata"]
        if not metadata.get("name"):
            raise InputError(f"a child {kind.kind} needs a metadata.name, the same on every pass")
        place = self._place(kind, metadata.pop("namespace", None), metadata["name"])
        if place is None:
            raise NotServed(f"cannot make {kind.kind} {metadata['name']}: {kind} is not served")
        paths = [once] if isinstance(once, str) else once
        fixed = paths if isinstance(paths, bool) else tuple(field_path(plain, p) for p in paths)
        child = Child(*place, plain, may_reference(self._obj, place.namespace), fixed)
        existing = self._world.child(place)
        if existing is None and once:
            raise Create(child)
        if existing is not None:
            existing = view(existing, kind)
            whose = standing(existing, self._obj.uid)
            if whose is Standing.UNOWNED and adopt and not existing.deleting and adopt(existing):
                child = replace(child, claims=existing.uid)
            elif whose in (Standing.UNOWNED, Standing.FOREIGN):
                raise not_owned(existing, self._obj)
        self._staged.children[place] = child
        return existing

    @property
    def status(self) -> dict[str, Any]:
        """The status to store. It starts as the stored one, and is written only if it differs."""
        if self._staged.status is None:
            self._staged.status = view(self._obj).status
        return self._staged.status

    @status.setter
    def status(self, status: Mapping[str, Any]) -> None:
        self._staged.status = dict(status)

    def condition(
        self, type: str, ok: bool | None, reason: str, message: str = "", **extra: Any
    ) -> None:
        """Set a condition in `status`; `ok=None` is Unknown."""
        said, now = Reason(reason, message), datetime.now(UTC)
        condition = make_condition(self._obj.status, type, ok, said, now, extra)
        self.status.update(put_condition(self.status, type, condition))

    @_may_interrupt
    def save_status(self) -> None:
        """Return only once `status`, as staged so far, is stored."""
        if as_json(self.status, "the status") not in (self._obj.status, self._saved_status):
            raise SaveStatus

    def event(self, reason: str, message: str, *, warning: bool = False) -> None:
        """Record an Event on the object. Best effort; repeats are dropped for a while."""
        self._staged.events.append(Event(reason, message, warning))

    def recheck(self, seconds: float) -> None:
        """Run again after that long, though nothing changed. The shortest of several counts."""
        earlier, seconds = self._staged.recheck, max(SHORTEST_WAIT, seconds)
        self._staged.recheck = seconds if earlier is None else min(earlier, seconds)

    @_may_interrupt
    def serves(self, kind: Kind) -> bool:
        """Whether the cluster serves a kind of `owns` or `reads`. A change causes a pass."""
        if kind not in self._controller.owns:
            self._declared(kind, "reads")
        return self._world.namespaced(kind) is not None

    @_may_interrupt
    def get(
        self,
        kind: Kind[Spec],
        name: str,
        *,
        namespace: str | None = None,
        metadata_only: bool = False,
    ) -> Object[Spec] | None:
        """A related object, by default in the object's namespace. In cleanup it is read live.

        The handler runs again when the answer changes.
        """
        place = self._place(self._readable(kind), namespace, name)
        found = place and self._world.get(place, metadata_only=metadata_only)
        return view(found, kind) if found else None

    @_may_interrupt
    def list(
        self,
        kind: Kind[Spec],
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        selector: SelectorLike = None,
    ) -> builtins.list[Object[Spec]]:
        """Related objects, as `get` reads one. For a cluster-scoped object: every namespace's."""
        namespaced = self._world.namespaced(self._readable(kind))
        if namespaced is None:
            return []
        where = (namespace or self._obj.namespace) if namespaced and not all_namespaces else None
        return [view(o, kind) for o in self._world.list(Query(kind, where, Selector(selector)))]

    @_may_interrupt
    def pin(self, key: str, value: Any) -> Any:
        """Remember what cleanup will need, before the side effect that it is about.

        Returns the stored value, and only once it is stored; the first value for a key wins.
        """
        annotation = PINS_ANNOTATION + self._controller.name
        pins = read_record(self._obj, annotation)
        if key in pins:
            return pins[key]
        if not isinstance(key, str):
            raise InputError(f"a pin's key must be text, not {key!r}")
        plain = as_json(value, f"the pin {key!r}")
        raise Record(annotation, lambda stored: {key: plain, **stored})

    def pinned(self, key: str) -> Any:
        """What `pin` stored for this UID, or None."""
        return read_record(self._obj, PINS_ANNOTATION + self._controller.name).get(key)

    @_may_interrupt
    def hold(self, kind: Kind, name: str, *, namespace: str | None = None) -> None:
        """Keep another object from vanishing until this one's cleanup is done.

        Returns only once the hold is stored. Like a child, it ends with the first complete
        reconcile that does not ask for it. Raises `Wait` while that object does not exist, and
        `Blocked` if it is already being deleted.
        """
        controller = self._controller
        if not controller.finalizers:
            raise InputError(f"{controller.name} has no finalizers, so no cleanup to hold it for")
        place = self._place(self._readable(kind), namespace, name)
        target = place and self._world.get(place, metadata_only=True)
        if not target:
            missing = describe(kind.kind, place.namespace if place else namespace, name)
            raise Wait(f"{missing} does not exist", seconds=300)
        held = HOLD_FINALIZER + controller.name in target.finalizers
        recorded = target.uid in read_record(self._obj, HOLDS_ANNOTATION + controller.name)
        if target.deleting and not (held and recorded):
            raise Blocked(
                f"{target} is being deleted and cannot be held: let it go, then replace it"
            )
        if not (held and recorded):
            raise Hold(target)
        self._staged.holds.add(target.uid)

    @_may_interrupt
    def job(self, name: str, manifest: Mapping[str, Any], *, every: float | None = None) -> None:
        """Run a Job once for each distinct manifest, or again `every` so many seconds.

        Returns only once it has succeeded. Raises `JobFailed` until a failed one is retried, and
        the server's refusal, such as `NamespaceTerminating`, if it cannot be created.
        """
        self._declared(Job, "owns")
        jobs = Jobs(self._controller.name, self._obj, self._world, self._staged, self.recheck)
        jobs.run(name, manifest, every, cleanup=self._cleanup)

    @_may_interrupt
    def drain(self, kind: Kind) -> None:
        """In cleanup: delete the children of a kind, and return only once the server has none."""
        if not self._cleanup:
            raise InputError("drain() is for cleanup; a reconcile just stops declaring a child")
        if self._world.namespaced(self._declared(kind, "owns")) is None:
            return
        if ORPHAN in self._obj.finalizers:
            raise Pause(ORPHANING)
        left = [
            child
            for child in self._world.confirmed(kind)
            if child.controller or JOB_LABEL not in child.labels
        ]
        if alive := [child for child in left if not child.deleting]:
            # A workload has not ended while its Pods still run.
            raise Delete(alive, foreground=kind.group in ("apps", "batch"))
        if left:
            raise Pause(waiting_for(left))

    def _declared(self, kind: Kind, field: str) -> Kind:
        kinds: Sequence[Kind] = getattr(self._controller, field)
        for declared in kinds:
            if declared is kind or declared == kind:
                return declared
        raise InputError(f"add {kind} to {field}= of the controller {self._controller.name}")

    def _readable(self, kind: Kind) -> Kind:
        kind = self._declared(kind, "reads")
        if not (self._cleanup or kind._optional) and self._world.namespaced(kind) is None:
            # Its objects may live on in another version, and "none" would prune what they need.
            raise NotServed(f"cannot read {kind}: it is not served, and is not marked optional")
        return kind

    def _place(self, kind: Kind, namespace: str | None, name: str) -> Place | None:
        """None where the kind is not served."""
        namespaced = self._world.namespaced(kind)
        if not namespaced:
            return None if namespaced is None else Place(kind, None, name)
        if not (namespace := namespace or self._obj.namespace):
            raise InputError(f"{kind.kind} {name} needs a namespace, since {self._obj} has none")
        return Place(kind, namespace, name)
