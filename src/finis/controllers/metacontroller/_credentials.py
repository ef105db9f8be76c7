"""TLS and the Authorization header for a webhook, following the Secrets that they come from."""

from __future__ import annotations

import asyncio
import base64
import logging
import os
import ssl
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import finis
from finis.controllers.metacontroller._rights import read
from finis.controllers.metacontroller._spec import Access, ObjectRef
from finis.kinds import ConfigMap, Secret

_log = logging.getLogger("finis")
# Read on use rather than watched: a watch would need the right to list every Secret.
_FRESH_SECONDS = 30
_FRESH_SECONDS_AFTER_FAILURE = 1


class _Pem(NamedTuple):
    bundle: bytes | None = None
    certificate: bytes | None = None
    key: bytes | None = None


class Loaded(NamedTuple):
    tls: ssl.SSLContext | None
    authorization: str | None


class Credentials:
    def __init__(self, access: Access, *, secure: bool) -> None:
        _check(access)
        self._access = access
        self._secure = secure
        self._lock = asyncio.Lock()
        self._pem = _Pem()
        self._loaded: Loaded | None = None
        self._read_at = 0.0
        self._lifetime = _FRESH_SECONDS

    def invalidate(self) -> None:
        """A call failed, perhaps because these were rotated."""
        self._lifetime = _FRESH_SECONDS_AFTER_FAILURE

    async def get(self, kube: finis.Client) -> Loaded:
        async with self._lock:
            if self._loaded and time.monotonic() - self._read_at < self._lifetime:
                return self._loaded
            try:
                self._loaded = await self._load(kube)
            except finis.Error as error:
                if self._loaded is None:
                    raise
                # An uninstall often deletes the Secret before the parents that need finalizing.
                _log.warning("a hook keeps the credentials that it had: %s", error)
            self._read_at, self._lifetime = time.monotonic(), _FRESH_SECONDS
            return self._loaded

    async def _load(self, kube: finis.Client) -> Loaded:
        pem, header = await _read_pem(kube, self._access), await _read_header(kube, self._access)
        # The same context keeps the same connections.
        tls = self._loaded.tls if self._loaded and pem == self._pem else None
        if tls is None and (self._secure or pem != _Pem()):
            tls = _context(pem)
        self._pem = pem
        return Loaded(tls, header)


def _check(access: Access) -> None:
    if bundle := access.ca_bundle:
        sources = (bundle.inline, bundle.secret_ref, bundle.config_map_ref)
        if sum(source is not None for source in sources) != 1:
            raise finis.InputError("caBundle needs exactly one of inline, secretRef, configMapRef")
    if access.authorization and access.basic_auth:
        raise finis.InputError("authorization and basicAuth exclude each other: keep one")
    if access.authorization and access.authorization.type.strip().lower() == "basic":
        raise finis.InputError("authorization.type cannot be Basic: use basicAuth")


async def _read_pem(kube: finis.Client, access: Access) -> _Pem:
    bundle = certificate = key = None
    if source := access.ca_bundle:
        if ref := source.secret_ref or source.config_map_ref:
            (bundle,) = await _values(
                kube, Secret if source.secret_ref else ConfigMap, ref, ref.key
            )
        else:
            bundle = (source.inline or "").encode()
    if client := access.client_tls:
        keys = client.cert_key, client.private_key_key
        certificate, key = await _values(kube, Secret, client.secret_ref, *keys)
    return _Pem(bundle, certificate, key)


async def _read_header(kube: finis.Client, access: Access) -> str | None:
    if basic := access.basic_auth:
        keys = basic.username_key, basic.password_key
        user, password = (v.strip() for v in await _values(kube, Secret, basic.secret_ref, *keys))
        if b":" in user:
            raise finis.Error(f"the user name in {_named(Secret, basic.secret_ref)} has a colon")
        return f"Basic {base64.b64encode(user + b':' + password).decode()}"
    if token := access.authorization:
        (value,) = await _values(kube, Secret, token.secret_ref, token.secret_ref.key)
        header = f"{token.type.strip() or 'Bearer'} {value.strip().decode('latin-1')}"
        if not (value.strip() and header.isascii() and header.isprintable()):
            where = _named(Secret, token.secret_ref)
            raise finis.Error(f"the token in {where} must be one line of ASCII text")
        return header
    return None


async def _values(kube: finis.Client, kind: finis.Kind, ref: ObjectRef, *keys: str) -> list[bytes]:
    source = await read(kube, kind, ref.namespace, ref.name)
    if source is None:
        raise finis.Error(f"{_named(kind, ref)} is not found")
    encoded = source.get("data" if kind == Secret else "binaryData") or {}
    data = {key: base64.b64decode(value or "") for key, value in encoded.items()}
    if kind == ConfigMap:
        data |= {key: value.encode() for key, value in (source.get("data") or {}).items()}
    for key in keys:
        if key not in data:
            raise finis.Error(f"{_named(kind, ref)} has no key {key!r}")
    return [data[key] for key in keys]


def _named(kind: finis.Kind, ref: ObjectRef) -> str:
    return f"{kind.kind} {ref.namespace}/{ref.name}"


def _context(pem: _Pem) -> ssl.SSLContext:
    # Not create_default_context: from Python 3.13 that refuses certificates which Go accepts.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version = ssl.TLSVersion.TLSv1_2
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        if pem.bundle is None:
            tls.load_default_certs()
        else:
            tls.load_verify_locations(cadata=pem.bundle.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise finis.Error("the caBundle holds no certificate in PEM form") from None
    if pem.certificate is not None and pem.key is not None:
        try:
            with _as_file(pem.certificate) as certificate, _as_file(pem.key) as key:
                # With no password given, OpenSSL would prompt for that of an encrypted key.
                tls.load_cert_chain(certificate, key, password=b"")
        except ssl.SSLError:
            problem = "clientTLS needs a certificate and its own key, as unencrypted PEM"
            raise finis.Error(problem) from None
    return tls


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """The ssl module reads keys only from files, and a Pod may have nowhere to write one."""
    memfd = getattr(os, "memfd_create", None)
    with os.fdopen(memfd("pem"), "w+b") if memfd else tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"
