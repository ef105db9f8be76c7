"""Write kubeconfigs and other files that hold credentials."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from pathlib import Path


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
