"""What a release leaves behind. Most of it is in no manifest."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from finis import kinds
from finis._base.errors import ApiError, Forbidden
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._deletion.files import Named
from finis._diagnosis.rules.conversion import is_conversion_failure
from finis._graph import storage
from finis._graph.inventory import HELM, Tag, tags
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.lookup import look_up, served
from finis._kube.scan import scan
from finis._uninstall.helm import Release
from finis._uninstall.plan import UninstallPlan
from finis._uninstall.rules.release import is_claim_of


async def candidates(api: Api, plan: UninstallPlan) -> list[Ref]:
    """What may stay. It is asked first, since StatefulSets and claims that go are the evidence."""
    release, cost = plan.release, plan.cost
    refs = [*(obj.ref for obj in cost.doomed.values()), *(obj.ref for obj in plan.kept)]
    refs += plan.stranded
    refs += await _refs(api, [*release.crds, *release.hooks], release.namespace)
    # A subchart's CRDs are not in the record, but the objects that the release cleans up show them.
    crd = kinds.CustomResourceDefinition
    for kind in {obj.kind for obj in plan.foreign}:
        refs += [Ref(crd.api_version, crd.kind, None, r.name) for r in await served(api, kind)]
    selector = f"app.kubernetes.io/instance={release.name}"
    labelled, _ = await scan(api, None, release.namespace, selector=selector)
    # Endpoints copy their Service's labels, and go with it though it does not own them.
    refs += [obj.ref for obj in labelled if obj.kind != Kind("v1", "Endpoints")]
    refs += await _of_other_revisions(api, release)
    with suppress(Forbidden):
        sets = [obj.ref for obj in cost.doomed.values() if obj.kind == kinds.StatefulSet]
        claims = await api.resource(kinds.PersistentVolumeClaim)
        for whole in (await look_up(api, sets, whole=True)).values():
            listed = await api.list(claims, whole.namespace, metadata_only=True)
            refs += [claim.ref for claim in listed if is_claim_of(claim, whole)]
    for obj in filter(storage.is_claim, cost.doomed.values()):
        if (body := cost.reach.graph.bodies.get(obj.uid)) and (volume := storage.volume_of(body)):
            refs.append(volume)
    return refs


async def _of_other_revisions(api: Api, release: Release) -> list[Ref]:
    """helm deletes only the last manifest, which after a failed upgrade may lack any of these."""

    def is_ours(obj: Object) -> bool:
        return Tag(HELM, release.namespace, release.name) in tags(obj) and not obj.owners

    selector = "app.kubernetes.io/managed-by=Helm"
    found, unseen = await scan(api, None, None, selector=selector, keep=is_ours)
    if unseen:
        found += (await scan(api, None, release.namespace, selector=selector, keep=is_ours))[0]
    return [obj.ref for obj in found]


async def still_there(api: Api, refs: Iterable[Ref]) -> list[Object]:
    """Those that exist, as far as the user may see."""
    groups: dict[tuple[str, str], list[Ref]] = {}
    for ref in refs:
        groups.setdefault(ref[:2], []).append(ref)
    found: dict[str, Object] = {}
    for group in groups.values():
        with suppress(Forbidden):
            found |= {obj.uid: obj for obj in await _without_converter(api, group)}
    return sorted(found.values(), key=str)


async def _without_converter(api: Api, refs: list[Ref]) -> list[Object]:
    """A kind's converter may have gone with the release. An object's stored version needs none."""

    async def read(some: list[Ref]) -> list[Object] | None:
        try:
            return list((await look_up(api, some)).values())
        except ApiError as error:
            if is_conversion_failure(error.message):
                return None
            raise

    if (found := await read(refs)) is not None:
        return found
    versions = await served(api, Kind(*refs[0][:2]))
    tries = [[ref._replace(api_version=r.kind.api_version)] for r in versions for ref in refs]
    return [obj for some in await each(tries, read) for obj in some or ()]


async def _refs(api: Api, named: Iterable[Named], namespace: str) -> list[Ref]:
    refs = []
    for one in named:
        for resource in (await served(api, one.kind))[:1]:
            where = (one.namespace or namespace) if resource.namespaced else None
            refs.append(Ref(resource.kind.api_version, one.kind.kind, where, one.name))
    return refs
