"""Which cluster to talk to, and as whom."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from yarl import URL

from finis._base.errors import ConfigError
from finis._kube.kubeconfig import Cluster, Context, Kubeconfig, User, merge
from finis._kube.overrides import Overrides

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

KubeconfigPath = str | os.PathLike[str]
T = TypeVar("T")


class Config(msgspec.Struct, frozen=True):
    server: URL
    cluster: Cluster
    user: User
    namespace: str
    # The options that make a suggested command reach the same cluster as the same user.
    flags: tuple[str, ...] = ()
    kuberc: str = ""


def load(
    kubeconfig: KubeconfigPath | None = None,
    context: str | None = None,
    overrides: Overrides | None = None,
) -> Config:
    """From the given file, else KUBECONFIG, else ~/.kube/config, else the Pod that we run in."""
    overrides = overrides or Overrides()
    sought, found = _files(kubeconfig)
    merged = merge(found)
    where = ", ".join(map(str, found or sought))
    if context and not found:
        raise ConfigError(f"cannot use context {context!r}: there is no kubeconfig at {where}")
    name = context or merged.current_context
    if name or overrides.server or overrides.cluster:
        cluster, user, namespace, whose = _select(merged, name, overrides, where)
    elif merged.contexts:
        raise ConfigError(
            f"kubeconfig {where} has no current-context; choose one with --context: "
            + _names(merged.contexts)
        )
    # A file or a user that was asked for by name never gives way to the Pod's account.
    elif not kubeconfig and not overrides.user and (server := _pod_server()):
        cluster = Cluster(server, certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"))
        user = User(token_file=str(SERVICE_ACCOUNT / "token"))
        namespace, whose = "", "KUBERNETES_SERVICE_HOST and _PORT"
    elif found:
        raise ConfigError(f"kubeconfig {where} defines no context, so it names no cluster")
    else:
        raise ConfigError(
            f"there is no kubeconfig at {where}, and this is not a Pod with a service account; "
            "set KUBECONFIG or pass --kubeconfig"
        )
    _override_cluster(cluster, overrides)
    _override_user(user, overrides)
    url = _server(cluster, user, "--server" if overrides.server else whose)
    given = {"kubeconfig": kubeconfig and os.fspath(kubeconfig), "context": context}
    flags = [f"--{flag}={value}" for flag, value in given.items() if value]
    # As parsed, since the text may hold a password.
    flags += overrides._replace(server=overrides.server and str(url)).flags()
    return Config(url, cluster, user, namespace or _pod_namespace(), tuple(flags), overrides.kuberc)


def context_names(kubeconfig: KubeconfigPath | None = None) -> list[str]:
    """The contexts in the files that `load` would read."""
    return sorted(merge(_files(kubeconfig)[1]).contexts)


def _override_cluster(cluster: Cluster, given: Overrides) -> None:
    if given.server or given.tls_server_name:
        cluster.server = given.server or cluster.server
        cluster.tls_server_name = given.tls_server_name
    if given.certificate_authority or given.insecure_skip_tls_verify:
        cluster.certificate_authority = given.certificate_authority
        cluster.certificate_authority_data = ""
        cluster.insecure_skip_tls_verify = given.insecure_skip_tls_verify
    cluster.disable_compression |= given.disable_compression


def _override_user(user: User, given: Overrides) -> None:
    if given.token or given.username:
        user.token, user.token_file, user.auth_provider = given.token, "", None
    user.username = given.username or user.username
    user.password = given.password or user.password
    if given.client_certificate:
        user.client_certificate, user.client_certificate_data = given.client_certificate, ""
    if given.client_key:
        user.client_key, user.client_key_data = given.client_key, ""
    user.as_user = given.as_user or user.as_user
    user.as_uid = given.as_uid or user.as_uid
    user.as_groups = list(given.as_groups) or user.as_groups
    extra: dict[str, list[str]] = {}
    for pair in given.as_user_extra:
        key, sign, value = pair.partition("=")
        if not (key and sign):
            raise ConfigError(f"--as-user-extra takes KEY=VALUE, not {pair!r}")
        extra.setdefault(key, []).append(value)
    user.as_user_extra |= extra
    if not user.as_user and (user.as_groups or user.as_uid or user.as_user_extra):
        raise ConfigError("impersonating a group, a UID or extras needs a user too; add --as")


def _files(kubeconfig: KubeconfigPath | None) -> tuple[list[Path], list[Path]]:
    """Where to look, and which of those to read. A file asked for by name has to exist."""
    # os.path, since pathlib raises without a home folder, or on one that may not be searched.
    listed = [Path(path) for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    one = [Path(os.path.expanduser(kubeconfig or "~/.kube/config"))]  # noqa: PTH111
    if kubeconfig:
        return one, one
    return listed or one, [path for path in listed or one if os.path.exists(path)]  # noqa: PTH110


def _select(
    merged: Kubeconfig, name: str, given: Overrides, where: str
) -> tuple[Cluster, User, str, str]:
    """The cluster, the user, the namespace, and what to call the cluster in an error."""

    def pick(section: str, wanted: str, known: Mapping[str, T], blank: T | None) -> T:
        if (entry := known.get(wanted, None if wanted else blank)) is None:
            raise ConfigError(
                f"kubeconfig {where} has no {section} named {wanted!r}; it has: {_names(known)}"
            )
        return entry

    context = pick("context", name, merged.contexts, Context())
    cluster = given.cluster or context.cluster
    return (
        pick("cluster", cluster, merged.clusters, Cluster() if given.server else None),
        pick("user", given.user or context.user, merged.users, User()),
        context.namespace,
        f"cluster {cluster!r} in kubeconfig {where}",
    )


def _server(cluster: Cluster, user: User, whose: str) -> URL:
    secure = (
        cluster.certificate_authority
        or cluster.certificate_authority_data
        or cluster.insecure_skip_tls_verify
        or user.client_certificate
        or user.client_certificate_data
    )
    text = cluster.server.strip()
    if not text:
        raise ConfigError(f"{whose} has no server")
    try:
        url = URL(text if "://" in text else f"{'https' if secure else 'http'}://{text}")
        if url.scheme in ("http", "https") and url.host and url.port and " " not in text:
            return url.with_user(None).with_query(None).with_fragment(None)
    except ValueError:
        pass
    raise ConfigError(f"the server of {whose} is not a URL such as https://host:6443")


def _pod_server() -> str:
    """The API server's URL, if this is a Pod with a service account."""
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT")
    if not (host and port and os.path.isfile(SERVICE_ACCOUNT / "token")):  # noqa: PTH113
        return ""
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"


def _pod_namespace() -> str:
    """For a context that names no namespace. In a Pod, kubectl takes the Pod's for any cluster."""
    namespace = ""
    if _pod_server():
        with suppress(OSError):
            file = SERVICE_ACCOUNT / "namespace"
            namespace = os.environ.get("POD_NAMESPACE") or file.read_text().strip()
    return namespace or "default"


def _names(entries: Mapping[str, object]) -> str:
    return ", ".join(map(repr, sorted(entries))) or "none"
