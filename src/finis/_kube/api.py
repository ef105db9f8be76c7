"""One method for each request that finis makes. Namespaces are explicit: None is all, or none."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import msgspec

from finis._base.errors import (
    ApiError,
    Expired,
    Forbidden,
    InputError,
    NotFound,
    NotServed,
    Unreachable,
)
from finis._base.kind import Kind
from finis._base.objects import Object, describe, is_removed
from finis._base.resource import Resource, selection, url_path
from finis._kube.discovery import Discovery
from finis._kube.transport import JSON, Transport
from finis._kube.writes import (
    Observer,
    deleted_as,
    encode,
    expected_version,
    may_have_landed,
    preconditions,
)
from finis._kube.writes import Patch as Patch

METADATA = f"{JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1,{JSON}"
_METADATA_LIST = f"{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,{JSON}"
_PAGE_SIZE = "500"


class Page(NamedTuple):
    objects: list[Object]
    resource_version: str


class _ListMeta(msgspec.Struct, rename={"resource_version": "resourceVersion", "more": "continue"}):
    resource_version: str = ""
    more: str = ""


class _List(msgspec.Struct):
    metadata: _ListMeta = msgspec.field(default_factory=_ListMeta)
    items: list[msgspec.Raw] | None = None


_decode_list = msgspec.json.Decoder(_List).decode


@dataclass(frozen=True, slots=True)
class Api:
    """Requests on one connection. `dataclasses.replace` gives another writer on the same one."""

    transport: Transport
    discovery: Discovery
    field_manager: str = "finis"
    observer: Observer | None = None
    # The options that make a suggested command reach the same cluster as the same user.
    flags: tuple[str, ...] = ()
    # Replies about one object carry only its metadata, so that a Secret's data never arrives.
    metadata_replies: bool = False

    async def resource(self, kind: Kind) -> Resource:
        """How the cluster serves exactly this version of a kind. Raises `NotServed`."""
        if not isinstance(kind, Kind):
            raise InputError(
                f"a {type(kind).__name__} is no Kind; use one of finis.kinds, or finis.Kind(...)"
            )
        found = await self.discovery.resource(kind)
        return found if kind.spec is None else replace(found, kind=kind)

    async def get(
        self, resource: Resource, namespace: str | None, name: str, *, metadata_only: bool = False
    ) -> Object:
        body = await self._send(
            "GET",
            resource,
            url_path(resource, namespace, name or ""),  # None would read the whole list.
            what=f"get {_named(resource, namespace, name)}",
            accept=METADATA if metadata_only else self._accept(resource),
            repeatable=True,
        )
        return Object(resource.kind, body)

    async def find(
        self, resource: Resource, namespace: str | None, name: str, *, metadata_only: bool = False
    ) -> Object | None:
        """`get`, with None where the server says that this object does not exist."""
        try:
            return await self.get(resource, namespace, name, metadata_only=metadata_only)
        except NotFound:
            return None

    async def pages(
        self,
        resource: Resource,
        namespace: str | None,
        *,
        selector: str = "",
        field_selector: str = "",
        metadata_only: bool = False,
        paged: bool = True,
        quiet: bool = False,
        cached: bool = False,
    ) -> AsyncIterator[Page]:
        """A consistent list, page by page. Raises `Expired` if it outlives the server's history.

        A `cached` one spares the server a read of etcd. It may be a moment old, and in one page.
        """
        params = selection(selector, field_selector)
        if paged:
            params["limit"] = _PAGE_SIZE
        if cached:
            params["resourceVersion"] = "0"
        where = f" in namespace {namespace}" if namespace and resource.namespaced else ""
        while True:
            body = await self._send(
                "GET",
                resource,
                url_path(resource, namespace),
                what=f"list {resource.name}{where}",
                params=params,
                accept=_METADATA_LIST if metadata_only else JSON,
                quiet=quiet,
                repeatable=True,
            )
            page = _decode_list(body)
            # bytes() copies: a view into the page would keep all of it alive.
            objects = [Object(resource.kind, bytes(raw)) for raw in page.items or ()]
            yield Page(objects, page.metadata.resource_version)
            if not page.metadata.more:
                return
            params.pop("resourceVersion", None)
            params["continue"] = page.metadata.more

    async def list(
        self,
        resource: Resource,
        namespace: str | None,
        *,
        selector: str = "",
        field_selector: str = "",
        metadata_only: bool = False,
    ) -> builtins.list[Object]:
        pages = partial(
            self.pages,
            resource,
            namespace,
            selector=selector,
            field_selector=field_selector,
            metadata_only=metadata_only,
        )
        try:
            return [obj async for page in pages() for obj in page.objects]
        except Expired:
            # In one piece, which cannot expire.
            return [obj async for page in pages(paged=False) for obj in page.objects]

    async def is_ahead(
        self, resource: Resource, namespace: str | None, narrowed: Mapping[str, str], version: str
    ) -> bool:
        """Whether the server has yet to reach `version`, as after a restore from a backup.

        A watch from such a version does not fail: it stays silent until the server catches up.
        """
        body = await self._send(
            "GET",
            resource,
            url_path(resource, namespace),
            what=f"list {resource.name}",
            params={**narrowed, "limit": "1"},
            accept=_METADATA_LIST,
            repeatable=True,
        )
        now = _decode_list(body).metadata.resource_version
        return now.isdecimal() and version.isdecimal() and int(now) < int(version)

    async def check_served(self, resource: Resource, what: str) -> ApiError:
        """Find out what a 404 that names no object means. Raises `NotServed` if it proves true.

        Otherwise it returns a passing error. A load balancer that has lost its route answers 404
        too, and callers take `NotServed` to mean that all objects of the kind are gone.
        """
        self.discovery.invalidate()
        try:
            now = await self.discovery.by_plural(resource.kind.api_version, resource.plural)
        except NotServed:
            now = None
        if now is None or (now.kind, now.namespaced) != (resource.kind, resource.namespaced):
            raise NotServed(f"cannot {what}: {resource.kind} is not served") from None
        message = f"the answer was 404, though the cluster lists {resource.kind}"
        return ApiError(what, code=503, reason="ServiceUnavailable", message=message)

    async def create(
        self,
        resource: Resource,
        namespace: str | None,
        manifest: Mapping[str, Any],
        *,
        dry_run: bool = False,
    ) -> Object:
        name = (manifest.get("metadata") or {}).get("name")
        return await self._write("create", resource, namespace, name, manifest, JSON, dry_run)

    async def replace(
        self,
        resource: Resource,
        namespace: str | None,
        name: str,
        manifest: Mapping[str, Any],
        *,
        subresource: str | None = None,
        dry_run: bool = False,
    ) -> Object:
        if self.observer and not (subresource or dry_run):
            head = {"metadata": manifest.get("metadata") or {}}
            await self.observer.before_release(Object.from_dict(head, resource.kind), None)
        return await self._write(
            "update", resource, namespace, name, manifest, JSON, dry_run, subresource
        )

    async def apply(
        self,
        resource: Resource,
        namespace: str | None,
        name: str,
        manifest: Mapping[str, Any],
        *,
        force: bool = False,
        dry_run: bool = False,
    ) -> Object:
        media_type = "application/apply-patch+yaml"
        return await self._write(
            "apply", resource, namespace, name, manifest, media_type, dry_run, force=force
        )

    async def patch(
        self,
        resource: Resource,
        namespace: str | None,
        name: str,
        patch: Patch,
        *,
        subresource: str | None = None,
        dry_run: bool = False,
    ) -> Object:
        """A mapping is a merge patch, and a list a JSON patch."""
        style = "merge" if isinstance(patch, Mapping) else "json"
        media_type = f"application/{style}-patch+json"
        return await self._write(
            "patch", resource, namespace, name, patch, media_type, dry_run, subresource
        )

    async def delete(
        self,
        resource: Resource,
        obj: Object,
        *,
        propagation: str = "Background",
        grace_period: int | None = None,
        dry_run: bool = False,
    ) -> Object | None:
        """Delete exactly this state of `obj`: `Conflict` if it changed, `NotFound` if it is gone.

        Returns the object as it now lingers, or None if it went at once.
        """
        options: dict[str, Any] = {
            "propagationPolicy": propagation,
            "preconditions": preconditions(obj, propagation),
        }
        if grace_period is not None:
            options["gracePeriodSeconds"] = grace_period
        if dry_run:
            # In the body: a DELETE that has one ignores its query string, and would delete.
            options["dryRun"] = ["All"]
        observer = None if dry_run else self.observer
        try:
            body = await self._send(
                "DELETE",
                resource,
                url_path(resource, obj.namespace, obj.name),
                what=f"delete {obj}",
                # For audit logs, which mostly leave the body out.
                params={"dryRun": "All"} if dry_run else None,
                body=msgspec.json.encode(options),
                accept=self._accept(resource),
                repeatable=True,
                before_send=observer and observer.before_write,
            )
        except (ApiError, Unreachable, asyncio.CancelledError) as error:
            if observer and may_have_landed(error):
                observer.unsure(resource, obj.namespace, obj.name)
            raise
        reply = deleted_as(obj, body)
        if reply is obj and not dry_run:
            # It may go some time after a DELETE that showed nothing, as OpenShift's Projects do.
            with suppress(Forbidden):
                reply = await self.find(resource, obj.namespace, obj.name)
            reply = reply if reply and reply.uid == obj.uid else None
        if observer and reply:
            observer.wrote(reply, alone=False)
        elif observer:
            observer.removed(obj)
        return reply

    async def _write(
        self,
        verb: str,
        resource: Resource,
        namespace: str | None,
        name: str | None,
        content: Patch,
        media_type: str,
        dry_run: bool,
        subresource: str | None = None,
        *,
        force: bool = False,
    ) -> Object:
        what = f"{verb} {_named(resource, namespace, name or '(unnamed)')}"
        encoded = encode(content, what, as_yaml=verb == "apply")
        params = {"fieldManager": self.field_manager}
        if force:
            params["force"] = "true"
        if dry_run:
            params["dryRun"] = "All"
        expected = expected_version(content)
        observer = None if dry_run else self.observer
        try:
            body = await self._send(
                {"create": "POST", "update": "PUT"}.get(verb, "PATCH"),
                resource,
                url_path(resource, namespace, None if verb == "create" else name, subresource),
                subresource=subresource,
                what=what,
                params=params,
                body=encoded,
                content_type=media_type,
                accept=self._accept(resource),
                # A second copy of these changes nothing more: it conflicts, or says the same.
                repeatable=dry_run or (verb != "create" and (verb == "apply" or bool(expected))),
                before_send=observer and observer.before_write,
            )
        except (ApiError, Unreachable, asyncio.CancelledError) as error:
            if observer and name and may_have_landed(error):
                observer.unsure(resource, namespace, name)
            raise
        reply = Object(resource.kind, body)
        if observer and subresource in (None, "status"):
            if is_removed(reply):
                observer.removed(reply)
            else:
                alone = verb == "create" or expected not in (None, reply.resource_version)
                observer.wrote(reply, alone=alone)
        return reply

    def _accept(self, resource: Resource) -> str:
        # Only its spec tells whether a namespace is gone.
        return METADATA if self.metadata_replies and resource.name != "namespaces" else JSON

    async def _send(
        self,
        method: str,
        resource: Resource,
        path: str,
        *,
        subresource: str | None = None,
        **request: Any,
    ) -> bytes:
        secret = resource.plural == "secrets" and method != "GET"
        # Discovery and the handlers of a CRD change a moment apart.
        pauses = [1.0, 0.3, 0.1]
        while True:
            try:
                return await self.transport.request(method, path, sensitive=secret, **request)
            except NotFound as error:
                # A 404 that names no object says that the URL is unknown, not that it is gone.
                if error.details.get("name") or (subresource and error.reason):
                    raise
            trouble = await self.check_served(resource, request["what"])
            if not pauses:
                raise trouble
            await asyncio.sleep(pauses.pop())


def _named(resource: Resource, namespace: str | None, name: str) -> str:
    return describe(resource.kind.kind, namespace if resource.namespaced else None, name)
