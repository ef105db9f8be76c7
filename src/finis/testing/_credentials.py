"""Certificates, kubeconfigs and other files that hold credentials."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from finis.testing._binaries import EXTRA, PlaneError

if TYPE_CHECKING:
    import trustme


def new_authority() -> trustme.CA:
    try:
        import trustme
    except ImportError as error:
        raise PlaneError(f"finis.testing needs trustme: {EXTRA}") from error
    return trustme.CA()


def client_certificate(folder: Path, user: str, group: str) -> tuple[bytes, bytes]:
    """A certificate and its key, from the authority whose files are in `folder`."""
    pems = ((folder / name).read_bytes() for name in ("ca.crt", "ca.key"))
    # Kubernetes reads only the subject, but trustme wants a host name too.
    leaf = (
        new_authority()
        .from_pem(*pems)
        .issue_cert("client.invalid", common_name=user, organization_name=group)
    )
    return leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes()


def write_private(path: Path, data: bytes) -> Path:
    path.touch(mode=0o600)
    path.write_bytes(data)
    return path


def inline(pem: bytes) -> str:
    return base64.b64encode(pem).decode()


def write_kubeconfig(
    path: Path, server: str, ca: bytes, user: Mapping[str, str], namespace: str = "default"
) -> Path:
    cluster = {"server": server, "certificate-authority-data": inline(ca)}
    context = {"cluster": "finis", "user": "finis", "namespace": namespace}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "finis", "cluster": cluster}],
        "users": [{"name": "finis", "user": dict(user)}],
        "contexts": [{"name": "finis", "context": context}],
        "current-context": "finis",
    }
    return write_private(path, json.dumps(config, indent=2).encode())
