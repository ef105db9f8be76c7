"""Kubeconfig files: their shape, and reading and merging them as kubectl does."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from yaml import YAMLError

from finis._base import yaml
from finis._base.errors import ConfigError


class _Entry(msgspec.Struct, rename="kebab"):
    def __repr__(self) -> str:
        # Tracebacks that show local variables must not show tokens.
        return f"<{type(self).__name__}>"


class Extension(_Entry):
    name: str = ""
    extension: Any = None


class Cluster(_Entry):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[Extension] = []


class Variable(_Entry):
    name: str
    value: str = ""


class Exec(_Entry, rename="camel"):
    command: str = ""
    api_version: str = ""
    args: list[str] = []
    env: list[Variable] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = "IfAvailable"


class AuthProvider(_Entry):
    name: str = ""
    config: dict[str, str] = {}


class User(_Entry):
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    username: str = ""
    password: str = ""
    exec: Exec | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class Context(_Entry):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _Named(_Entry):
    name: str = ""
    cluster: Cluster = msgspec.field(default_factory=Cluster)
    user: User = msgspec.field(default_factory=User)
    context: Context = msgspec.field(default_factory=Context)


class _File(_Entry):
    kind: str = "Config"
    current_context: str = ""
    clusters: list[_Named] = []
    users: list[_Named] = []
    contexts: list[_Named] = []


@dataclass
class Kubeconfig:
    current_context: str = ""
    clusters: dict[str, Cluster] = field(default_factory=dict)
    users: dict[str, User] = field(default_factory=dict)
    contexts: dict[str, Context] = field(default_factory=dict)


def merge(paths: Sequence[Path]) -> Kubeconfig:
    """The first file to set a value, or to define a name, wins."""
    merged = Kubeconfig()
    for path in paths:
        file = _read(path)
        merged.current_context = merged.current_context or file.current_context
        for entry in file.clusters:
            merged.clusters.setdefault(entry.name, entry.cluster)
        for entry in file.users:
            merged.users.setdefault(entry.name, entry.user)
        for entry in file.contexts:
            merged.contexts.setdefault(entry.name, entry.context)
    return merged


def _read(path: Path) -> _File:
    def broken(why: object) -> ConfigError:
        return ConfigError(f"cannot read kubeconfig {path}: {why}")

    # Always `from None`: the errors of parsers quote the file, tokens and all.
    try:
        file = msgspec.convert(_without_nulls(_parse(path.read_bytes())), _File)
    except OSError as error:
        raise broken(error.strerror) from None
    except YAMLError as error:
        raise broken(yaml.problem(error)) from None
    except msgspec.ValidationError as error:
        raise broken(f"it is not shaped like one: {error}") from None
    except RecursionError:
        raise broken("it is nested too deeply") from None
    except (ValueError, LookupError, AttributeError):  # What PyYAML's constructors let through.
        raise broken("a value does not fit its YAML type") from None
    if file.kind != "Config":
        raise broken(f"its kind is {file.kind!r}, not 'Config'")
    for section in ("clusters", "users", "contexts"):
        names = [entry.name for entry in getattr(file, section)]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise broken(f"two of its {section} are named {twice!r}; rename or remove one")
    _anchor(file, path.absolute().parent)
    return file


def _parse(data: bytes) -> Any:
    # JSON first: YAML forbids the tabs that may indent it.
    with suppress(ValueError):
        return json.loads(data)
    # Like kubectl, take the first document.
    return next((document for document in yaml.load_all(data) if document is not None), {})


def _without_nulls(value: Any) -> Any:
    """kubectl writes `env: null` and `users: null`, and reads them as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value if item is not None]
    return value


def _anchor(file: _File, folder: Path) -> None:
    """Make paths relative to the file that names them."""

    def absolute(path: str) -> str:
        return str(folder / path) if path else ""

    for entry in file.clusters:
        entry.cluster.certificate_authority = absolute(entry.cluster.certificate_authority)
    for user in (entry.user for entry in file.users):
        user.token_file = absolute(user.token_file)
        user.client_certificate = absolute(user.client_certificate)
        user.client_key = absolute(user.client_key)
        # A bare command is looked up in PATH.
        if user.exec and Path(user.exec.command).name != user.exec.command:
            user.exec.command = absolute(user.exec.command)
