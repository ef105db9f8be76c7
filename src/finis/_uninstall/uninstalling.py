"""Carrying out an uninstall: the hooks, then the cleanups, then helm's deletes, then the wait."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

from finis._base.errors import Error, Refused
from finis._base.objects import Object, Ref
from finis._base.text import some_of
from finis._client.client import Client
from finis._deletion.leftovers import Leftover, explain_leftovers
from finis._deletion.plan import make_plan
from finis._deletion.rules.options import Options
from finis._deletion.teardown import Teardown
from finis._graph import storage
from finis._kube.lookup import look_up
from finis._uninstall.helm import Helm, HelmFailed, HookTimedOut
from finis._uninstall.left import candidates, still_there
from finis._uninstall.pending import Pending
from finis._uninstall.plan import UninstallPlan
from finis._uninstall.relay import Address
from finis.controllers import sweep

#: Awaits a teardown's work, and may show its progress meanwhile.
Watched = Callable[[Teardown, Awaitable[bool]], Awaitable[bool]]

_RECLAIM_SECONDS = 10


class Uninstall:
    """Its state can be read at any time, also after `run` was cancelled.

    `teardown` is the latest, and `remaining` its diagnosis if it did not finish.
    """

    def __init__(self, kube: Client, helm: Helm, plan: UninstallPlan) -> None:
        """Raises `Refused` if `--objects release` would take off a finalizer of Kubernetes' own."""
        self.plan = plan
        self.deleted: dict[str, Object] = {}
        self.left: list[Object] = []
        self.swept = sweep.Outcome()
        self.teardown: Teardown | None = None
        self.remaining: Sequence[Leftover] | None = None
        self.uninstalled = False
        self._kube, self._api, self._helm = kube, kube._api, helm
        self._deadline: float | None = None
        self._watched: Watched = lambda teardown, work: work
        self._sweep = None
        if plan.objects == "release" and plan.stranded:
            by_uid = {ref.uid: names for ref, names in plan.stranded.items()}
            self._sweep = sweep.Sweep(
                finalizers=sorted({name for names in by_uid.values() for name in names}),
                keep=lambda obj, name: name not in by_uid[obj.uid],
                kinds=(),
            )

    async def foresee(self) -> None:
        """Set `left` to what is there now and is not going to go."""
        found = await still_there(self._api, await candidates(self._api, self.plan))
        self.left = [obj for obj in found if obj.uid not in self.plan.cost.doomed]

    async def run(self, timeout: float | None, watched: Watched, *, before_hooks: bool) -> bool:
        """Whether it finished. `before_hooks` starts the cleanups ahead of pre-delete hooks."""
        plan, pending = self.plan, Pending(self._api, self.plan.release)
        if plan.undecided:
            raise Refused(plan.undecided)
        await self._helm.require_unchanged(plan.release)
        may_stay = await candidates(self._api, plan)
        if self._sweep or (plan.stranded and plan.kept):
            await pending.save(plan.stranded)
        self._watched = watched
        self._deadline = None if timeout is None else time.monotonic() + timeout
        after_hooks = plan.release.pre_delete_hooks and not (
            before_hooks or plan.release.uninstalled
        )
        if not (after_hooks or await self._delete(plan.ahead)):
            return False
        if not (plan.release.uninstalled or await self._run_helm(clean_up=bool(after_hooks))):
            return False
        if self._sweep:
            if not await self._wait_for(obj.ref for obj in plan.controllers):
                return False
            await self._release(self._sweep)
            if self.swept.failed or not await self._delete(plan.last):
                return False
        if not await self._wait_for(
            [*(obj.ref for obj in plan.cost.doomed.values()), *plan.absent]
        ):
            return False
        await self._see_what_is_left(may_stay)
        await pending.clear()
        await self._helm.forget()
        self.uninstalled = True
        return True

    @property
    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    async def _delete(self, objects: Sequence[Object]) -> bool:
        # Read again: a hook may have deleted some, and the question may have taken long.
        refs = [obj.ref for obj in objects]
        found = await look_up(self._api, refs)
        gone = [ref for ref in (*refs, *self.plan.absent) if ref not in found]
        return await self._tear_down(list(found.values()), gone, send=True)

    async def _run_helm(self, *, clean_up: bool) -> bool:
        """With `clean_up`, helm's first DELETE of the release waits for the cleanups."""
        own = {await self._address(obj) for obj in self.plan.own}
        kept = {await self._address(obj) for obj in (*self.plan.kept, *self.plan.last)}
        hooks_done, go_on = asyncio.Event(), asyncio.Event()

        async def may_delete(address: Address) -> bool:
            if address in own:
                hooks_done.set()
                await go_on.wait()
            return address not in kept

        self._helm.relay.may_delete = may_delete
        helm = asyncio.create_task(self._helm.uninstall(self._time_left))
        waiting = asyncio.create_task(hooks_done.wait())
        try:
            await asyncio.wait([helm, waiting], return_when=asyncio.FIRST_COMPLETED)
            if not hooks_done.is_set():
                helm.result()
            if clean_up and not await self._delete(self.plan.ahead):
                return False
            # helm 3 deletes a webhook's Service first, and the webhook then refuses it the rest.
            if (webhooks := self.plan.webhooks) and not await self._delete(webhooks):
                return False
            go_on.set()
            await helm
            return True
        except HelmFailed as error:
            if self._time_left == 0:
                raise HookTimedOut(str(error)) from None
            raise
        finally:
            helm.cancel()
            waiting.cancel()
            await asyncio.gather(helm, waiting, return_exceptions=True)

    async def _address(self, obj: Object) -> Address:
        return Address((await self._api.resource(obj.kind)).name, obj.namespace, obj.name)

    async def _wait_for(self, refs: Iterable[Ref]) -> bool:
        """For those that are being deleted, and for their dependents. helm may have left some."""
        refs = list(refs)
        found = await look_up(self._api, refs)
        gone = [ref for ref in refs if ref not in found]
        named = self.plan.cost.reach.named
        self.deleted |= {u: self.plan.cost.doomed[u] for *_, u in gone if u and u in named}
        return await self._tear_down([o for o in found.values() if o.deleting], gone, send=False)

    async def _tear_down(self, objects: list[Object], gone: list[Ref], *, send: bool) -> bool:
        if not (objects or gone):
            return True
        plan = await make_plan(self._api, objects, Options(), absent=gone)
        teardown = self.teardown = Teardown(self._api, plan, send=send)
        try:
            finished = await self._watched(teardown, teardown.run(self._time_left))
        finally:
            named = self.plan.cost.reach.named
            self.deleted |= {obj.uid: obj for obj in teardown.deleted if obj.uid in named}
        if not finished:
            self.remaining = await explain_leftovers(self._api, teardown)
        return finished

    async def _release(self, rule: sweep.Sweep) -> None:
        if spared := await look_up(self._api, [obj.ref for obj in self.plan.controllers]):
            raise Error(f"helm has left {some_of(list(spared), 3)}, so its finalizers stay")
        while True:
            found = await look_up(self._api, self.plan.stranded)
            removals = await sweep.plan(self._kube, rule, objects=found.values())
            # The controller's Lease makes it look alive for some seconds more.
            if not removals.refusal or self._time_left == 0:
                break
            await asyncio.sleep(2)
        if removals.refusal:
            raise Error(f"the release is uninstalled, but its finalizers stay: {removals.refusal}")
        # By way of `progress`, so that an interrupted sweep still names its journal.
        await sweep.carry_out(self._kube, removals, progress=partial(setattr, self, "swept"))

    async def _see_what_is_left(self, may_stay: Sequence[Ref]) -> None:
        doomed, end = self.plan.cost.doomed, time.monotonic() + _RECLAIM_SECONDS
        self.left = await still_there(self._api, may_stay)
        # A provisioner deletes a volume only once its claim has gone.
        while time.monotonic() < end and any(
            obj.uid in doomed and storage.is_volume(obj) and storage.has_provisioner(obj)
            for obj in self.left
        ):
            await asyncio.sleep(0.5)
            self.left = await still_there(self._api, (obj.ref for obj in self.left))
