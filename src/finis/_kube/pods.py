"""The requests that only Pods take: their logs, a command in a container, and eviction."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import msgspec

from finis import kinds
from finis._base.errors import ApiError, Conflict, NotFound, Unreachable, Wait
from finis._base.objects import Object
from finis._base.resource import url_path
from finis._base.text import printable
from finis._kube.api import Api
from finis._kube.status import is_budget_refusal

# The first byte of each WebSocket message says which stream it belongs to.
_STDIN, _STDOUT, _STDERR, _OUTCOME, _CLOSE = b"\0", b"\1", b"\2", b"\3", b"\xff"
_PIECE = 1 << 15


class _Cause(msgspec.Struct):
    reason: str = ""
    message: str = ""


class _Details(msgspec.Struct):
    causes: list[_Cause] = []


class _Outcome(msgspec.Struct):
    status: str
    message: str = ""
    details: _Details | None = None


def default_container(pod: Object) -> str:
    """The one that kubectl takes."""
    names = [container["name"] for container in pod["spec"]["containers"]]
    wanted = pod.annotations.get("kubectl.kubernetes.io/default-container")
    return str(wanted if wanted in names else names[0])


async def _path(api: Api, pod: Object, subresource: str) -> str:
    return url_path(await api.resource(kinds.Pod), pod.namespace, pod.name, subresource)


async def read_logs(api: Api, pod: Object, options: Mapping[str, object]) -> str:
    params = {name: str(value) for name, value in options.items() if value is not None}
    path, what = await _path(api, pod, "log"), f"read the logs of {pod}"
    body = await api.transport.request(
        "GET", path, what=what, params=params, accept="*/*", repeatable=True
    )
    return body.decode(errors="replace")


async def run_command(
    api: Api,
    pod: Object,
    container: str,
    command: Sequence[str],
    stdin: bytes,
    stdout: Callable[[bytes], object],
    stderr: Callable[[bytes], object],
) -> int:
    """Run it once, and return its exit code."""
    from finis._kube.websocket import converse  # Few programs need its library.

    # Not the arguments, which may hold a password.
    what = f"run {printable(command[0])} in {pod}"
    query = [("container", container), ("stdout", "true"), ("stderr", "true")]
    query += [("stdin", "true")] * bool(stdin) + [("command", word) for word in command]
    outcome = bytearray()
    sinks = {_STDOUT: stdout, _STDERR: stderr, _OUTCOME: outcome.extend}

    def take(message: bytes) -> None:
        if sink := sinks.get(message[:1]):
            sink(message[1:])

    async with api.transport.websocket(
        f"{await _path(api, pod, 'exec')}?{urlencode(query)}",
        what=what,
        # Only version 5, from Kubernetes 1.30, can tell the command that its input has ended.
        protocol=f"v{5 if stdin else 4}.channel.k8s.io",
        before_send=api.observer.before_write if api.observer else None,
    ) as connection:
        # To the end, since output may still follow the outcome.
        await converse(connection, _input(stdin), take)
    return _exit_code(outcome, what)


def _input(stdin: bytes) -> Iterator[bytes]:
    for start in range(0, len(stdin), _PIECE):
        yield _STDIN + stdin[start : start + _PIECE]
    if stdin:
        yield _CLOSE + _STDIN


def _exit_code(body: bytearray, what: str) -> int:
    try:
        outcome = msgspec.json.decode(body, type=_Outcome)
    except ValueError:
        raise Unreachable(
            f"cannot {what}: the connection ended before the command did, which may still run"
        ) from None
    if outcome.status == "Success":
        return 0
    for cause in outcome.details.causes if outcome.details else ():
        if cause.reason == "ExitCode" and cause.message.isdecimal():
            return int(cause.message)
    raise ApiError(what, code=500, reason="InternalError", message=printable(outcome.message))


async def evict(api: Api, pod: Object, grace_period: int | None, dry_run: bool) -> None:
    # No resourceVersion: the server takes from the budget first, and a conflict would waste that.
    options: dict[str, Any] = {"preconditions": {"uid": pod.uid}}
    if grace_period is not None:
        options["gracePeriodSeconds"] = grace_period
    if dry_run:
        options["dryRun"] = ["All"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
    resource, observer = await api.resource(kinds.Pod), None if dry_run else api.observer
    try:
        await api.transport.request(
            "POST",
            await _path(api, pod, "eviction"),
            what=f"evict {pod}",
            body=msgspec.json.encode({**eviction, "deleteOptions": options}),
            repeatable=True,
            before_send=observer.before_write if observer else None,
        )
    except (NotFound, Conflict):
        now = await api.find(resource, pod.namespace, pod.name, metadata_only=True)
        if now and now.uid == pod.uid:
            raise
    except ApiError as error:
        if not is_budget_refusal(error):
            raise
        causes = [cause.get("message", "") for cause in error.details.get("causes") or ()]
        why = "; ".join(filter(None, causes)) or error.message
        raise Wait(printable(f"{pod} may not be evicted yet: {why}")) from None
    finally:
        if observer:
            observer.unsure(resource, pod.namespace, pod.name)
