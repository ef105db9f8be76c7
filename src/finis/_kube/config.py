"""Which cluster to talk to, and as whom."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from yarl import URL

from finis._base.errors import ConfigError
from finis._kube.kubeconfig import Cluster, Kubeconfig, User, merge

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

KubeconfigPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Config:
    server: URL
    cluster: Cluster
    user: User
    namespace: str


def load(kubeconfig: KubeconfigPath | None = None, context: str | None = None) -> Config:
    """From the given file, else KUBECONFIG, else ~/.kube/config, else the Pod that we run in."""
    sought, found = _files(kubeconfig)
    merged = merge(found)
    where = ", ".join(map(str, found or sought))
    if context or merged.current_context:
        if not found:
            raise ConfigError(f"cannot use context {context!r}: there is no kubeconfig at {where}")
        return _select(merged, context or merged.current_context, where)
    if merged.contexts:
        raise ConfigError(
            f"kubeconfig {where} has no current-context; choose one with --context: "
            + _names(merged.contexts)
        )
    # A file that was asked for by name never gives way to another cluster.
    if not kubeconfig and (config := _in_cluster()):
        return config
    if found:
        raise ConfigError(f"kubeconfig {where} defines no context, so it names no cluster")
    raise ConfigError(
        f"there is no kubeconfig at {where}, and this is not a Pod with a service account; "
        "set KUBECONFIG or pass --kubeconfig"
    )


def context_names(kubeconfig: KubeconfigPath | None = None) -> list[str]:
    """The contexts in the files that `load` would read."""
    return sorted(merge(_files(kubeconfig)[1]).contexts)


def impersonate(user: User, as_user: str | None, as_groups: Sequence[str]) -> None:
    """Let the caller's choice replace the kubeconfig's."""
    if as_user:
        user.as_user = as_user
    if as_groups:
        user.as_groups = list(as_groups)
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


def _select(merged: Kubeconfig, name: str, where: str) -> Config:
    def missing(section: str, wanted: str, known: Mapping[str, object]) -> ConfigError:
        return ConfigError(
            f"kubeconfig {where} has no {section} named {wanted!r}; it has: {_names(known)}"
        )

    if (context := merged.contexts.get(name)) is None:
        raise missing("context", name, merged.contexts)
    if (cluster := merged.clusters.get(context.cluster)) is None:
        raise missing("cluster", context.cluster, merged.clusters)
    if (user := merged.users.get(context.user) if context.user else User()) is None:
        raise missing("user", context.user, merged.users)
    secure = bool(
        cluster.certificate_authority
        or cluster.certificate_authority_data
        or cluster.insecure_skip_tls_verify
        or user.client_certificate
        or user.client_certificate_data
    )
    server = _server(cluster.server, secure, f"cluster {context.cluster!r} in kubeconfig {where}")
    return Config(server, cluster, user, context.namespace or "default")


def _server(text: str, secure: bool, whose: str) -> URL:
    text = text.strip()
    if not text:
        raise ConfigError(f"{whose} has no server")
    try:
        url = URL(text if "://" in text else f"{'https' if secure else 'http'}://{text}")
        if url.scheme in ("http", "https") and url.host and url.port and " " not in text:
            return url.with_user(None).with_query(None).with_fragment(None)
    except ValueError:
        pass
    raise ConfigError(f"the server of {whose} is not a URL such as https://host:6443")


def _in_cluster() -> Config | None:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT")
    token = SERVICE_ACCOUNT / "token"
    if not (host and port and token.exists()):
        return None
    cluster = Cluster(
        server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"),
    )
    namespace = os.environ.get("POD_NAMESPACE")
    if not namespace and (file := SERVICE_ACCOUNT / "namespace").exists():
        namespace = file.read_text().strip()
    server = _server(cluster.server, True, "KUBERNETES_SERVICE_HOST and _PORT")
    return Config(server, cluster, User(token_file=str(token)), namespace or "default")


def _names(entries: Mapping[str, object]) -> str:
    return ", ".join(map(repr, sorted(entries))) or "none"
