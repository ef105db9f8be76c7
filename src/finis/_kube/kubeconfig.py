"""Kubeconfig files: their shape, and reading and merging them as kubectl does."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from yaml import YAMLError

from finis._base import yaml
from finis._base.errors import ConfigError

MOST_BYTES = 16 << 20
_MOST_VALUES = 500_000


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
    # Where new tokens are saved: the file, and the user's name in it. Set on reading, never read.
    origin: tuple[str, str] = ("", "")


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


class Kubeconfig(msgspec.Struct):
    current_context: str = ""
    clusters: dict[str, Cluster] = {}
    users: dict[str, User] = {}
    contexts: dict[str, Context] = {}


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


def read_documents(path: Path, what: str) -> list[Any]:
    """The documents of a YAML or JSON file of settings, without what is null."""
    # Always `from None`: the errors of parsers quote the file, tokens and all.
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) <= MOST_BYTES:
            return list(_without_nulls(_parse(data)))
        why = f"it is over {MOST_BYTES >> 20} MiB, which is too large for one"
    except OSError as error:
        why = str(error.strerror)
    except YAMLError as error:
        why = yaml.problem(error) + yaml.spacing_hint(data)
    except RecursionError:
        why = "it is nested too deeply"
    except (ValueError, LookupError, AttributeError):  # What PyYAML's constructors let through.
        why = "a value does not fit its YAML type"
    raise ConfigError(f"cannot read {what} {path}: {why}") from None


def _read(path: Path) -> _File:
    def broken(why: object) -> ConfigError:
        return ConfigError(f"cannot read kubeconfig {path}: {why}")

    try:
        # Like kubectl, take the first document.
        file = msgspec.convert(next(iter(read_documents(path, "kubeconfig")), {}), _File)
    except msgspec.ValidationError as error:
        raise broken(f"it is not shaped like one: {error}") from None
    if file.kind != "Config":
        raise broken(f"its kind is {file.kind!r}, not 'Config'")
    for section in ("clusters", "users", "contexts"):
        names = Counter(entry.name for entry in getattr(file, section))
        if twice := next((name for name in names if names[name] > 1), None):
            raise broken(f"two of its {section} are named {twice!r}; rename or remove one")
    _anchor(file, path.absolute())
    return file


def _parse(data: bytes) -> list[Any]:
    # JSON first: YAML forbids the tabs that may indent it. Its punctuation bounds its values.
    if data.count(b",") + data.count(b"[") + data.count(b"{") <= _MOST_VALUES:
        with suppress(ValueError):
            return [json.loads(yaml.as_utf8(data))]
    return yaml.load_all(data, most=_MOST_VALUES)


def _without_nulls(value: Any) -> Any:
    """kubectl writes `env: null` and `users: null`, and reads them as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value if item is not None]
    return value


def _anchor(file: _File, origin: Path) -> None:
    """Make paths relative to the file that names them."""

    def absolute(path: str) -> str:
        return str(origin.parent / path) if path else ""

    for entry in file.clusters:
        entry.cluster.certificate_authority = absolute(entry.cluster.certificate_authority)
    for name, user in ((entry.name, entry.user) for entry in file.users):
        if user.auth_provider:
            user.auth_provider.origin = (str(origin), name)
        user.token_file = absolute(user.token_file)
        user.client_certificate = absolute(user.client_certificate)
        user.client_key = absolute(user.client_key)
        # A bare command is looked up in PATH.
        if user.exec and Path(user.exec.command).name != user.exec.command:
            user.exec.command = absolute(user.exec.command)
