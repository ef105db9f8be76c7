"""The `oidc` auth-provider: trading the refresh-token for a new id-token, as kubectl does.

Issuers take a refresh-token once. So the new one goes back into the kubeconfig, under kubectl's
lock, and all of this blocks: in a thread, no cancellation comes between the trade and the write.
"""

from __future__ import annotations

import base64
import http.client
import json
import math
import re
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote_plus, urlencode

import yaml

from finis._base.errors import ConfigError
from finis._kube import tls
from finis._kube.kubeconfig import read_documents

# An id-token is renewed this long before its end, so that it does not expire in flight.
MARGIN = 10.0
_PATIENCE = 30.0


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that only kubectl takes for a number or a boolean: `089`, `1e3`, `y`."""


_Dumper.add_implicit_resolver("!quoted", re.compile("[-+.0-9]|[yYnN]$"), list("-+.0123456789yYnN"))


def expiry(token: str) -> float:
    """When an id-token ends. Of one that does not say, only the server can tell."""
    if not token:
        return 0
    try:
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    except (ValueError, LookupError, TypeError):
        return math.inf


def refresh(path: Path, user: str) -> str:
    """A current id-token for that user of that kubeconfig, which is rewritten if need be."""
    if not path.is_file():
        raise _failed(f"a new one cannot be saved in {path}, which is not a regular file")
    try:
        # Opened first: a refresh-token whose successor cannot be saved is better left unused.
        with _locked(path), path.open("r+b") as file:
            document: Any = next(iter(read_documents(path, "kubeconfig")), {})
            settings = _settings(document, user)
            # Another process may have been first.
            if expiry(settings.get("id-token", "")) - MARGIN < time.time():
                settings.update(_trade(settings))
                # In place, as kubectl does: the file may be a link, a mount, or another user's.
                file.write(yaml.dump(document, Dumper=_Dumper, sort_keys=False, encoding="utf-8"))
                file.truncate()
            return settings["id-token"]
    except OSError as error:
        raise _failed(f"a new one cannot be saved in {path}: {error.strerror}") from None


def _settings(document: Any, user: str) -> dict[str, str]:
    try:
        (entry,) = (entry for entry in document["users"] if entry.get("name") == user)
        settings: dict[str, str] = entry["user"]["auth-provider"]["config"]
    except (ValueError, LookupError, TypeError):
        raise _failed(f"the kubeconfig has no oidc settings for the user {user!r}") from None
    return settings


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock, deadline = Path(f"{path}.lock"), time.monotonic() + _PATIENCE
    while True:
        try:
            lock.touch(0o600, exist_ok=False)
            break
        except FileExistsError:
            if time.monotonic() > deadline:
                raise _failed(f"{lock} exists; remove it if no kubectl or finis runs") from None
            time.sleep(0.1)
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)


def _trade(settings: Mapping[str, str]) -> dict[str, str]:
    for needed in ("refresh-token", "idp-issuer-url", "client-id"):
        if not settings.get(needed):
            raise _failed(f"the kubeconfig has no {needed}; log in again")
    field = "idp-certificate-authority"
    trusted = tls.read(field, settings.get(field, ""), settings.get(f"{field}-data", ""))
    context = tls.context(trusted, verify=True, certificate=b"", key=b"")

    def ask(url: object, form: Mapping[str, str] | None = None, basic: str = "") -> dict[str, Any]:
        if not (isinstance(url, str) and url.startswith(("https://", "http://"))):
            raise ValueError
        request = urllib.request.Request(url, urlencode(form).encode() if form else None)
        if basic:
            request.add_unredirected_header("Authorization", f"Basic {basic}")
        with urllib.request.urlopen(request, timeout=_PATIENCE, context=context) as reply:
            return dict(json.loads(reply.read(1 << 20)))

    issuer = settings["idp-issuer-url"].rstrip("/")
    client, secret = settings["client-id"], settings.get("client-secret", "")
    form = {"grant_type": "refresh_token", "refresh_token": settings["refresh-token"]}
    login = base64.b64encode(f"{quote_plus(client)}:{quote_plus(secret)}".encode()).decode()
    try:
        endpoint = ask(f"{issuer}/.well-known/openid-configuration").get("token_endpoint")
        try:
            reply = ask(endpoint, form, login)
        except HTTPError:
            # Some issuers want the client named in the form, and nothing tells which.
            named = {"client_id": client} | ({"client_secret": secret} if secret else {})
            reply = ask(endpoint, form | named)
    except HTTPError as error:
        raise _failed(f"{issuer} answers HTTP {error.code}; log in again") from None
    except OSError as error:
        raise _failed(f"cannot reach {issuer}: {getattr(error, 'reason', error)}") from None
    except (ValueError, TypeError, http.client.HTTPException):
        raise _failed(f"{issuer} does not answer as an OpenID Connect issuer does") from None
    tokens = {"id-token": reply.get("id_token"), "refresh-token": reply.get("refresh_token")}
    if not (tokens["id-token"] and isinstance(tokens["id-token"], str)):
        raise _failed(f"{issuer} gave no new one; log in again with the scope openid")
    return {name: token for name, token in tokens.items() if token and isinstance(token, str)}


def _failed(why: str) -> ConfigError:
    return ConfigError(f"the kubeconfig's id-token has expired, and {why}")
