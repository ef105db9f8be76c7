"""A control plane that outlives the command that started it, for `finis plane up` and `down`.

Run as a module, this is the process that keeps the plane. It holds a lock for as long as it
lives, and stops when a file asks it to: no process ID is stored, so none can go stale.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from finis._base.errors import Error, Refused
from finis.testing._binaries import (
    PlaneError,
    cache_folder,
    find_binaries,
    take_lock,
    wanted_version,
)
from finis.testing._plane import ControlPlane

# The plane lives in a subfolder, so that `down` removes nothing but what `up` made.
_PLANE = "finis-plane"
_LOCK = "finis-plane.lock"


def default_folder() -> Path:
    return cache_folder() / "default"


def up(folder: Path, version: str | None, *, audit: bool) -> tuple[ControlPlane, bool]:
    """Return the plane in `folder`, and whether this call started it."""
    if (folder / _PLANE).exists() and not (folder / _LOCK).exists():
        raise Refused(f"{folder / _PLANE} is not from `finis plane up`: name another folder")
    find_binaries(version)  # Here, where the user sees the progress.
    while True:
        with _locked(folder, create=True) as lock:
            if lock is not None:
                return _start(folder, lock, version, audit), True
        # Another `up` may still be starting it, or a `down` stopping it.
        with contextlib.suppress(PlaneError):
            return _running(folder, wanted_version(version), audit), False
        time.sleep(0.5)


def _start(folder: Path, lock: int, version: str | None, audit: bool) -> ControlPlane:
    shutil.rmtree(folder / _PLANE, ignore_errors=True)
    keeper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, folder, json.dumps([version, audit])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lock],
        start_new_session=True,
        text=True,
    )
    assert keeper.stdout
    try:
        with keeper.stdout:
            said = keeper.stdout.read().strip()
    except KeyboardInterrupt:
        keeper.terminate()
        keeper.wait()
        raise
    if said != "ready":
        raise PlaneError(said or "the control plane was stopped while it started")
    return ControlPlane._attach(folder / _PLANE)


def down(folder: Path) -> bool:
    """Stop the plane in `folder` and remove its data. Returns whether one was running."""
    if not (folder / _LOCK).exists():
        return False
    was_running = False
    while True:
        with _locked(folder) as lock:
            if lock is not None:
                shutil.rmtree(folder / _PLANE, ignore_errors=True)
                (folder / _LOCK).unlink(missing_ok=True)
                return was_running
        was_running = True
        (folder / _PLANE / "kubeconfig").unlink(missing_ok=True)
        time.sleep(0.1)


def _running(folder: Path, version: str | None, audit: bool) -> ControlPlane:
    plane = ControlPlane._attach(folder / _PLANE)
    found = plane.request("GET", "/version")["gitVersion"]
    fix = "stop it with `finis plane down`, or name another folder"
    if version and not f"{found}.".startswith(f"v{version}."):
        raise Refused(f"Kubernetes {found} already runs in {folder}: {fix}")
    if audit and not (plane.directory / "audit.log").exists():
        raise Refused(f"a control plane without an audit log already runs in {folder}: {fix}")
    return plane


@contextlib.contextmanager
def _locked(folder: Path, *, create: bool = False) -> Iterator[int | None]:
    """Give the lock's descriptor, or None while a keeper has it."""
    try:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / _LOCK, os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise PlaneError(f"cannot keep a control plane in {folder}: {error.strerror}") from error
    try:
        yield lock if take_lock(lock, wait=False) else None
    finally:
        os.close(lock)


def _keep(folder: Path, version: str | None, audit: bool) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with ControlPlane(version, directory=folder / _PLANE, audit=audit) as plane:
            print("ready", flush=True)
            # `up` reads until the pipe closes.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, 1)
            os.dup2(nowhere, 2)
            # Removing the kubeconfig, or the whole folder, is the request to stop.
            while plane.kubeconfig.exists() and not plane._exited():
                time.sleep(0.5)
    except Error as error:
        print(error)


if __name__ == "__main__":
    _keep(Path(sys.argv[1]), *json.loads(sys.argv[2]))
