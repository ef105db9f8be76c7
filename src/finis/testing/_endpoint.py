"""Blocking requests to one server of a control plane, from any thread."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finis._base.errors import ApiError
from finis.testing._binaries import EXTRA, PlaneError


class Endpoint:
    """It keeps its connections: tests poll, and a handshake costs several times a request's CPU.

    Without a `token` it shows the plane's own certificate, which etcd asks for.
    """

    def __init__(self, folder: Path, port: int, token: str | None = None) -> None:
        try:
            import urllib3
        except ImportError as error:
            raise PlaneError(f"finis.testing needs urllib3: {EXTRA}") from error
        self.port = port
        self._fault = urllib3.exceptions.HTTPError
        self._headers = {"User-Agent": "finis-plane"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._pool = urllib3.HTTPSConnectionPool(
            "127.0.0.1",
            port,
            timeout=90,
            maxsize=64,
            retries=False,
            ca_certs=str(folder / "ca.crt"),
            cert_file=None if token else str(folder / "server.crt"),
            key_file=None if token else str(folder / "server.key"),
        )

    def close(self) -> None:
        self._pool.close()

    def send(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        """The reply's JSON or text. Raises `ApiError` for a refusal, `OSError` for no answer."""
        try:
            response = self._pool.urlopen(
                method,
                path,
                None if body is None else json.dumps(body),
                {**self._headers, **(headers or {})},
                redirect=False,
            )
        except self._fault as error:
            cause = error.__cause__
            raise cause if isinstance(cause, OSError) else ConnectionError(error) from None
        text = response.data.decode()
        reply = json.loads(text) if "json" in response.headers.get("Content-Type", "") else text
        if response.status >= 400:
            status = reply if isinstance(reply, dict) else {"message": text}
            raise ApiError(
                f"{method} {path}",
                code=response.status,
                reason=status.get("reason", ""),
                message=status.get("message", ""),
            )
        return reply
