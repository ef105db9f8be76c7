"""Which credential plugins may run, by the policy in kubectl's preferences."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Literal

import msgspec

from finis._base.errors import ConfigError
from finis._kube.kubeconfig import read_documents


class _Allowed(msgspec.Struct):
    # kubectl 1.35 calls it `name`, and later versions `command`.
    name: str = ""
    command: str = ""


class _Preference(msgspec.Struct, rename="camel"):
    credential_plugin_policy: Literal["", "AllowAll", "DenyAll", "Allowlist"] = ""
    credential_plugin_allowlist: list[_Allowed] | None = None


def check_plugin(command: str, kuberc: str) -> None:
    """Raise `ConfigError` if the policy forbids `command`, or cannot be read."""
    given = kuberc or os.environ.get("KUBERC")
    if os.environ.get("KUBERC") == "off" or os.environ.get("KUBECTL_KUBERC") == "false":
        given = kuberc
        if not given:
            return
    # os.path, since pathlib raises without a home folder, or on one that may not be searched.
    path = Path(os.path.expanduser(given or "~/.kube/kuberc"))  # noqa: PTH111
    if not given and not os.path.exists(path):  # noqa: PTH110
        return
    for document in read_documents(path, "kuberc"):
        try:
            preference = msgspec.convert(document, _Preference)
        except msgspec.ValidationError as error:
            raise ConfigError(f"cannot read kuberc {path}: {error}") from None
        if why := _objection(preference, command):
            raise ConfigError(f"kuberc {path} does not let the plugin {command!r} run: {why}")


def _objection(preference: _Preference, command: str) -> str:
    policy, allowlist = preference.credential_plugin_policy, preference.credential_plugin_allowlist
    if policy == "DenyAll":
        return "its credentialPluginPolicy is DenyAll"
    if policy != "Allowlist":
        return "it has an allowlist, and its policy is not Allowlist" if allowlist else ""
    allowed = {
        _resolved(name) for entry in allowlist or () if (name := entry.command or entry.name)
    }
    return "" if _resolved(command) in allowed else "it is not on the credentialPluginAllowlist"


def _resolved(command: str) -> str:
    # Links are not followed: one program may be many under different names.
    return os.path.normpath(shutil.which(command) or command)
