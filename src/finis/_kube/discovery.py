"""Which kinds the cluster serves. Hits come from memory; a miss is checked with the server."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import msgspec

from finis._base.errors import ApiError, Error, InputError, NotServed, Unreachable
from finis._base.kind import Kind
from finis._base.resource import Resource, Unseen
from finis._kube.catalog import Catalog
from finis._kube.transport import JSON, Transport

T = TypeVar("T")

# Kubernetes 1.29 has only the beta. Plain JSON is for proxies that know neither.
_AGGREGATED = ",".join(
    f"{JSON};g=apidiscovery.k8s.io;v={version};as=APIGroupDiscoveryList"
    for version in ("v2", "v2beta1")
)
_WHAT = "discover the cluster's kinds"
_STARTING = "the API server is not ready, and may not know all its kinds yet"
STILL_STARTING = Unseen("custom resources", _STARTING)


class _Named(msgspec.Struct, rename="camel"):
    name: str = ""
    kind: str = ""
    subresource: str = ""


class _Entry(msgspec.Struct, rename="camel"):
    """A resource, in the aggregated form or (from `name` on) in the older one."""

    verbs: list[str] | None = None
    short_names: list[str] | None = None
    categories: list[str] | None = None
    resource: str = ""
    response_kind: _Named | None = None
    scope: str = ""
    singular_resource: str = ""
    subresources: list[_Named] | None = None
    name: str = ""
    kind: str = ""
    namespaced: bool = False
    singular_name: str = ""


class _Version(msgspec.Struct):
    version: str = ""
    resources: list[_Entry] | None = None
    freshness: str = ""


class _Group(msgspec.Struct):
    metadata: _Named = msgspec.field(default_factory=_Named)
    name: str = ""
    versions: list[_Version] | None = None


class _Root(msgspec.Struct):
    kind: str
    items: list[_Group] | None = None
    groups: list[_Group] | None = None
    versions: list[str] | None = None


class Discovery:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._catalog: Catalog | None = None
        self._lock = asyncio.Lock()
        # Refreshes are numbered as they start.
        self._started = 0
        self._outcome: tuple[int, Catalog | Error] | None = None
        self._valid_from = 1

    def invalidate(self) -> None:
        """Forget what is known: the server has contradicted it."""
        self._catalog = None
        self._valid_from = self._started + 1

    async def resource(self, kind: Kind) -> Resource:
        """The kind in exactly this version."""
        key = (kind.api_version, kind.kind)
        if self._catalog and (known := self._catalog.by_kind.get(key)):
            return known
        found, catalog = await self._look(lambda catalog: catalog.by_kind.get(key))
        if found:
            return found
        _check(catalog, kind.api_version, str(kind))
        if others := catalog.versions.get((kind.group, kind.kind)):
            served = " or ".join(other.kind.api_version for other in others)
            raise NotServed(f"the cluster does not serve {kind}; use {served}")
        raise NotServed(f"the cluster does not serve {kind}; is its CRD installed?")

    async def versions(self, group: str, kind: str) -> list[Resource]:
        """The kind in each served version, the preferred one first. Empty on proof of none."""
        found, catalog = await self._look(lambda catalog: catalog.versions.get((group, kind)))
        if not found:
            _check(catalog, catalog.broken_in(group), f"{kind}.{group}".rstrip("."))
        return list(found or ())

    async def any_version(self, group: str, kind: str) -> Resource:
        if found := await self.versions(group, kind):
            return found[0]
        name = f"{kind}.{group}".rstrip(".")
        raise NotServed(f"the cluster serves {name} in no version; is its CRD installed?")

    async def by_plural(self, api_version: str, plural: str) -> Resource:
        key = (api_version, plural)
        found, catalog = await self._look(lambda catalog: catalog.by_plural.get(key))
        if found:
            return found
        name = f"{plural} ({api_version})"
        _check(catalog, api_version, name)
        raise NotServed(f"the cluster does not serve {name}; is its CRD installed?")

    async def resolve(self, type_text: str, *, writing: bool = False) -> Resource:
        """One TYPE as kubectl takes it. With `writing`, an ambiguous one raises `Refused`."""
        found, catalog = await self._look(lambda catalog: catalog.match(type_text, writing=writing))
        if found:
            return found
        raise _unknown(catalog, type_text)

    async def expand(self, type_text: str, *, writing: bool = False) -> list[Resource]:
        """`resolve` for what may stand for several: `cm,secret`, or a category such as `all`."""

        async def expand_one(text: str) -> list[Resource]:
            def find(catalog: Catalog) -> list[Resource]:
                one = catalog.match(text, writing=writing)
                return [one] if one else catalog.category(text)

            found, catalog = await self._look(find)
            if not found:
                raise _unknown(catalog, text)
            return found

        parts = [part.strip() for part in type_text.split(",") if part.strip()] or [type_text]
        return list({r.name: r for part in parts for r in await expand_one(part)}.values())

    async def resources(self, *, refresh: bool = False) -> tuple[list[Resource], list[Unseen]]:
        """Each resource once, in its preferred version, and the APIs that could not be read."""
        refresh = refresh or bool(self._catalog and not self._catalog.complete)
        catalog = None if refresh else self._catalog
        catalog = catalog or await self._refresh(self._started + 1 if refresh else self._valid_from)
        unseen = [Unseen(*entry) for entry in catalog.broken.items()]
        if not catalog.complete:
            unseen.append(STILL_STARTING)
        return list(catalog.preferred), unseen

    def lacks(self, api_version: str, kind: str) -> bool:
        """Whether the last refresh proved that this version is not served. It asks nothing."""
        catalog = self._catalog
        if not (catalog and catalog.complete) or (api_version, kind) in catalog.by_kind:
            return False
        # The garbage collector also knows each kind in lower case.
        alike = (name for version, name in catalog.by_kind if version == api_version)
        return api_version not in catalog.broken and kind not in map(str.lower, alike)

    async def _look(self, find: Callable[[Catalog], T]) -> tuple[T, Catalog]:
        # Only a refresh that starts after the question proves absence.
        proof = self._started + 1
        catalog = self._catalog or await self._refresh(self._valid_from)
        if found := find(catalog):
            return found, catalog
        catalog = await self._refresh(proof)
        return find(catalog), catalog

    async def _refresh(self, number: int) -> Catalog:
        """The outcome of that refresh or a later one, which all who wait for it share."""
        earlier = self._outcome
        async with self._lock:
            outcome = self._outcome
            usable = outcome and outcome[0] >= number
            if not (outcome and usable) or (outcome is earlier and isinstance(outcome[1], Error)):
                self._started += 1
                try:
                    outcome = (self._started, await self._fetch())
                except Error as error:
                    outcome = (self._started, error)
                self._outcome = outcome
            if isinstance(outcome[1], Error):
                raise outcome[1]
            if outcome[0] >= self._valid_from:
                self._catalog = outcome[1]
            return outcome[1]

    async def _fetch(self) -> Catalog:
        complete = await self._transport.has_started(_WHAT)
        roots = await _together(self._get(path, _Root) for path in ("/api", "/apis"))
        versions: dict[str, _Version] = {}
        unread: list[str] = []
        for root in roots:
            core = _Group(versions=[_Version(version) for version in root.versions or ()])
            for group in root.items or root.groups or [core]:
                for version in group.versions or ():
                    name = f"{group.metadata.name or group.name}/{version.version}".lstrip("/")
                    versions[name] = version
                    if not root.items:
                        unread.append(name)
        broken = {
            name: "its API is unavailable"
            for name, version in versions.items()
            if version.freshness == "Stale"
        }

        async def read(name: str) -> None:
            try:
                path = f"/apis/{name}" if "/" in name else f"/api/{name}"
                versions[name] = await self._get(path, _Version)
            except (ApiError, Unreachable) as error:
                broken[name] = f"its API is unavailable ({getattr(error, 'message', error)})"

        await _together(map(read, unread))
        served = (name for name in versions if name not in broken)
        resources = (r for name in served for r in _resources(name, versions[name]))
        return Catalog(resources, broken, complete=complete)

    async def _get(self, path: str, shape: type[T]) -> T:
        accept = f"{_AGGREGATED},{JSON}" if shape is _Root else JSON
        alien = f"{self._transport.server}{path} is not a Kubernetes API; check the server's URL"
        try:
            body = await self._transport.request(
                "GET", path, what=_WHAT, accept=accept, repeatable=True
            )
            return msgspec.json.decode(body, type=shape)
        except ApiError as error:
            # Never NotFound, which callers take to mean that their object is gone.
            if error.code != 404:
                raise
        except msgspec.DecodeError:
            pass
        raise ApiError(_WHAT, code=502, message=alien)


async def _together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like a TaskGroup, but the first failure is raised as itself."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


def _resources(api_version: str, version: _Version) -> Iterator[Resource]:
    entries = version.resources or ()
    nested = [entry.name.split("/", 1) for entry in entries if "/" in entry.name]
    for entry in entries:
        plural = entry.resource or entry.name
        if "/" in plural:
            continue
        subresources = [sub.subresource for sub in entry.subresources or ()]
        # An extension server may list entries that have no kind; nothing can be done with those.
        with suppress(InputError):
            yield Resource(
                Kind(api_version, entry.response_kind.kind if entry.response_kind else entry.kind),
                plural,
                entry.namespaced or entry.scope == "Namespaced",
                frozenset(entry.verbs or ()),
                entry.singular_resource or entry.singular_name,
                tuple(entry.short_names or ()),
                tuple(entry.categories or ()),
                frozenset(subresources + [sub for parent, sub in nested if parent == plural]),
            )


def _check(catalog: Catalog, api_version: str | None, name: str) -> None:
    """Raise if the API that would serve `name` is broken: then nobody knows whether it does."""
    if api_version and api_version in catalog.broken:
        why = f"{api_version}: {catalog.broken[api_version]}; see `kubectl get apiservices`"
        raise ApiError(f"look up {name}", code=503, reason="ServiceUnavailable", message=why)
    if not catalog.complete:
        raise ApiError(f"look up {name}", code=503, reason="ServiceUnavailable", message=_STARTING)


def _unknown(catalog: Catalog, text: str) -> NotServed:
    qualifier = text.lower().partition(".")[2]
    for group in (qualifier, qualifier.partition(".")[2]):
        _check(catalog, catalog.broken_in(group) if group else None, repr(text))
    message = f"the cluster has no type {text!r}"
    if catalog.broken:
        message += f", unless it is in an API that is unavailable ({', '.join(catalog.broken)})"
    if close := catalog.suggest(text):
        return NotServed(f"{message}; did you mean {' or '.join(close)}?")
    return NotServed(f"{message}; `kubectl api-resources` lists them")
