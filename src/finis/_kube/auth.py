"""Credentials: got when first needed, kept until they expire or the server refuses them."""

from __future__ import annotations

import asyncio
import base64
import math
import ssl
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from finis._base.errors import ConfigError
from finis._kube import kuberc, plugin, tls
from finis._kube.config import Config
from finis._kube.kubeconfig import AuthProvider, User

# How often files are read again. The kubelet replaces a token two minutes or more before its end.
REREAD = 60.0
# A plugin is run again this long before its credential ends, which is used meanwhile.
_AHEAD = 60.0
# A credential is last used this long before its end, so that it does not expire in flight.
_MARGIN = 2.0

Headers = list[tuple[str, str]]


@dataclass(eq=False, repr=False, slots=True)
class Identity:
    """What one set of credentials adds to a request.

    From `until` it is renewed, and up to `usable` requests need not wait for that. Both are wall
    time: laptops sleep.
    """

    common: Headers
    tls: ssl.SSLContext | None
    until: float
    usable: float = 0
    _lines: dict[tuple[str, str | None], bytes] = field(default_factory=dict)

    def headers(self, accept: str, content_type: str | None) -> bytes:
        """As they are sent."""
        if (lines := self._lines.get((accept, content_type))) is None:
            pairs = [*self.common, ("Accept", accept), ("Content-Type", content_type)]
            text = "".join(f"{name}: {value}\r\n" for name, value in pairs if value)
            lines = self._lines[accept, content_type] = text.encode()
        return lines


class Credentials:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._common = _common_headers(config)
        self._identity: Identity | None = None
        self._material: tuple[bytes, bytes, bytes] | None = None
        self._renewal: asyncio.Task[Identity | ConfigError] | None = None

    async def current(self) -> Identity:
        identity, now = self._identity, time.time()
        if identity is not None and now < identity.until:
            return identity
        if identity is not None and now < identity.usable:
            # A plugin may take longer than a leader can go without renewing its Lease.
            self._renewing()
            return identity
        return await self.renew(identity)

    async def renew(self, stale: Identity | None) -> Identity:
        """What follows `stale`, which is `stale` itself if its sources still say the same."""
        if self._identity is not None and self._identity is not stale:
            return self._identity
        # Callers share one run of a plugin, and its failure too.
        outcome = await asyncio.shield(self._renewing())
        if isinstance(outcome, ConfigError):
            raise outcome
        return outcome

    async def close(self) -> None:
        if self._renewal:
            self._renewal.cancel()
            await asyncio.wait([self._renewal])

    def _renewing(self) -> asyncio.Task[Identity | ConfigError]:
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self._attempt())
        return self._renewal

    async def _attempt(self) -> Identity | ConfigError:
        try:
            self._identity = await self._obtain()
        except ConfigError as error:
            if (old := self._identity) and time.time() < old.usable:
                old.until = (time.time() + old.usable) / 2
            return error
        return self._identity

    async def _obtain(self) -> Identity:
        cluster, user, old = self._config.cluster, self._config.user, self._identity
        if self._config.server.scheme == "http":
            # Like kubectl, send no credentials in the clear.
            return old or Identity(self._common, None, math.inf)
        until = time.time() + REREAD
        provider = None if user.token or user.token_file or user.username else user.auth_provider
        if provider and provider.name == "oidc":
            until = min(until, await _refresh_id_token(provider))
        try:
            authorization = _authorization(user)
            certificate = tls.read(
                "client-certificate", user.client_certificate, user.client_certificate_data
            )
            key = tls.read("client-key", user.client_key, user.client_key_data)
            if not (user.exec and not authorization and not certificate):
                return self._identify(authorization, certificate, key, until)
        except ConfigError:
            if old is None:
                raise
            # Caught in the middle of a rotation; what we hold may well be good still.
            old.until = time.time() + 1
            return old
        kuberc.check_plugin(user.exec.command, self._config.kuberc)
        issued = await plugin.run(user.exec, cluster)
        until = end = math.inf
        if issued.expiration_timestamp:
            # At least a second: a plugin may hand out its cached token to the very end, and
            # clocks differ. The server's 401 has the last word.
            end = issued.expiration_timestamp.timestamp()
            left = end - time.time()
            until = time.time() + max(1.0, left - min(_AHEAD, left / 2))
        identity = self._identify(
            _bearer(issued.token, "the plugin's token") if issued.token else "",
            (issued.client_certificate_data or "").encode(),
            (issued.client_key_data or "").encode(),
            until,
        )
        identity.usable = end - _MARGIN
        return identity

    def _identify(
        self, authorization: str, certificate: bytes, key: bytes, until: float
    ) -> Identity:
        cluster, old = self._config.cluster, self._identity
        material = (tls.authority(cluster), certificate, key)
        headers = self._common + [("Authorization", authorization)] * bool(authorization)
        if old and material == self._material:
            if old.common == headers:
                old.until = until
                return old
            # Connections are pooled by context, so keeping it keeps them.
            context = old.tls
        else:
            verify = not cluster.insecure_skip_tls_verify
            context = tls.context(material[0], verify=verify, certificate=certificate, key=key)
            self._material = material
        return Identity(headers, context, until)


async def _refresh_id_token(provider: AuthProvider) -> float:
    """Renew the id-token if that is due, and return when it will be due next."""
    from finis._kube import oidc  # Few need it, and urllib takes time to import.

    if oidc.expiry(provider.config.get("id-token", "")) - oidc.MARGIN < time.time():
        path, user = provider.origin
        provider.config["id-token"] = await asyncio.to_thread(oidc.refresh, Path(path), user)
    return max(time.time() + 1, oidc.expiry(provider.config["id-token"]) - oidc.MARGIN)


def _authorization(user: User) -> str:
    if user.token_file:
        try:
            token = tls.read("tokenFile", user.token_file).decode("utf-8-sig", "replace")
            return _bearer(token, f"the token in {user.token_file}")
        except ConfigError:
            if not user.token:
                raise
    if user.token:
        return _bearer(user.token, "the token")
    if user.username:
        return "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
    if provider := user.auth_provider:
        if provider.name == "oidc" and (token := provider.config.get("id-token", "")):
            return _bearer(token, "the kubeconfig's id-token")
        raise ConfigError(
            f"the kubeconfig's auth-provider {provider.name!r} is not supported; "
            "use the provider's exec plugin, such as kubelogin or gke-gcloud-auth-plugin"
        )
    return ""


def _bearer(token: str, whose: str) -> str:
    token = token.strip()
    if not token:
        raise ConfigError(f"{whose} is empty")
    if not (token.isascii() and token.isprintable()):
        raise ConfigError(f"{whose} holds a line break or another character that no token has")
    return f"Bearer {token}"


def _common_headers(config: Config) -> Headers:
    user = config.user
    pairs = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    pairs += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        pairs += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    for _, value in pairs:
        if not value.isprintable():
            raise ConfigError(f"cannot impersonate {value!r}: it holds a control character")
    encoding = "identity" if config.cluster.disable_compression else "gzip"
    pairs += [("User-Agent", "finis"), ("Accept-Encoding", encoding)]
    return [(name, value) for name, value in pairs if value]
