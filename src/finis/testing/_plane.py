"""A real Kubernetes control plane on loopback."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from finis._base.errors import ApiError
from finis.testing import _servers
from finis.testing._binaries import PlaneError, find_binaries, find_etcd, wanted_version
from finis.testing._credentials import (
    client_certificate,
    inline,
    new_authority,
    write_kubeconfig,
    write_private,
)
from finis.testing._endpoint import Endpoint
from finis.testing._processes import ProcessGroup

_START_SECONDS = 240
STATE_FILE = "plane.json"


class ControlPlane:
    """etcd, kube-apiserver and kube-controller-manager, with TLS and RBAC. There is no kubelet.

        with ControlPlane() as plane:
            plane.kubectl("get", "namespaces")

    `version` is `"1.29"` to `"1.34"`, by default FINIS_PLANE_VERSION or the newest. `directory`,
    new or empty, gets the credentials, data and logs, and is kept; by default a temporary one is
    used and removed. `audit=True` records requests for `audit_events`.

    Raises `PlaneError` if the programs cannot be installed or started.
    """

    directory: Path
    kubeconfig: Path
    """An administrator's kubeconfig."""
    server: str
    """The API server's URL."""
    token: str
    """The administrator's bearer token."""
    ca_file: Path
    binaries: Path
    """The folder that holds kubectl and the servers."""

    def __init__(
        self,
        version: str | None = None,
        *,
        directory: str | os.PathLike[str] | None = None,
        audit: bool = False,
        api_server_flags: Sequence[str] = (),
    ) -> None:
        self._version = wanted_version(version)
        self._kept = None if directory is None else Path(directory).absolute()
        self._audit = audit
        self._flags = list(api_server_flags)
        self._stack = contextlib.ExitStack()
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    @classmethod
    def _attach(cls, directory: str | os.PathLike[str]) -> Self:
        """Use a plane that another process runs, as `finis plane up` does. It is never stopped."""
        plane = cls()
        try:
            plane._load(Path(directory).absolute())
            plane.request("GET", "/readyz")
        except (OSError, ValueError, ApiError) as error:
            raise PlaneError(
                f"no control plane runs in {directory}: {error}. Start one with `finis plane up`"
            ) from error
        return plane

    def _start(self) -> Self:
        """Return once the API server and the controllers are at work."""
        if self._running:
            raise PlaneError(f"the control plane in {self.directory} is running already")
        binaries = find_binaries(self._version)
        etcd, etcd_version = find_etcd(binaries)
        try:
            directory = self._make_directory()
            scratch = None if self._kept else directory
            self._group = self._stack.enter_context(ProcessGroup(scratch))
            port, etcd_port, peer_port = (self._reserve_port() for _ in range(3))
            self._write_files(directory, binaries, port, etcd_port)
            self._spawn("etcd", _servers.etcd(etcd_port, peer_port, etcd_version), etcd)
            self._await("etcd", lambda: self._etcd.send("GET", "/health"))
            self._start_api_server()
            self._check_version()
            self._spawn("kube-controller-manager", _servers.controller_manager())
            self._await_controllers()
        except BaseException:
            self._stop()
            raise
        return self

    def _stop(self) -> None:
        self._stack.close()
        self._running.clear()

    def __enter__(self) -> Self:
        return self._start()

    def __exit__(self, *_: object) -> None:
        self._stop()

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str | None = None,
        accept: str = "*/*",
    ) -> Any:
        """Send one request as the administrator, and return its JSON or raise `finis.ApiError`.

        A PATCH is a JSON patch if `body` is a list, and otherwise a merge patch.
        """
        if method == "PATCH" and not content_type:
            content_type = f"application/{'json' if isinstance(body, list) else 'merge'}-patch+json"
        headers = {"Content-Type": content_type or "application/json", "Accept": accept}
        return self._api.send(method, path, body, headers)

    def kubectl(self, *arguments: str | os.PathLike[str], input: str | None = None) -> str:
        """Run kubectl as the administrator and return what it prints. Raises `PlaneError`."""
        done = subprocess.run(
            [self.binaries / "kubectl", *arguments],
            input=input or "",
            env=self.environment(),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise PlaneError(f"kubectl {' '.join(map(str, arguments))}: {done.stderr.strip()}")
        return done.stdout

    def environment(self) -> dict[str, str]:
        """This process's environment, changed so that kubectl and finis talk to the plane."""
        return {
            **os.environ,
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.directory / "kubectl-cache"),
            "PATH": os.pathsep.join([str(self.binaries), *os.get_exec_path()]),
        }

    def certificate(self, user: str, *, group: str = "system:authenticated") -> tuple[bytes, bytes]:
        """A client certificate and its key, in PEM, that the API server takes for `user`."""
        return client_certificate(self.directory, user, group)

    def user_kubeconfig(
        self, user: str, *, group: str = "system:authenticated", namespace: str = "default"
    ) -> Path:
        """A kubeconfig for `user`, who may do nothing until a role is bound to them."""
        certificate, key = self.certificate(user, group=group)
        return self._kubeconfig(
            {"client-certificate-data": inline(certificate), "client-key-data": inline(key)},
            namespace,
        )

    def service_account_token(self, name: str, *, namespace: str = "default") -> str:
        """A token for a ServiceAccount, which is created if it does not exist."""
        accounts = f"/api/v1/namespaces/{quote(namespace, safe='')}/serviceaccounts"
        try:
            self.request("POST", accounts, {"metadata": {"name": name}})
        except ApiError as error:
            if error.code != 409:
                raise
        reply = self.request(
            "POST",
            f"{accounts}/{quote(name, safe='')}/token",
            {"spec": {"expirationSeconds": 86400}},
        )
        return str(reply["status"]["token"])

    def service_account_kubeconfig(self, name: str, *, namespace: str = "default") -> Path:
        """A kubeconfig for a ServiceAccount, which is created if it does not exist."""
        token = self.service_account_token(name, namespace=namespace)
        return self._kubeconfig({"token": token}, namespace)

    def audit_events(self) -> list[dict[str, Any]]:
        """The audit log so far, without the requests of the control plane itself."""
        log = self.directory / "audit.log"
        if not log.exists():
            raise PlaneError("this control plane keeps no audit log: start it with audit=True")
        # The last line may be half written.
        return [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]]

    @contextlib.contextmanager
    def api_server_down(self) -> Iterator[None]:
        """Kill the API server, and start it again on the same port when the block ends."""
        self._kill("kube-apiserver")
        try:
            yield
        finally:
            self._start_api_server()

    def restart_api_server(self) -> None:
        """Kill the API server, and start it again on the same port.

        Watches break, and one that resumes from before the last write gets 410.
        """
        with self.api_server_down():
            pass

    def restart_controller_manager(self) -> None:
        """Restart it, so that the garbage collector knows new CRDs without its 30 s of delay."""
        self._kill("kube-controller-manager")
        self._spawn("kube-controller-manager", _servers.controller_manager())

    def compact(self) -> None:
        """Discard etcd's history, so that continue tokens and old resourceVersions expire."""

        def call(method: str, body: object) -> Any:
            return self._etcd.send("POST", f"/v3/kv/{method}", body)

        key = base64.b64encode(b"compact_rev_key").decode()
        revision = call("put", {"key": key, "value": inline(b"0")})["header"]["revision"]
        # From 1.34 the API server serves old lists from memory until this key says otherwise.
        call("put", {"key": key, "value": inline(revision.encode())})
        call("compaction", {"revision": revision, "physical": True})

    def _make_directory(self) -> Path:
        if self._kept is None:
            directory = Path(tempfile.mkdtemp(prefix="finis-plane-"))
            self._stack.callback(shutil.rmtree, directory, ignore_errors=True)
            return directory
        try:
            self._kept.mkdir(mode=0o700, parents=True, exist_ok=True)
            if any(self._kept.iterdir()):
                raise PlaneError(f"{self._kept} is not empty: give the control plane a new folder")
        except OSError as error:
            raise PlaneError(f"cannot keep a control plane in {self._kept}: {error}") from error
        return self._kept

    def _reserve_port(self) -> int:
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port: int = holder.getsockname()[1]
        # Linux lets a server listen on a port that is bound but not listening, and gives it to
        # nobody else meanwhile: neither before the server starts nor while it restarts.
        if sys.platform != "linux":
            holder.close()
        return port

    def _write_files(self, directory: Path, binaries: Path, port: int, etcd_port: int) -> None:
        ca = new_authority()
        leaf = ca.issue_cert("127.0.0.1", "::1", "localhost", "kubernetes.default.svc")
        token, manager = secrets.token_hex(), secrets.token_hex()
        state = {"port": port, "etcd": etcd_port, "token": token, "binaries": str(binaries)}
        files = {
            STATE_FILE: json.dumps(state).encode(),
            "ca.crt": ca.cert_pem.bytes(),
            "ca.key": ca.private_key_pem.bytes(),
            "server.crt": leaf.cert_chain_pems[0].bytes(),
            "server.key": leaf.private_key_pem.bytes(),
            "accounts.key": new_authority().private_key_pem.bytes(),
            "audit-policy.json": json.dumps(_servers.AUDIT_POLICY).encode(),
            "tokens.csv": (
                f"{token},admin,admin,system:masters\n"
                f"{manager},system:kube-controller-manager,manager,system:masters\n"
            ).encode(),
        }
        for name, data in files.items():
            write_private(directory / name, data)
        self._load(directory)
        for name, secret in (("kubeconfig", token), ("controller-manager.kubeconfig", manager)):
            write_kubeconfig(directory / name, self.server, files["ca.crt"], {"token": secret})

    def _load(self, directory: Path) -> None:
        state = json.loads((directory / STATE_FILE).read_bytes())
        self._api = Endpoint(directory, state["port"], state["token"])
        self._etcd = Endpoint(directory, state["etcd"])
        self._stack.callback(self._api.close)
        self._stack.callback(self._etcd.close)
        self.directory = directory
        self.kubeconfig = directory / "kubeconfig"
        self.ca_file = directory / "ca.crt"
        self.server = f"https://127.0.0.1:{self._api.port}"
        self.token = state["token"]
        self.binaries = Path(state["binaries"])

    def _kubeconfig(self, user: Mapping[str, str], namespace: str) -> Path:
        path = self.directory / f"user-{secrets.token_hex(6)}.kubeconfig"
        return write_kubeconfig(path, self.server, self.ca_file.read_bytes(), user, namespace)

    def _spawn(self, name: str, flags: Sequence[str], program: Path | None = None) -> None:
        program = program or self.binaries / name
        try:
            self._running[name] = self._group.spawn(
                [program, *flags],
                self.directory / f"{name}.log",
                env=_servers.ENVIRONMENT,
                cwd=self.directory,
            )
        except OSError as error:
            raise PlaneError(f"cannot run {program}: {error.strerror}") from error

    def _kill(self, name: str) -> None:
        if name not in self._running:
            raise PlaneError(f"only the process that started {name} can restart it")
        process = self._running.pop(name)
        process.kill()
        process.wait()

    def _start_api_server(self) -> None:
        flags = _servers.api_server(self._api.port, self._etcd.port, audit=self._audit)
        self._spawn("kube-apiserver", [*flags, *self._flags])
        self._await("kube-apiserver", lambda: self._api.send("GET", "/readyz"))

    def _check_version(self) -> None:
        found = self.request("GET", "/version")["gitVersion"]
        if self._version and not f"{found}.".startswith(f"v{self._version}."):
            raise PlaneError(
                f"Kubernetes {self._version} was asked for, but {self.binaries} holds {found}: "
                "unset FINIS_PLANE_BIN, or ask for no version"
            )

    def _await_controllers(self) -> None:
        # Pods are refused until this account exists.
        account = "/api/v1/namespaces/default/serviceaccounts/default"
        self._await("kube-controller-manager", lambda: self.request("GET", account))

    def _await(self, name: str, probe: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            for other in self._exited():
                raise self._failure(other, f"exited with status {self._running[other].returncode}")
            try:
                probe()
                return
            except (OSError, ApiError) as error:
                if time.monotonic() > deadline:
                    raise self._failure(name, f"is not ready after {_START_SECONDS} s") from error
            time.sleep(0.1)

    def _exited(self) -> list[str]:
        return [name for name, process in self._running.items() if process.poll() is not None]

    def _failure(self, name: str, what: str) -> PlaneError:
        lines = (self.directory / f"{name}.log").read_text(errors="replace").splitlines()
        return PlaneError("\n  ".join([f"{name} {what}. The end of its log:", *lines[-10:]]))
