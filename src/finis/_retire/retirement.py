"""The steps of `finis retire`: cleanups, then finalizers, then the holds that nobody needs."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from finis._base.errors import Blocked, Error, Forbidden, Refused
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.text import some_of
from finis._client.client import Client
from finis._controller.controller import Controller
from finis._controller.rules.children import parent_of
from finis._controller.rules.holds import held_by_others
from finis._controller.rules.records import read_record
from finis._kube.lookup import served
from finis._retire.cleanups import finish
from finis._retire.homes import Homes
from finis._retire.records import Records
from finis._retire.stopped import kept_stopped, require_stopped
from finis._retire.unseen import is_blind
from finis._run.addresses import parse_lease
from finis._run.serve import claims_of, home_of, loops_of
from finis.controllers import sweep
from finis.controllers.sweep import Outcome, Plan, Removal, Sweep
from finis.names import (
    CHILDREN_FINALIZER,
    CONTROLLER_LABEL,
    HOLD_FINALIZER,
    HOLDS_ANNOTATION,
    ONCE_FINALIZER,
    OWNER_LABEL,
)


class Retirement:
    """After `prepare`, `cleanups` and `plan` say what `carry_out` is going to do."""

    cleanups: list[Removal]
    plan: Plan
    # Whether one of the controllers' own kinds could not be read.
    blind = False
    # Whether it was cancelled while cleanups ran.
    interrupted = False

    def __init__(
        self,
        kube: Client,
        controllers: Sequence[Controller],
        namespace: str | None,
        abandon: bool,
        lease: str | None,
    ) -> None:
        self._lease = lease
        self._kube = kube
        self._controllers = controllers
        self._namespace = namespace
        self._abandon = abandon
        self._records = Records(kube, controllers, namespace)
        only = (namespace,) if namespace else ()
        given = lease and parse_lease(lease)[0]
        self._homes = Homes(kube._api, controllers, given or home_of(kube, only))
        self._held: dict[Controller, list[Removal]] = {}

    async def require_stopped(self) -> None:
        controllers, only = self._controllers, (self._namespace,) if self._namespace else ()
        self._claims = await claims_of(self._kube, controllers, loops_of(controllers), only)
        objects = [obj for removals in self._held.values() for obj, _ in removals]
        await require_stopped(self._kube._api, self._claims, self._lease, objects)

    async def prepare(self) -> None:
        await self._require_limited()
        unread = await self._records.require_no_orphans()
        self._held = await self._find_held()
        ours: dict[str, set[str]] = {}
        for removals in self._held.values():
            for obj, names in removals:
                ours.setdefault(obj.uid, set()).update(names)
        rule = Sweep(
            finalizers=[name for each in self._controllers for name in each._finalizer_names],
            keep=lambda obj, name: name not in ours.get(obj.uid, ()),
            kinds=await self._served(each.kind for each in self._controllers),
            # Whether their owner still runs is known from its Lease.
            unsafe=True,
        )
        own, holds = await self._plan(rule), await self._plan_holds(leaving=ours.keys())
        # What is about to be deleted needs its cleanup as much as what is being deleted.
        ending = frozenset() if self._abandon else own.irreversible
        self.cleanups = [each for each in own.removals if each.object.uid in ending]
        rest = [each for each in own.removals if each.object.uid not in ending]
        self._own = replace(own, removals=rest)
        self.plan = Plan(
            sweep=rule,
            removals=[*rest, *holds.removals],
            cascades=list({obj.uid: obj for obj in (*own.cascades, *holds.cascades)}.values()),
            unseen=sorted({*own.unseen, *holds.unseen}),
            warnings=[*unread, *own.warnings, *holds.warnings, *await self._unowned(rest)],
            irreversible=own.irreversible | holds.irreversible,
        )

    async def carry_out(
        self, journal: str | None, timeout: float | None, progress: Callable[[Outcome], None]
    ) -> Outcome:
        await self.require_stopped()
        async with kept_stopped(self._kube._api, self._claims, self._homes.default):
            return await self._carry_out(journal, timeout, progress)

    async def _carry_out(
        self, journal: str | None, timeout: float | None, progress: Callable[[Outcome], None]
    ) -> Outcome:
        unfinished = await self._clean_up(timeout) if self.cleanups else {}
        first = await sweep.carry_out(self._kube, self._own, journal=journal, progress=progress)
        # Planned anew: a holder that could not be released still needs what it holds.
        second = await sweep.carry_out(
            self._kube,
            await self._plan_holds(leaving=()),
            journal=first.journal or journal,
            progress=lambda outcome: progress(_merged(first, outcome)),
        )
        outcome = _merged(first, second)
        outcome.failed |= unfinished
        explained = {ref.uid for ref in outcome.failed}
        for removals in (await self._find_held()).values():
            for obj, names in removals:
                if obj.uid not in explained:
                    outcome.failed[obj.ref] = (
                        f"it has gained {', '.join(names)} since the plan: "
                        "is the controller still running, without a Lease?"
                    )
        await self.remove_records()
        return outcome

    async def remove_records(self) -> None:
        await self._records.remove()
        held = [
            controller
            for controller in self._controllers
            # Those of another installation count too: it may share the namespace of the records.
            for obj in await self._list(controller, self._namespace)
            if not set(obj.finalizers).isdisjoint(controller._finalizer_names)
        ]
        await self._homes.remove(self._namespace, held)

    async def _unowned(self, released: Sequence[Removal]) -> list[str]:
        """A warning that names the children which the garbage collector will not take over."""
        found: list[Ref] = []
        for controller in self._controllers:
            marked = CHILDREN_FINALIZER + controller.name
            uids = {obj.uid for obj, names in released if marked in names}
            children = await self._unreferenced(controller) if uids else ()
            found += (child.ref for child in children if child.labels.get(OWNER_LABEL) in uids)
        said = "these children have no owner reference, and will stay when their parents go"
        return [f"{said}: {some_of(found, 5)}"] if found else []

    async def _unreferenced(self, controller: Controller) -> list[Object]:
        """Its children without an owner reference, in all namespaces if those may be listed."""
        found: list[Object] = []
        for kind in await self._served(controller.owns):
            selector = {CONTROLLER_LABEL: controller.name}
            with suppress(Forbidden):
                found += await self._kube.list(
                    kind, all_namespaces=True, selector=selector, metadata_only=True
                )
        return [child for child in found if not child.owners]

    async def _clean_up(self, timeout: float | None) -> dict[Ref, str]:
        uids = {each.object.uid for each in self.cleanups}
        due = {
            controller: [obj for obj, _ in removals if obj.uid in uids]
            for controller, removals in self._held.items()
            if removals
        }
        try:
            await self._homes.find()
            return await finish(
                self._kube, due, self._homes, namespace=self._namespace, timeout=timeout
            )
        except ExceptionGroup as group:
            # An author's lifespan can raise anything.
            cause = group.exceptions[0]
            raise Error(f"cannot run the cleanups: {type(cause).__name__}: {cause}") from cause
        except asyncio.CancelledError:
            self.interrupted = True
            raise

    async def _find_held(self) -> dict[Controller, list[Removal]]:
        found: dict[Controller, list[Removal]] = {}
        for controller in self._controllers:
            # Only `when` needs more than metadata, and only to tell whose an old name is.
            whole = bool(controller.replaces) and callable(controller.when)
            found[controller] = [
                Removal(obj, names)
                for obj in await self._list(controller, self._namespace, whole=whole)
                if (names := _held_by(controller, obj))
            ]
        return found

    async def _plan_holds(self, leaving: Collection[str]) -> Plan:
        """The holds that no object will need, once the objects with those UIDs are released."""
        needed = {
            HOLD_FINALIZER + controller.name: await self._needed(controller, set(leaving))
            for controller in self._controllers
        }
        kinds = [kind for each in self._controllers for kind in each.reads]
        elsewhere: list[Object] = []
        for controller in self._controllers:
            if controller.owns and controller.finalizers:
                if self._namespace:
                    children = await self._unreferenced(controller)
                    elsewhere += (c for c in children if self._is_parents_home(parent_of(c)))
                kinds += controller.owns
                needed[ONCE_FINALIZER + controller.name] = await self._awaited(controller, leaving)
        rule = Sweep(
            finalizers=list(needed),
            keep=lambda obj, name: needed[name](obj),
            kinds=await self._served(kinds),
            unsafe=True,
        )
        return await self._plan(rule, elsewhere)

    async def _awaited(
        self, controller: Controller, leaving: Collection[str]
    ) -> Callable[[Object], bool]:
        """Whether a `once=` child is another controller's, or its parent's cleanup is to come."""
        kind, parents = controller.kind, await self._list(controller, self._namespace)
        waiting = {obj.uid for obj in parents if controller._awaits_cleanup(obj)} - {*leaving}

        def keep(child: Object) -> bool:
            if (owner := child.controller) is None:
                parent = parent_of(child)
                unlisted = self._namespace and not self._is_parents_home(parent)
                return bool(parent and (unlisted or child.labels.get(OWNER_LABEL) in waiting))
            theirs = (owner.api_version.rpartition("/")[0], owner.kind) != (kind.group, kind.kind)
            return theirs or owner.uid in waiting

        return keep

    def _is_parents_home(self, parent: tuple[str | None, str] | None) -> bool:
        return parent is not None and parent[0] == self._namespace

    async def _needed(self, controller: Controller, leaving: set[str]) -> Callable[[Object], bool]:
        if not controller.reads:
            return lambda obj: False
        # With -n, an object in another namespace can still be a holder.
        partial = False
        try:
            holders = await self._list(controller, None)
        except Forbidden:
            holders, partial = await self._list(controller, self._namespace), True
        uids: set[str] = set()
        for holder in holders:
            if holder.uid not in leaving and controller._awaits_cleanup(holder):
                try:
                    uids.update(read_record(holder, HOLDS_ANNOTATION + controller.name))
                except Blocked:  # Its record is damaged, so it may hold anything.
                    return lambda obj: True
        return lambda obj: (
            obj.uid in uids
            or (partial and obj.namespace is None)
            or held_by_others(obj, controller)
        )

    async def _require_limited(self) -> None:
        for kind in await self._served(each.kind for each in self._controllers):
            resource = await self._kube.resource(kind)
            if self._namespace and not resource.namespaced:
                raise Refused(
                    f"{resource.name} are in no namespace, so -n would not limit this: drop it, "
                    "or name another controller as FILE.py:NAME"
                )

    async def _plan(self, rule: Sweep, more: Iterable[Object] = ()) -> Plan:
        place = self._namespace
        made = await sweep.plan(
            self._kube, rule, namespace=place, all_namespaces=not place, objects=more
        )
        self.blind |= await is_blind(self._kube, made)
        return made

    async def _list(
        self, controller: Controller, namespace: str | None, *, whole: bool = False
    ) -> list[Object]:
        for kind in await self._served([controller.kind]):
            return await self._kube.list(
                kind, namespace=namespace, all_namespaces=not namespace, metadata_only=not whole
            )
        return []

    async def _served(self, kinds: Iterable[Kind]) -> list[Kind]:
        """Each kind in a version that is served. One whose CRD has gone has no objects left."""
        found = [await served(self._kube._api, kind) for kind in dict.fromkeys(kinds)]
        return [resources[0].kind for resources in found if resources]


def _held_by(controller: Controller, obj: Object) -> tuple[str, ...]:
    try:
        return controller._held(obj)
    except Exception as error:
        raise Error(
            f"cannot tell whether {obj} is {controller.name}'s: "
            f"its `when` raised {type(error).__name__}: {error}"
        ) from error


def _merged(first: Outcome, second: Outcome) -> Outcome:
    both = {ref: first.changed.get(ref, ()) + names for ref, names in second.changed.items()}
    return Outcome(
        first.changed | both,
        first.failed | second.failed,
        first.unchanged + second.unchanged,
        unknown=first.unknown + second.unknown,
        journal=first.journal or second.journal,
    )
