"""Where Google is, and the connection to it."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

import finis
from finis.controllers.topic._credentials import (
    TOKEN_ENDPOINT,
    Key,
    Tokens,
    own_token,
    token_for_key,
)
from finis.controllers.topic._pubsub import PubSub

PUBSUB_ENDPOINT = "https://pubsub.googleapis.com"

_KEYS_KEPT = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoints:
    """Google's addresses. With `emulator_host`, as `host:port`, no credentials are loaded."""

    pubsub: str = PUBSUB_ENDPOINT
    token: str = TOKEN_ENDPOINT
    emulator_host: str | None = None

    def __post_init__(self) -> None:
        host = self.emulator_host
        if host and not (re.fullmatch(r"[^/]+:\d+", host) and _is_url(f"http://{host}")):
            raise finis.InputError(f"the emulator's address is {host!r}; write it as host:port")
        for url in (self.pubsub, self.token):
            if not _is_url(url):
                raise finis.InputError(f"{url!r} is no endpoint, such as {PUBSUB_ENDPOINT}")


def environment(endpoints: Endpoints) -> dict[str, str]:
    """The variables that tell a Job or a publisher these addresses."""
    if endpoints.emulator_host:
        return {"PUBSUB_EMULATOR_HOST": endpoints.emulator_host}
    variables = {"PUBSUB_ENDPOINT": endpoints.pubsub, "PUBSUB_TOKEN_ENDPOINT": endpoints.token}
    return {k: v for k, v in variables.items() if v not in (PUBSUB_ENDPOINT, TOKEN_ENDPOINT)}


def _is_url(text: str) -> bool:
    try:
        return bool(re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", text)) and urlsplit(text).port != 0
    except ValueError:
        return False


class Access(NamedTuple):
    pubsub: PubSub
    # The project that the key belongs to, where there is a key.
    project: str | None = None


class Google:
    """Hands out Pub/Sub clients, which share one session and keep their tokens."""

    def __init__(self, session: aiohttp.ClientSession, endpoints: Endpoints) -> None:
        self._session = session
        self._endpoints = endpoints
        self._own = Tokens(own_token)
        # By the file's whole content: anyone can write another tenant's client_email into theirs.
        self.with_key = functools.lru_cache(_KEYS_KEPT)(self._with_key)

    def without_key(self) -> Access:
        """The emulator if there is one, else Pub/Sub under this process's own identity."""
        if host := self._endpoints.emulator_host:
            return Access(PubSub(self._session, f"http://{host}", None))
        return Access(PubSub(self._session, self._endpoints.pubsub, self._own))

    def _with_key(self, content: bytes, source: str) -> Access:
        key = Key.parse(content, source)
        tokens = Tokens(functools.partial(token_for_key, self._session, self._endpoints.token, key))
        return Access(PubSub(self._session, self._endpoints.pubsub, tokens), key.project)
