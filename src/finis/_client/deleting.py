"""The client's methods that plan a delete, and carry it out to the end."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Literal

from finis._base.errors import InputError
from finis._base.kind import Kind
from finis._base.objects import Object, Ref

if TYPE_CHECKING:
    from finis._deletion.result import DeletePlan
    from finis._kube.api import Api


class Deleting:
    """Part of `Client`. Each method imports late: most operators never need these in memory."""

    _api: Api
    namespace: str

    async def plan_delete(
        self,
        *targets: Object | Ref,
        cascade: Literal["auto", "background", "foreground", "orphan"] = "auto",
    ) -> DeletePlan:
        """What deleting these objects together would cost, and in what order they would go.

            plan = await kube.plan_delete(await kube.get(finis.kinds.Namespace, "shop"))
            lost = [entry.object for entry in plan.impact if entry.effect == "data"]

        It changes nothing. Raises `Refused` if the plan holds a protected object, and `Forbidden`
        if the server would refuse to delete a namespace or a CRD.
        """
        from finis._deletion.wait import plan_delete

        if not all(isinstance(target, Object | Ref) for target in targets):
            raise InputError("name each object to plan for by an Object or a Ref")
        placed = (
            target._replace(namespace=target.namespace or self.namespace)
            if isinstance(target, Ref)
            else target
            for target in targets
        )
        return await plan_delete(self._api, list(placed), cascade)

    async def delete_and_wait(
        self,
        target: Object | Kind,
        name: str | None = None,
        *,
        namespace: str | None = None,
        cascade: Literal["auto", "background", "foreground", "orphan"] = "auto",
        timeout: float | None = 300,
        on_change: Callable[[Object], object] | None = None,
        consent: bool = False,
        refuse: Collection[str] = (),
    ) -> None:
        """Delete an object, and return once it and, by default, its dependents are gone.

            await kube.delete_and_wait(finis.kinds.Namespace, "shop", refuse=["data"])

        `target` is a `Kind` with a `name`, or an `Object`, which means that UID. Already gone is
        success, but the dependents of an `Object` that has gone are still waited for. `timeout`
        counts from the delete: 0 looks once, and None waits for ever. `on_change` is a plain
        function that is given each state seen meanwhile; what it raises ends the call. Concurrent
        calls share watches and scans.

        Raises `Refused`, with nothing changed, if the delete would reach beyond the object, its
        contents and its dependents and `consent` is not given, or if it has one of the effects in
        `refuse`. After `timeout` seconds it raises `Stuck`, which says why. Raises `Unreachable`
        if the API server goes away for as long as one request may take.
        """
        from finis._deletion.wait import delete_and_wait

        ref = self._ref(target, name, namespace)
        await delete_and_wait(
            self._api,
            target if isinstance(target, Object) else ref,
            kind=target.kind if isinstance(target, Object) else target,
            cascade=cascade,
            timeout=timeout,
            on_change=on_change,
            consent=consent,
            refuse=refuse,
        )

    def _ref(self, target: Object | Kind, name: str | None, namespace: str | None) -> Ref:
        if isinstance(target, Object) and name is None:
            return target.ref
        if not isinstance(target, Kind) or name is None:
            raise InputError("name the object by an Object, or by a Kind and a name")
        return Ref(target.api_version, target.kind, namespace or self.namespace, name)
