"""Ask a cluster why deletions do not finish. Nothing here changes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from finis import kinds
from finis._base.errors import ApiError
from finis._base.objects import Object, Ref
from finis._diagnosis.fetch import settle
from finis._diagnosis.result import Diagnosis, FinalizerOwner, StuckReport
from finis._diagnosis.rules.decide import decide
from finis._diagnosis.rules.owner import verdict
from finis._diagnosis.rules.survey import Scope, survey
from finis._graph.inquiry import Evidence, Inquiry, each
from finis._kube.api import Api


async def diagnose(api: Api, targets: Sequence[Object | Ref]) -> list[Diagnosis]:
    """One diagnosis for each target, as it is now. A `Ref` without a UID means any of that name."""
    refs = [target.ref if isinstance(target, Object) else target for target in targets]
    return await settle(api, lambda evidence: decide(evidence, refs))


async def find_stuck(api: Api, scope: Scope) -> StuckReport:
    diagnoses, unseen = await settle(api, lambda evidence: survey(evidence, scope))
    return StuckReport(tuple(diagnoses), tuple(unseen))


async def namespace_state(api: Api, name: str) -> Literal["missing", "terminating"] | None:
    """None also for a user who may read only what is in it, and still gets an answer."""
    try:
        namespace = await api.find(await api.resource(kinds.Namespace), None, name)
    except ApiError:
        return None
    return "missing" if namespace is None else "terminating" if namespace.deleting else None


async def finalizer_owners(api: Api, pairs: Sequence[tuple[Object, str]]) -> list[FinalizerOwner]:
    """Whose each finalizer is, and whether that controller runs. Metadata is enough to tell."""

    def owners(evidence: Evidence) -> list[FinalizerOwner]:
        return each(lambda pair: verdict(Inquiry(evidence), *pair).owner, pairs)

    return await settle(api, owners)
