"""From a service-account key, or the process's own identity, to access tokens."""

from __future__ import annotations

import asyncio
import functools
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import aiohttp
from yarl import URL

import finis
from finis.controllers.topic._pubsub import PubSubError, exchange

TOKEN_ENDPOINT = "https://oauth2.googleapis.com/token"

_SCOPE = "https://www.googleapis.com/auth/pubsub"
_GRANT = "urn:ietf:params:oauth:grant-type:jwt-bearer"
_RENEW_EARLY_SECONDS = 120
# Loading a key checks its primes, which for a huge one would stall every tenant for minutes.
_MAX_PEM_LENGTH = 3500


def google(module: str = "auth") -> Any:
    """A module of google-auth, which is an extra."""
    try:
        return import_module(f"google.{module}")
    except ImportError:
        raise finis.ConfigError(
            "talking to Pub/Sub needs google-auth: pip install 'finis[topic]'"
        ) from None


@dataclass(frozen=True, slots=True)
class Key:
    """All that is taken from a key file.

    The file is a tenant's. Its other fields, and the other types of credential, can name
    addresses to call, files to read and programs to run, so google-auth never sees it.
    """

    email: str
    project: str | None
    signer: Any = field(repr=False)

    @classmethod
    def parse(cls, content: bytes, source: str) -> Key:
        """Errors name the `source`, and quote nothing of the content."""
        try:
            info = json.loads(content)
        except (ValueError, RecursionError):
            raise finis.ConfigError(f"{source} is not JSON: it must be a key file") from None
        if not isinstance(info, dict) or info.get("type") != "service_account":
            raise finis.ConfigError(f'{source} is no key with "type": "service_account"')
        text = {name: value for name, value in info.items() if value and isinstance(value, str)}
        for required in ("client_email", "private_key"):
            if required not in text:
                raise finis.ConfigError(f"{source} has no {required}")
        if len(text["private_key"]) > _MAX_PEM_LENGTH:
            raise finis.ConfigError(f"{source} has a private_key of over 4096 bits")
        signers = google("auth.crypt").RSASigner
        try:
            signer = signers.from_string(text["private_key"], text.get("private_key_id"))
            signer.sign(b"")
        except Exception:  # Which one depends on the kind of key and on google-auth's version.
            raise finis.ConfigError(f"{source} has a private_key that is no RSA key") from None
        return cls(text["client_email"], text.get("project_id"), signer)


class Tokens:
    """Keeps one token until shortly before it expires. Callers share one renewal."""

    def __init__(self, fetch: Callable[[], Awaitable[tuple[str, float]]]) -> None:
        self._fetch = fetch
        self._token = ""
        self._renew_at = 0.0
        self._lock = asyncio.Lock()

    async def token(self, *, rejected: str | None = None) -> str:
        async with self._lock:
            if self._token in ("", rejected) or time.monotonic() >= self._renew_at:
                self._token, seconds = await self._fetch()
                self._renew_at = time.monotonic() + max(seconds - _RENEW_EARLY_SECONDS, seconds / 2)
            return self._token


async def token_for_key(
    session: aiohttp.ClientSession, endpoint: str, key: Key
) -> tuple[str, float]:
    """A token, and the seconds that it lasts."""
    now = int(time.time())
    claims = {"iss": key.email, "scope": _SCOPE, "aud": TOKEN_ENDPOINT}
    assertion = google("auth.jwt").encode(key.signer, {**claims, "iat": now, "exp": now + 3600})
    what = "get a token for the service-account key"
    form = {"grant_type": _GRANT, "assertion": assertion.decode()}
    code, reply = await exchange(session, "POST", URL(endpoint), what, data=form)
    match code, reply:
        case 200, {"access_token": str(token), "expires_in": int(seconds)}:
            return token, seconds
        case _, {"error": str(error)}:
            raise PubSubError(f"cannot {what}: {error}: {reply.get('error_description', '')}", code)
    raise PubSubError(f"cannot {what}: HTTP {code} from {endpoint}", code)


async def own_token() -> tuple[str, float]:
    """The same from Application Default Credentials, such as Workload Identity."""
    errors = google("auth.exceptions")
    request = functools.partial(google("auth.transport.requests").Request(), timeout=30)

    def fetch() -> str:
        credentials, _ = google().default(scopes=[_SCOPE])
        credentials.refresh(request)
        return str(credentials.token)

    try:
        # A metadata server hands out a cached token, which may have only minutes left.
        return await asyncio.to_thread(fetch), 240
    except errors.GoogleAuthError as error:
        raise PubSubError(f"cannot get a token for this process's own identity: {error}") from None
