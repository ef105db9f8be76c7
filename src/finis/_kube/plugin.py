"""Exec credential plugins, such as `aws eks get-token` and `kubelogin`."""

from __future__ import annotations

import asyncio
import base64
import os
from datetime import datetime
from subprocess import DEVNULL, PIPE
from typing import Any

import msgspec

from finis._base.errors import ConfigError
from finis._base.yaml import as_utf8
from finis._kube import tls
from finis._kube.kubeconfig import Cluster, Exec
from finis._kube.subprocesses import kill

_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
# Long enough for a login in a browser; without a limit, a hung plugin would stall every request.
PATIENCE = 300.0


class Issued(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None

    def __repr__(self) -> str:
        return "<Issued>"


class _Reply(msgspec.Struct, rename="camel"):
    api_version: str = ""
    status: Issued | None = None


async def run(plugin: Exec, cluster: Cluster) -> Issued:
    def failed(why: str) -> ConfigError:
        return ConfigError(f"cannot get credentials from the plugin {plugin.command!r}: {why}")

    if plugin.api_version not in _VERSIONS:
        raise failed(f"its apiVersion is {plugin.api_version!r}; set it to {_VERSIONS[0]}")
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise failed("its interactiveMode is Always, and standard input is not a terminal")
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _describe(cluster)
    info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    try:
        # Standard error stays the user's: that is where a plugin asks them to log in.
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args,
            stdin=None if interactive else DEVNULL,
            stdout=PIPE,
            env=os.environ
            | {variable.name: variable.value for variable in plugin.env}
            | {"KUBERNETES_EXEC_INFO": msgspec.json.encode(info).decode()},
        )
    except FileNotFoundError:
        raise failed(f"it is not installed. {plugin.install_hint}".strip()) from None
    except (OSError, ValueError) as error:
        raise failed(f"it does not start: {error}") from None
    try:
        async with asyncio.timeout(PATIENCE):
            output, _ = await process.communicate()
    except TimeoutError:
        raise failed(f"it gave no answer in {PATIENCE:g} s") from None
    finally:
        await kill(process)
    if process.returncode:
        raise failed(f"it ended with exit code {process.returncode}; see its own messages")
    try:
        reply = msgspec.json.decode(as_utf8(output), type=_Reply)
    except ValueError:
        raise failed("its output is not an ExecCredential in JSON") from None
    if reply.api_version != plugin.api_version:
        raise failed(f"it speaks {reply.api_version!r}, and the kubeconfig {plugin.api_version!r}")
    if not (reply.status and (reply.status.token or reply.status.client_certificate_data)):
        raise failed("it gave neither a token nor a certificate")
    return reply.status


def _describe(cluster: Cluster) -> dict[str, Any]:
    extensions = {entry.name: entry.extension for entry in cluster.extensions}
    fields = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(tls.authority(cluster)).decode(),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
        "config": extensions.get("client.authentication.k8s.io/exec"),
    }
    return {name: value for name, value in fields.items() if value}
