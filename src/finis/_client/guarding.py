"""The client's methods that prevent a deletion, and that look for trouble with deletions."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

from finis._base.errors import InputError

if TYPE_CHECKING:
    from finis._audit.result import Audit
    from finis._base.objects import Object, Ref
    from finis._diagnosis.result import StuckReport
    from finis._graph.protection import Protection
    from finis._kube.api import Api
    from finis._protect.result import ProtectionChange


class Guarding:
    """Part of `Client`. Each method imports late: most operators never need these in memory."""

    _api: Api
    namespace: str

    async def protect(
        self, *targets: Object | Ref, reason: str, install: bool = False, dry_run: bool = False
    ) -> ProtectionChange:
        """Have the API server refuse to delete these objects, and what would take them along.

            claim = await kube.get(finis.kinds.PersistentVolumeClaim, "data")
            await kube.protect(claim, reason="the only copy of the orders", install=True)

        It returns once that is in force. `install` consents to installing the cluster-wide
        admission policy if it is missing. Raises `Refused` without that consent, before Kubernetes
        1.30, and for an object that is being deleted; and `NotFound` for one that does not exist.
        """
        from finis._protect import choose, protecting

        refs = await choose.from_objects(self._api, targets, self.namespace)
        return await protecting.protect(self._api, refs, reason, install=install, dry_run=dry_run)

    async def unprotect(
        self, *targets: Object | Ref, uninstall: bool = False, dry_run: bool = False
    ) -> ProtectionChange:
        """Lift the protections of these objects. One that has none gets a warning in the result.

        `uninstall`, without targets, lifts every protection and removes the policy. Raises
        `Refused` before Kubernetes 1.30.
        """
        from finis._protect import choose, lifting

        if uninstall and targets:
            raise InputError("uninstall=True lifts every protection; give it no objects")
        if uninstall:
            return await lifting.uninstall(self._api, dry_run=dry_run)
        refs = await choose.from_objects(self._api, targets, self.namespace)
        return await lifting.unprotect(self._api, refs, dry_run=dry_run)

    async def protections(
        self, *, namespace: str | None = None, all_namespaces: bool = False
    ) -> list[Protection]:
        """The protections in a namespace, or all. Raises `Refused` before Kubernetes 1.30."""
        from finis._protect.listing import listed

        return await listed(self._api, None if all_namespaces else namespace or self.namespace)

    async def audit(
        self, *, namespace: str | None = None, all_namespaces: bool = False, older_than: float = 60
    ) -> Audit:
        """What would hang or leak if it were deleted today. Changes nothing.

            for finding in (await kube.audit(all_namespaces=True)).findings:
                print(finding.severity, finding.objects[0], finding.detail)

        A deletion counts as stuck after `older_than` seconds. What cannot be read is named in the
        result's `unseen`. Raises `NotFound` for a namespace that does not exist.
        """
        from finis._audit.audit import audit

        where = None if all_namespaces else namespace or self.namespace
        return await audit(self._api, where, timedelta(seconds=older_than))

    async def stuck(
        self, *, namespace: str | None = None, all_namespaces: bool = False, older_than: float = 60
    ) -> StuckReport:
        """The deletions that are older than `older_than` seconds, each with its diagnosis.

        It changes nothing. What cannot be listed is named in the result's `unseen`.
        """
        from finis._diagnosis.rules.survey import Scope
        from finis._diagnosis.why import find_stuck

        where = None if all_namespaces else namespace or self.namespace
        scope = Scope(None, where, self.namespace, timedelta(seconds=older_than))
        return await find_stuck(self._api, scope)
