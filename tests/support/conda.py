"""Programs that the tests need, downloaded from conda-forge on first use."""

import asyncio
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import rattler

from finis.testing._binaries import cache_folder, take_lock

# The `control_plane` fixture hides the system's CAs, which a download needs.
_CA_FILE = os.environ.get("SSL_CERT_FILE")


def installed(package, part, place):
    """`place` in the cache, which is the file or folder `part` of an environment with `package`."""
    path = cache_folder() / place
    path.parent.mkdir(parents=True, exist_ok=True)
    with (cache_folder() / f"{package.split()[0]}.lock").open("w") as lock:
        take_lock(lock.fileno(), wait=True)
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=cache_folder()) as work:
                _install(_run(_solve(package, Path(work, "index"))), Path(work, "prefix"))
                Path(work, "prefix", part).resolve().rename(path)
    return path


def install_in(prefix, package, place):
    """For programs that have their prefix written into them, and so cannot be moved."""
    records = installed(package, "conda-meta", place).glob("*.json")
    _install([rattler.PrefixRecord.from_path(path) for path in records], prefix)


async def _solve(package, index):
    return await rattler.solve(
        ["conda-forge"],
        [package],
        gateway=rattler.Gateway(cache_dir=index),
        virtual_packages=rattler.VirtualPackage.detect(),
    )


def _install(records, prefix):
    packages = cache_folder() / "packages"
    _run(rattler.install(records, prefix, cache_dir=packages, show_progress=False))


def _run(coroutine):
    # In a thread, since the caller's may be running an event loop.
    with ThreadPoolExecutor() as thread, pytest.MonkeyPatch.context() as patch:
        patch.delenv("SSL_CERT_FILE", raising=False)
        if _CA_FILE:
            patch.setenv("SSL_CERT_FILE", _CA_FILE)
        return thread.submit(asyncio.run, coroutine).result()
