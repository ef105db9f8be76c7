"""Fetch what the rules of a diagnosis ask for, in requests that grow with kinds and pages.

Nothing here changes the cluster. What cannot be read becomes part of the answer, not an error.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from finis import kinds, names
from finis._base.errors import ApiError, NotServed, Unauthorized, Unreachable
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.resource import Resource, Unseen
from finis._diagnosis.dry_runs import Rehearsals
from finis._diagnosis.rules.conversion import is_conversion_failure
from finis._graph.fields import trim
from finis._graph.inquiry import (
    Answer,
    DryRun,
    Evidence,
    Get,
    Listing,
    Missing,
    Question,
    Scan,
    Terminating,
)
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.scan import listable, scan

T = TypeVar("T")

# Up to these many, objects and namespaces are asked for one by one; more are found in a wider list.
_FEW_OBJECTS = 8
_FEW_NAMESPACES = 3
# Each reader holds a page of whole objects.
_READERS = 4


async def settle(api: Api, rule: Callable[[Evidence], T]) -> T:
    """What `rule` decides, once it has been given all the evidence that it asks for."""
    resources, broken = await api.discovery.resources(refresh=True)
    served = {}
    for kind in (resource.kind for resource in resources):
        served[kind.group, kind.kind] = await api.discovery.versions(kind.group, kind.kind)
    evidence = Evidence(api.transport.server_now(), served, broken, api.flags)
    gatherer = _Gatherer(api, evidence)
    while True:
        try:
            return rule(evidence)
        except Missing as missing:
            questions = missing.questions
        await gatherer.answer(questions)


async def scan_any_version(
    api: Api,
    resources: Sequence[Resource],
    namespace: str | None,
    take: Callable[[Object], bool],
    *,
    cached: bool = False,
) -> list[Unseen]:
    """Show `take` each object's metadata, perhaps twice. Returns what could not be listed."""
    _, unseen = await scan(api, resources, namespace, keep=take, cached=cached)
    # Objects need no converter in the version that they are stored in.
    unconverted = {entry.resource for entry in unseen if is_conversion_failure(entry.reason)}
    others: list[Resource] = []
    for kind in (resource.kind for resource in resources if resource.name in unconverted):
        others += (await api.discovery.versions(kind.group, kind.kind))[1:]
    await scan(api, others, namespace, keep=take)
    return unseen


class _Gatherer:
    def __init__(self, api: Api, evidence: Evidence) -> None:
        self._api = api
        self._evidence = evidence
        self._answers = evidence.answers
        self._rehearsals = Rehearsals(api)
        self._readers = asyncio.Semaphore(_READERS)

    async def answer(self, questions: Sequence[Question]) -> None:
        gets = _grouped((q for q in questions if isinstance(q, Get)), lambda q: q.kind)
        listings = _grouped(
            (q for q in questions if isinstance(q, Listing)), lambda q: replace(q, namespace=None)
        )
        runs = _grouped((q for q in questions if isinstance(q, DryRun)), Rehearsals.likeness)
        scans = [q for q in questions if isinstance(q, Scan | Terminating)]
        jobs: list[Callable[[], Awaitable[None]]] = [
            partial(self._scans, scans),
            *(partial(self._gets, alike) for alike in gets),
            *(partial(self._listings, alike) for alike in listings),
            *(partial(self._dry_runs, alike) for alike in runs),
        ]
        await each(jobs, lambda job: job())

    async def _dry_runs(self, alike: list[DryRun]) -> None:
        self._answers.update(zip(alike, await self._rehearsals.outcomes(alike), strict=True))

    async def _gets(self, gets: list[Get]) -> None:
        kind = gets[0].kind
        # CRDs are large, and there is at most one for each kind.
        if len(gets) <= _FEW_OBJECTS or kind == kinds.CustomResourceDefinition:
            await each(gets, self._get)
            return
        wanted = {(get.namespace, get.name) for get in gets}
        places = await self._in_each(
            Listing(kind, metadata_only=_holds_data(kind)),
            list({get.namespace: None for get in gets}),
            lambda obj: (obj.namespace, obj.name) in wanted,
        )
        found = {(o.namespace, o.name): o for answer in places.values() for o in answer.objects}
        for local in _grouped(gets, lambda get: get.namespace):
            if places[local[0].namespace].unseen:
                # `get` may be allowed where `list` is not. One try tells.
                await self._get(local[0])
                if self._answers[local[0]].unseen:
                    self._answers.update(dict.fromkeys(local, self._answers[local[0]]))
                else:
                    await each(local[1:], self._get)
                continue
            for get in local:
                obj = found.get((get.namespace, get.name))
                self._answers[get] = Answer((obj,) if obj else ())

    async def _get(self, get: Get) -> None:
        async def read(resource: Resource) -> list[Object]:
            slim = _holds_data(get.kind)
            obj = await self._api.find(resource, get.namespace, get.name, metadata_only=slim)
            return [trim(obj)] if obj else []

        self._answers[get] = await self._attempt(get.kind, read)

    async def _listings(self, listings: list[Listing]) -> None:
        places = await self._in_each(listings[0], [q.namespace for q in listings])
        self._answers.update((listing, places[listing.namespace]) for listing in listings)

    async def _in_each(
        self,
        listing: Listing,
        namespaces: list[str | None],
        keep: Callable[[Object], bool] = lambda obj: True,
    ) -> dict[str | None, Answer]:
        if len(namespaces) > _FEW_NAMESPACES:
            wanted = set(namespaces)
            whole = await self._list(
                listing, None, lambda o: bool({None, o.namespace} & wanted) and keep(o)
            )
            if not whole.unseen:
                local = _by_namespace(whole.objects)
                return {n: Answer(local.get(n, ())) if n else whole for n in namespaces}
        answers = await each(namespaces, lambda n: self._list(listing, n, keep))
        return dict(zip(namespaces, answers, strict=True))

    async def _list(
        self, listing: Listing, namespace: str | None, keep: Callable[[Object], bool]
    ) -> Answer:
        async def read(resource: Resource) -> list[Object]:
            pages = self._api.pages(
                resource,
                namespace,
                metadata_only=listing.metadata_only,
                field_selector=listing.field_selector,
            )
            async with self._readers:
                return [
                    kept
                    async for page in pages
                    for obj in page.objects
                    if keep(obj) and (kept := listing.keep(obj))
                ]

        return await self._attempt(listing.kind, read)

    async def _attempt(
        self, kind: Kind, read: Callable[[Resource], Awaitable[list[Object]]]
    ) -> Answer:
        resource = next((r for r in self._evidence.versions(kind) if r.kind == kind), None)
        if resource is None:
            return Answer()
        try:
            return Answer(await read(resource))
        except NotServed:
            return Answer()
        except Unauthorized:
            raise
        except ApiError as error:
            return Answer(unseen=(Unseen(resource.name, error.message or str(error)),))
        except Unreachable as error:
            return Answer(unseen=(Unseen(resource.name, str(error)),))

    async def _scans(self, questions: list[Scan | Terminating]) -> None:
        served, broken = await self._api.discovery.resources()
        match questions:
            case [Terminating() as alone]:
                # Most of the time that `why` takes on one object, and it only follows leads.
                there = listable(served, namespaced_only=True)
                self._answers[alone] = await self._scan(
                    there, alone.namespace, broken, _is_terminating, cached=True
                )
            case [_, *_]:
                namespaces = list({question.namespace: None for question in questions})
                await self._scan_all(namespaces, listable(served), broken)
                self._answers.update((q, self._answers[Scan(q.namespace)]) for q in questions)

    async def _scan_all(
        self, namespaces: list[str | None], resources: list[Resource], broken: list[Unseen]
    ) -> None:
        everywhere = Scan(None)
        wide = None in namespaces or len(namespaces) > _FEW_NAMESPACES
        if wide and everywhere not in self._answers:
            listed = await self._list(Listing(kinds.Namespace, None, True), None, _is_terminating)
            doomed = {namespace.name for namespace in listed.objects}
            self._answers[everywhere] = await self._scan(
                resources,
                None,
                broken,
                lambda obj: obj.namespace in doomed or _may_hold_up(obj),
            )
        resources = [resource for resource in resources if resource.namespaced]
        local: dict[str | None, list[Object]] = {}
        if whole := self._answers.get(everywhere):
            # A kind that fails across the cluster may still be readable in one namespace.
            failed = {entry.resource for entry in whole.unseen}
            resources = [resource for resource in resources if resource.name in failed]
            local = _by_namespace(whole.objects)
        for namespace in filter(None, namespaces):
            rest = await self._scan(resources, namespace, broken, lambda obj: True)
            objects = {obj.uid: obj for obj in (*rest.objects, *local.get(namespace, ()))}
            self._answers[Scan(namespace)] = Answer(list(objects.values()), rest.unseen)

    async def _scan(
        self,
        resources: list[Resource],
        namespace: str | None,
        broken: list[Unseen],
        keep: Callable[[Object], bool],
        *,
        cached: bool = False,
    ) -> Answer:
        found: dict[str, Object] = {}

        def take(obj: Object) -> bool:
            if keep(obj):
                found[obj.uid] = trim(obj)
            return False

        unseen = await scan_any_version(self._api, resources, namespace, take, cached=cached)
        return Answer(sorted(found.values(), key=str), (*broken, *unseen))


def _is_terminating(obj: Object) -> bool:
    return bool(obj.deleting)


def _may_hold_up(obj: Object) -> bool:
    return bool(obj.deleting or obj.finalizers or obj.owners) or any(
        key.startswith(names.HOLDS_ANNOTATION) for key in obj.annotations
    )


def _holds_data(kind: Kind) -> bool:
    return kind in (kinds.Secret, kinds.ConfigMap)


def _by_namespace(objects: Iterable[Object]) -> dict[str | None, list[Object]]:
    return {local[0].namespace: local for local in _grouped(objects, lambda obj: obj.namespace)}


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
