"""Running the `helm` on PATH, which is version 3 or 4."""

from __future__ import annotations

import asyncio
import io
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

import msgspec

from finis._base.errors import Error, InputError, Refused
from finis._deletion.files import Named, named_in
from finis._deletion.sources import read_text
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.subprocesses import kill
from finis._uninstall.relay import Relay

# helm has no command for the files of a chart's crds/ folder.
_CRDS = '{{range .Release.Chart.CRDObjects}}{{printf "\\n---\\n%s" .File.Data}}{{end}}'
_SHOWN = 5
_TEN_YEARS = 10 * 365 * 86400


class HelmFailed(Error):
    """helm ended with an error."""


class HookTimedOut(HelmFailed):
    """The time ran out while helm waited for a hook."""


class Release(NamedTuple):
    """`deployed` tells it from an earlier release of that name, and `crds` are those of crds/."""

    name: str
    namespace: str
    deployed: str
    uninstalled: bool
    manifest: list[Named]
    hooks: list[Named]
    crds: list[Named]

    @property
    def pre_delete_hooks(self) -> list[Named]:
        return [hook for hook in self.hooks if "pre-delete" in hook.hook.lower()]


class _Revision(msgspec.Struct):
    updated: str
    status: str


class Helm:
    """For one release."""

    def __init__(self, relay: Relay, program: str, folder: Path, name: str, namespace: str) -> None:
        self.relay, self._program = relay, program
        self._name, self._namespace = name, namespace
        # Each HELM_KUBE variable would override a part of the connection.
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith("HELM_KUBE")}
        self._environment |= {"KUBECONFIG": str(folder / "config"), "KUBECACHEDIR": str(folder)}

    async def release(self) -> Release:
        """Raises `InputError` if there is none of this name."""
        if not (last := await self._last()):
            raise InputError(
                f"there is no Helm release {self._name} in namespace {self._namespace}, "
                "so nothing was changed; `helm list -A` shows those that there are"
            )
        manifest, hooks, crds = await each(("manifest", "hooks", "all"), self._objects)
        uninstalled = last.status == "uninstalled"
        return Release(
            self._name, self._namespace, last.updated, uninstalled, manifest, hooks, crds
        )

    async def uninstall(self, timeout: float | None) -> None:
        """Run the hooks and delete the manifest. The record stays, so that finis can run again."""
        seconds = _TEN_YEARS if timeout is None else max(1, math.ceil(timeout))
        try:
            await self._run("uninstall", "--keep-history", f"--timeout={seconds}s")
        except HelmFailed as error:
            # A release that deletes its own namespace takes its record away from under helm.
            if not _is_absent(error):
                refused = [
                    f"cannot delete {what}: {why}" for what, why in self.relay.refusals.items()
                ]
                raise HelmFailed("\n".join([str(error), *refused[:_SHOWN]])) from None

    async def require_unchanged(self, release: Release) -> None:
        last = await self._last()
        if not last or last.updated != release.deployed:
            raise Refused(f"nothing was changed: release {self._name} has changed since the plan")

    async def forget(self) -> None:
        """Remove the record, unless its namespace has taken it or it was installed again."""
        if (last := await self._last()) and last.status == "uninstalled":
            await self._run("uninstall")

    async def _last(self) -> _Revision | None:
        try:
            history = await self._run("history", "--max=1", "--output=json")
            return msgspec.json.decode(history, type=list[_Revision])[-1]
        except HelmFailed as error:
            if _is_absent(error):
                return None
            raise
        except (ValueError, IndexError):
            raise HelmFailed(f"{self._program} does not answer as helm 3 or 4 does") from None

    async def _objects(self, what: str) -> list[Named]:
        label = f"the output of `helm get {what} {self._name}`"
        try:
            output = await self._run("get", what, *[f"--template={_CRDS}"] * (what == "all"))
            return named_in([(label, read_text(io.BytesIO(output), label))], may_be_empty=True)
        except Error:
            if what != "all":
                raise
            # CRDs are only listed as left, and the template rests on helm's inner names.
            return []

    async def _run(self, *words: str) -> bytes:
        process = await asyncio.create_subprocess_exec(
            self._program,
            *words,
            f"--namespace={self._namespace}",
            "--",
            self._name,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            env=self._environment,
        )
        try:
            output, said = await process.communicate()
        finally:
            await kill(process)
        if process.returncode:
            text = re.sub(r"http://127\.0\.0\.1:\d+/\w+", "", said.decode(errors="replace"))
            why = text.rpartition("Error: ")[2].strip() or f"exit code {process.returncode}"
            raise HelmFailed(f"helm {words[0]} failed: {why}")
        return output


def _is_absent(error: HelmFailed) -> bool:
    return "release: not found" in str(error)


@asynccontextmanager
async def open_helm(api: Api, name: str, namespace: str) -> AsyncIterator[Helm]:
    if not (program := shutil.which("helm")):
        raise Error("there is no `helm` on PATH, so nothing was changed; install helm 3 or 4")
    relay = Relay(api.transport)
    async with relay.serving() as server:
        with tempfile.TemporaryDirectory(prefix="finis-") as folder:
            config = {
                "current-context": "finis",
                "contexts": [{"name": "finis", "context": {"cluster": "finis"}}],
                "clusters": [{"name": "finis", "cluster": {"server": server}}],
            }
            Path(folder, "config").touch(0o600)
            Path(folder, "config").write_text(json.dumps(config))
            yield Helm(relay, program, Path(folder), name, namespace)
