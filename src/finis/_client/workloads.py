"""The client's methods for what runs, with which cleanups drain and back up."""

from __future__ import annotations

import asyncio
import io
from collections.abc import Sequence
from subprocess import CompletedProcess
from typing import IO

from finis import kinds
from finis._base.errors import InputError, NotFound, Unreachable
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.text import printable
from finis._client.errors import ExecFailed
from finis._kube import pods
from finis._kube.api import Api


class Workloads:
    """A part of `Client`. A `pod` is an `Object`, which means that UID, or a name."""

    _api: Api
    namespace: str

    async def logs(
        self,
        pod: Object | str,
        *,
        namespace: str | None = None,
        container: str | None = None,
        tail_lines: int | None = None,
        since_seconds: int | None = None,
        previous: bool = False,
        timestamps: bool = False,
    ) -> str:
        """What a container has logged so far, or with `previous` what its last run did.

        Raises `NotFound` if the Pod is gone, and `ApiError` if the container has not started.
        """
        found = await self._pod(pod, namespace)
        options = {
            "container": container or pods.default_container(found),
            "tailLines": tail_lines,
            "sinceSeconds": since_seconds,
            "previous": "true" if previous else None,
            "timestamps": "true" if timestamps else None,
        }
        return await pods.read_logs(self._api, found, options)

    async def exec(
        self,
        pod: Object | str,
        command: Sequence[str],
        *,
        namespace: str | None = None,
        container: str | None = None,
        stdin: bytes | str = b"",
        stdout: IO[bytes] | None = None,
        timeout: float | None = None,
        check: bool = True,
    ) -> CompletedProcess[bytes]:
        """Run a command in a container, once, and return what `subprocess.run` would.

            with open("shop.sql", "wb") as backup:
                await kube.exec("db-0", ["pg_dump", "shop"], stdout=backup)

        Raises `ExecFailed` if the exit code is not 0, unless `check` is false, and `NotFound` if
        the Pod is gone. Raises `Unreachable` if the connection is lost or `timeout` seconds pass.
        The command may then still run: Kubernetes has no way to stop it.

        `stdin` is bytes or text, and needs Kubernetes 1.30. `stdout` is a binary file to write to.
        """
        if isinstance(command, str) or not command or not all(isinstance(w, str) for w in command):
            raise InputError('a command is a list of words; for a shell, use ["sh", "-c", text]')
        found = await self._pod(pod, namespace)
        output, errors = io.BytesIO(), io.BytesIO()
        named = f"{printable(command[0])} in {found}"
        try:
            async with asyncio.timeout(timeout):
                code = await pods.run_command(
                    self._api,
                    found,
                    container or pods.default_container(found),
                    command,
                    stdin.encode() if isinstance(stdin, str) else stdin,
                    (output if stdout is None else stdout).write,
                    errors.write,
                )
        except TimeoutError:
            raise Unreachable(f"{named} did not end in {timeout} s, and may still run") from None
        if code and check:
            message = f"{named} ended with exit code {code}"
            raise ExecFailed(message, code, output.getvalue(), errors.getvalue())
        return CompletedProcess(list(command), code, output.getvalue(), errors.getvalue())

    async def evict(
        self,
        pod: Object | str,
        *,
        namespace: str | None = None,
        grace_period: int | None = None,
        dry_run: bool = False,
    ) -> None:
        """Delete a Pod if its PodDisruptionBudget allows that, without waiting for it to go.

        Already gone is success. Raises `Wait` while the budget forbids it, so a handler that lets
        that through is simply run again later.
        """
        try:
            found = await self._pod(pod, namespace)
        except NotFound:
            return
        if not found.deleting or grace_period is not None:
            await pods.evict(self._api, found, grace_period, dry_run)

    async def scale(
        self,
        target: Object | Kind,
        name: str | None = None,
        *,
        replicas: int,
        namespace: str | None = None,
        dry_run: bool = False,
    ) -> None:
        """Set the replicas of any kind that `kubectl scale` takes, without waiting for its Pods.

        Raises `NotFound` if the object is gone, `Conflict` if a namesake has taken its place, and
        `InputError` if the kind cannot be scaled.
        """
        if isinstance(replicas, bool) or not isinstance(replicas, int) or replicas < 0:
            raise InputError(f"replicas is {replicas!r}; give a whole number, 0 or more")
        patch: dict[str, object] = {"spec": {"replicas": replicas}}
        if isinstance(target, Object) and name is None:
            patch["metadata"] = {"uid": target.uid}
            kind, namespace, name = target.kind, target.namespace, target.name
        elif isinstance(target, Kind) and name is not None:
            kind, namespace = target, namespace or self.namespace
        else:
            raise InputError("name the object by an Object, or by a Kind and a name")
        resource = await self._api.resource(kind)
        if "scale" not in resource.subresources:
            raise InputError(f"{resource.name} cannot be scaled: they have no scale subresource")
        await self._api.patch(
            resource, namespace, name, patch, subresource="scale", dry_run=dry_run
        )
        if self._api.observer and not dry_run:
            # The reply is a Scale, which tells a cache nothing of the object.
            self._api.observer.unsure(resource, namespace, name)

    async def _pod(self, pod: Object | str, namespace: str | None) -> Object:
        """Its present state. Logs and commands go by name alone, so only this spares a namesake."""
        resource = await self._api.resource(kinds.Pod)
        if isinstance(pod, str):
            return await self._api.get(resource, namespace or self.namespace, pod)
        if not isinstance(pod, Object) or pod.kind != kinds.Pod:
            shown = pod if isinstance(pod, Object) else f"a {type(pod).__name__}"
            raise InputError(f"{shown} is not a Pod; give a Pod, or its name")
        found = await self._api.get(resource, pod.namespace, pod.name)
        if found.uid != pod.uid:
            raise NotFound(f"get {pod}", code=404, message="another Pod has taken its name")
        return found
