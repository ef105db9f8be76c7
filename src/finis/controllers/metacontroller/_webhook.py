"""Calling one hook."""

from __future__ import annotations

import asyncio
import io
import math
import os
import re
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import aiohttp
import aiohttp_socks
import msgspec
from yarl import URL

import finis
from finis._base.durations import parse_duration
from finis._kube.proxy import proxy_for
from finis.controllers.metacontroller import _spec
from finis.controllers.metacontroller._credentials import Credentials, Loaded
from finis.controllers.metacontroller._gojson import Json
from finis.controllers.metacontroller._messages import BadReply, R, parse
from finis.controllers.metacontroller._metrics import HookMetrics, tracing

_REPLY_LIMIT = 64 * 2**20
_QUOTED = 300
_REDIRECTS = 10
_SOCKS_FAULTS = (
    aiohttp_socks.ProxyError,
    aiohttp_socks.ProxyConnectionError,
    aiohttp_socks.ProxyTimeoutError,
)


class HookFailed(finis.Error):
    """A hook gave no usable reply."""


class Throttled(finis.Error):
    """A hook answered 429. `seconds` is how long it asked us to stay away, if it said."""

    def __init__(self, message: str, seconds: float | None) -> None:
        super().__init__(message)
        self.seconds = seconds


class _Kept(NamedTuple):
    etag: str
    body: bytes
    expires: float


def open_session(socks: URL | None = None) -> aiohttp.ClientSession:
    """One for each controller, so that a slow hook uses up nobody else's connections."""
    # A POST on a connection that the hook is just closing fails; gunicorn closes after 2 s.
    connector = (
        aiohttp_socks.ProxyConnector.from_url(str(socks.with_scheme("socks5")), rdns=True)
        if socks
        else aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
    )
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None),
        trace_configs=[tracing()],
    )


class Webhook:
    def __init__(
        self,
        controller: finis.Object,
        name: str,
        version: _spec.Version,
        spec: _spec.Webhook,
        endpoints: Sequence[_spec.EndpointConfig],
    ) -> None:
        self.version = version
        self._url = address(spec)
        # Passwords and tokens hide in the user and query parts.
        self._title = f"the {name} hook at {self._url.with_user(None).with_query(None)}"
        shown = re.sub(r"(?<=//)[^/]*@", "", re.split("[?#]", _spelled(spec))[0], count=1)
        self._metrics = HookMetrics(name, controller.name, controller.kind.kind, shown)
        proxy = proxy_for(self._url, "", os.environ)
        self._socks = proxy if proxy and proxy.scheme.startswith("socks") else None
        self._proxy = None if self._socks else proxy
        self.credentials = Credentials(
            access_for(spec, self._url, endpoints), secure=self._url.scheme == "https"
        )
        timeout = parse_duration(spec.timeout or "0")
        self._timeout = timeout if timeout > 0 else 10
        mode = spec.response_un_marshall_mode
        self._strict = mode == "strict" if mode else version == "v2"
        self._etag = spec.etag
        self._kept: dict[str, _Kept] = {}
        self._swept = time.monotonic()

    def forget(self, parent_uid: str) -> None:
        self._kept.pop(parent_uid, None)

    async def call(
        self,
        session: aiohttp.ClientSession,
        kube: finis.Client,
        parent_uid: str,
        request: Json,
        shape: type[R],
        *,
        sensitive: bool,
        may_be_null: bool,
    ) -> R:
        """With `sensitive`, the request holds a Secret that an error page might repeat."""
        loaded = await self.credentials.get(kube)
        kept = self._recall(parent_uid)
        try:
            # aiohttp has one way through SOCKS for a whole session, and other hooks may be exempt.
            async with open_session(self._socks) if self._socks else nullcontext(session) as way:
                response, body = await self._exchange(way, loaded, request, kept)
            if kept and response.status in (304, 412):
                body = kept.body
            elif response.status == 200:
                self._keep(parent_uid, response.headers.get("ETag"), body)
            elif response.status == 429:
                after = retry_after(response.headers.get("Retry-After", ""))
                raise Throttled(f"{self._title} answered 429", after)
            else:
                private = sensitive or loaded.authorization or self._url.user or self._url.query
                page = "" if private else " ".join(body[:_QUOTED].decode(errors="replace").split())
                said = f": {page!r}" if page else ""
                raise HookFailed(f"{self._title} answered {response.status}{said}")
        except HookFailed:
            self.credentials.invalidate()
            raise
        if may_be_null and body.strip() == b"null":
            body = b"{}"
        try:
            return parse(body, shape, strict=self._strict)
        except BadReply as error:
            raise HookFailed(f"{self._title} sent an invalid reply: {error}") from None

    async def _exchange(
        self, session: aiohttp.ClientSession, loaded: Loaded, request: Json, kept: _Kept | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        headers = {"Content-Type": "application/json"}
        if loaded.authorization:
            headers["Authorization"] = loaded.authorization
        if kept:
            headers["If-None-Match"] = kept.etag
        # Sorted, as Go sends it: a hook that makes a list from a map must get the same one.
        payload = msgspec.json.encode(request, order="sorted")
        url = self._url.with_user(None) if loaded.authorization else self._url
        try:
            async with asyncio.timeout(self._timeout):
                for _ in range(_REDIRECTS):
                    with self._metrics.call(secure=url.scheme == "https") as call:
                        response = await session.post(
                            url,
                            data=io.BytesIO(payload),
                            headers=headers,
                            ssl=loaded.tls or True,
                            proxy=self._proxy,
                            allow_redirects=False,
                            trace_request_ctx=call,
                        )
                        call.answered(response.status)
                    async with response:
                        location = response.headers.get("Location")
                        if not (response.status in (307, 308) and location):
                            return response, await self._read(response)
                    url = self._redirected(url, location)
            raise HookFailed(f"{self._title} redirected {_REDIRECTS} times in a row")
        except TimeoutError:
            raise HookFailed(f"{self._title} timed out after {self._timeout:g}s") from None
        except (aiohttp.ClientError, OSError, *_SOCKS_FAULTS) as error:
            raise HookFailed(f"{self._title} {_cause(error)}") from None

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > _REPLY_LIMIT:
                raise HookFailed(f"{self._title} sent more than 64 MiB")
        return bytes(body)

    def _redirected(self, url: URL, location: str) -> URL:
        """Only within the origin: the request holds credentials, and may hold Secrets."""
        try:
            target = url.join(URL(location))
            if (target.scheme, target.host, target.port) == (url.scheme, url.host, url.port):
                return target.with_user(url.user).with_password(url.password)
            where = target.origin()
        except ValueError:
            raise HookFailed(f"{self._title} redirected to something that is no URL") from None
        raise HookFailed(
            f"{self._title} redirected to {where}, another origin: to call it there, put that "
            "address into the controller"
        )

    def _recall(self, parent_uid: str) -> _Kept | None:
        now = time.monotonic()
        if 0 < self._etag.cache_cleanup_seconds < now - self._swept:
            self._kept = {uid: kept for uid, kept in self._kept.items() if kept.expires > now}
            self._swept = now
        kept = self._kept.get(parent_uid)
        return kept if kept and kept.expires > now else None

    def _keep(self, parent_uid: str, etag: str | None, body: bytes) -> None:
        self.forget(parent_uid)
        if etag and self._etag.enabled:
            lifetime = self._etag.cache_timeout_seconds
            expires = time.monotonic() + lifetime if lifetime > 0 else math.inf
            self._kept[parent_uid] = _Kept(etag, body, expires)


def address(spec: _spec.Webhook) -> URL:
    text = _spelled(spec)
    with suppress(ValueError):
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    raise finis.InputError("the address is not of the form http[s]://HOST[:PORT]/PATH")


def _spelled(spec: _spec.Webhook) -> str:
    """As the Go program's metrics have it, with a Service's port even if that is the default."""
    if spec.url:
        return spec.url.strip()
    if (service := spec.service) is None or spec.path is None:
        raise finis.InputError("a webhook needs a url, or both a service and a path")
    host = f"{service.name}.{service.namespace}:{service.port or 80}"
    return f"{service.protocol or 'http'}://{host}/{spec.path.removeprefix('/')}".strip()


def access_for(
    spec: _spec.Webhook, url: URL, endpoints: Sequence[_spec.EndpointConfig]
) -> _spec.Access:
    """The webhook's own settings if it has any, else those of the first entry for its host."""
    host = (url.host_subcomponent or "").lower()
    spellings = {f"{host}:{url.port}", *([host] if url.is_default_port() else [])}
    matching = (entry for entry in endpoints if entry.host.lower() in spellings)
    return spec if spec.is_set() else next(matching, spec)


def retry_after(header: str) -> float | None:
    """The seconds that a Retry-After header asks for, if they are more than none."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return seconds if 0 < seconds < math.inf else None


def _cause(error: Exception) -> str:
    # Not str(error) throughout: aiohttp's messages quote the URL whole, and pieces of the reply.
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", "")
        return f"has a certificate that is not trusted: {why}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return "cannot be reached: the proxy that the environment names is down"
    if isinstance(error, _SOCKS_FAULTS):
        return f"cannot be reached through the SOCKS proxy: {error}"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"cannot be reached: the proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        why = "connection refused" if refused else error.os_error.strerror or "connection lost"
        return f"cannot be reached: {why}"
    if isinstance(error, aiohttp.ClientResponseError):
        return "did not answer in HTTP"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "broke off its reply"
    detail = f": {error.strerror}" if isinstance(error, OSError) and error.strerror else ""
    return f"closed the connection without a reply{detail}"
