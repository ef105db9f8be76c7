"""Find etcd, the Kubernetes servers and kubectl, installing them from conda-forge on first use."""

from __future__ import annotations

import asyncio
import fcntl
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from finis._base.errors import Error, InputError

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
VERSIONS = ("1.29", "1.30", "1.31", "1.32", "1.33", "1.34")

EXTRA = "install finis with its `testing` extra (from a clone: pip install '.[testing]')"
_WAYS_OUT = (
    f"Set FINIS_PLANE_BIN to a folder that holds {', '.join(PROGRAMS)}; or use a cluster that "
    "you have, with `pytest --finis-kubeconfig FILE` or `finis demo --kubeconfig FILE`"
)


class PlaneError(Error):
    """The local control plane could not be installed, started or used."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "finis"


def find_binaries(version: str | None = None) -> Path:
    """Return a folder that holds all of `PROGRAMS`."""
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
            fcntl.flock(lock, fcntl.LOCK_EX)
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
    return [name for name in PROGRAMS if not shutil.which(folder / name)]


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
            (work / "prefix" / "bin" / name).resolve().rename(work / "bin" / name)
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

    # etcd is pinned: the flags and the compaction call are tested against 3.4 alone.
    specs = ["etcd 3.4.*", f"kubernetes-server {version}.*", f"kubernetes-client {version}.*"]
    progress = sys.stderr.isatty()
    try:
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=work / "index", show_progress=progress),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, work / "prefix", cache_dir=work / "packages", show_progress=progress
        )
    except SolverError as error:
        raise PlaneError(
            f"conda-forge has no build of Kubernetes {version} with etcd 3.4 for this platform. "
            f"{_WAYS_OUT}"
        ) from error
    except Exception as error:  # rattler's errors share no base class
        raise PlaneError(
            f"cannot download Kubernetes {version} from conda-forge: {error}. {_WAYS_OUT}"
        ) from error
