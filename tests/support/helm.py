"""helm, installed from conda-forge on first use."""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler

from finis.testing._binaries import cache_folder, take_lock


def helm_binary(major=3):
    """The path of a helm of that major version. Its folder holds nothing else, so it suits PATH."""
    binary = cache_folder() / f"helm-{major}" / "helm"
    binary.parent.mkdir(parents=True, exist_ok=True)
    with (cache_folder() / "helm.lock").open("w") as lock:
        take_lock(lock.fileno(), wait=True)
        if not binary.exists():
            # In a thread, since the caller's may be running an event loop.
            with (
                tempfile.TemporaryDirectory(dir=cache_folder()) as work,
                ThreadPoolExecutor() as it,
            ):
                it.submit(asyncio.run, _download(major, Path(work))).result()
                Path(work, "prefix/bin/helm").resolve().rename(binary)
    return binary


async def _download(major, work):
    records = await rattler.solve(
        ["conda-forge"],
        [f"kubernetes-helm {major}.*"],
        gateway=rattler.Gateway(cache_dir=work / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, work / "prefix", cache_dir=work / "packages", show_progress=False
    )
