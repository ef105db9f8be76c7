"""Find etcd, the Kubernetes servers and kubectl, installing them from conda-forge on first use."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from finis._base.errors import Error, InputError

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
VERSIONS = ("1.29", "1.30", "1.31", "1.32", "1.33", "1.34")
# The first with every flag that the plane passes.
_OLDEST_ETCD = (3, 4, 11)

EXTRA = "install finis with its `testing` extra (from a clone: pip install '.[testing]')"
_OWN_CLUSTER = (
    "A cluster that you have will also do: `pytest --finis-kubeconfig FILE`, "
    "`finis demo --kubeconfig FILE`"
)
_WAYS_OUT = f"Set FINIS_PLANE_BIN to a folder that holds {', '.join(PROGRAMS)}. {_OWN_CLUSTER}"
_GET_ETCD = (
    "install etcd 3.4.11 or later, as with `brew install etcd` or `apt install etcd-server`, "
    "so that `etcd` is on PATH"
)


class PlaneError(Error):
    """The local control plane could not be installed, started or used."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "finis"


def take_lock(descriptor: int, *, wait: bool) -> bool:
    """Lock a file until every process that has this descriptor has closed it, or has died."""
    try:
        import fcntl
    except ImportError:
        raise PlaneError(f"a local control plane needs Linux or macOS. {_OWN_CLUSTER}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def find_etcd(folder: Path) -> tuple[Path, tuple[int, ...]]:
    """The etcd beside the other programs or else on PATH, and its version."""
    if not (found := _which(folder, "etcd")):
        raise PlaneError(f"there is no etcd in {folder}: {_GET_ETCD}")
    try:
        said = subprocess.run([found, "--version"], env={}, capture_output=True, text=True).stdout
    except OSError as error:
        raise PlaneError(f"cannot run {found}: {error.strerror}") from error
    match = re.search(r"Version: ([0-9]+)\.([0-9]+)\.([0-9]+)", said)
    if not match or (version := tuple(map(int, match.groups()))) < _OLDEST_ETCD:
        raise PlaneError(f"{found} is too old, or is not etcd: {_GET_ETCD}")
    return Path(found), version


def find_binaries(version: str | None = None) -> Path:
    """Return a folder that holds all of `PROGRAMS`, but for an etcd that is on PATH."""
    if given := os.environ.get("FINIS_PLANE_BIN"):
        folder = Path(given).expanduser().absolute()
        if missing := _missing(folder):
            raise PlaneError(
                f"FINIS_PLANE_BIN names {folder}, which has no executable {', '.join(missing)}. "
                "Add what is missing, or unset the variable to have finis install them"
            )
        return folder

    version = wanted_version(version) or VERSIONS[-1]
    folder = cache_folder() / f"kubernetes-{version}"
    if not _missing(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "install.lock").open("w") as lock:
            take_lock(lock.fileno(), wait=True)
            # Whoever held the lock may have installed the same version.
            if _missing(folder):
                _install(version, folder)
    except OSError as error:
        raise PlaneError(
            f"cannot install Kubernetes {version} in {folder}: {error}. "
            "Set XDG_CACHE_HOME to a folder that you can write to"
        ) from error
    return folder


def wanted_version(version: str | None) -> str | None:
    """The version asked for by the argument or the environment, as `1.34` or `1.34.3`."""
    text = version or os.environ.get("FINIS_PLANE_VERSION")
    if not text:
        return None
    match = re.fullmatch(r"v?((1\.\d+)(\.\d+)?)", text.strip())
    if not match or match[2] not in VERSIONS:
        raise InputError(
            f"there is no control plane for Kubernetes {text!r}: "
            f"choose one of {', '.join(VERSIONS)}"
        )
    return match[1]


def _missing(folder: Path) -> list[str]:
    return [name for name in PROGRAMS if not _which(folder, name)]


def _which(folder: Path, name: str) -> str | None:
    return shutil.which(folder / name) or (shutil.which(name) if name == "etcd" else None)


def _install(version: str, folder: Path) -> None:
    print(f"Installing Kubernetes {version} from conda-forge in {folder}", file=sys.stderr)
    # The folder appears by a rename, so an install that is killed never looks complete.
    work = folder.parent / "installing"
    shutil.rmtree(work, ignore_errors=True)
    try:
        # The caller's thread may be running an event loop of its own.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _download(version, work)).result()
        (work / "bin").mkdir()
        # The packages also hold a kubelet and more, which would double the size of the cache.
        for name in PROGRAMS:
            if (program := work / "prefix" / "bin" / name).exists():
                program.resolve().rename(work / "bin" / name)
        shutil.rmtree(folder, ignore_errors=True)
        (work / "bin").rename(folder)
    finally:
        shutil.rmtree(work, ignore_errors=True)


async def _download(version: str, work: Path) -> None:
    try:
        import rattler
        from rattler.exceptions import SolverError
    except ImportError as error:
        raise PlaneError(f"the control plane needs py-rattler: {EXTRA}") from error

    kubernetes = [f"kubernetes-server {version}.*", f"kubernetes-client {version}.*"]
    progress = sys.stderr.isatty()
    try:
        solve = partial(
            rattler.solve,
            ["conda-forge"],
            gateway=rattler.Gateway(cache_dir=work / "index", show_progress=progress),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        try:
            records = await solve([*kubernetes, "etcd >=3.4.11"])
        except SolverError:
            # conda-forge builds Kubernetes for more platforms than it builds etcd for.
            records = await solve(kubernetes)
            if not shutil.which("etcd"):
                raise PlaneError(
                    f"conda-forge has no etcd for this platform: {_GET_ETCD}"
                ) from None
        await rattler.install(
            records, work / "prefix", cache_dir=work / "packages", show_progress=progress
        )
    except PlaneError:
        raise
    except SolverError as error:
        raise PlaneError(
            f"conda-forge has no build of Kubernetes {version} for this platform. {_WAYS_OUT}"
        ) from error
    except Exception as error:  # rattler's errors share no base class
        raise PlaneError(
            f"cannot download Kubernetes {version} from conda-forge: {error}. {_WAYS_OUT}"
        ) from error
