"""What happened in the cluster, from a watch on etcd.

No API server stands in between, so the record has every write, in one order, through restarts and
compactions. The plane must store JSON.
"""

import asyncio
import base64
import gzip
import json
import ssl
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import aiohttp

from finis.testing import ControlPlane

API_SERVER_FLAGS = ["--storage-media-type=application/json"]
# The workload's name for a life, by which it finds an object whose create lost its reply.
LIFE = "chaos.example.com/life"
_NOISE = (b"/registry/events/", b"/registry/masterleases/", b"/registry/serviceaccounts/")


class State(NamedTuple):
    revision: int
    finalizers: tuple[str, ...]
    deleting: bool


@dataclass(eq=False)
class History:
    """One UID. `body` is its last stored state, and `gone` the revision that removed it."""

    body: dict[str, Any]
    states: list[State] = field(default_factory=list)
    gone: int | None = None
    # The revision at which it was first labelled out of the controller's scope.
    left_scope: int | None = None
    # The revision at which it first had none of the owners that it was born with.
    orphaned: int | None = None

    def __post_init__(self) -> None:
        metadata = self.body["metadata"]
        self.kind: str = self.body["kind"]
        self.uid: str = metadata["uid"]
        self.name: str = metadata["name"]
        self.namespace: str = metadata.get("namespace", "")
        self.owners = [owner["uid"] for owner in metadata.get("ownerReferences", ())]

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}".replace(" /", " ") + f" ({self.uid})"

    @property
    def path(self) -> str:
        version = self.body["apiVersion"]
        prefix = f"/apis/{version}" if "/" in version else f"/api/{version}"
        return f"{prefix}/namespaces/{self.namespace}/{self.kind.lower()}s/{self.name}"

    @property
    def born(self) -> int:
        return self.states[0].revision

    @property
    def last(self) -> State:
        return self.states[-1]

    @property
    def ending(self) -> int | None:
        """The revision at which its deletion began."""
        return next((state.revision for state in self.states if state.deleting), self.gone)

    def losses(self, finalizer: str) -> list[int]:
        """The revisions that took this finalizer off."""
        pairs = zip(self.states, self.states[1:], strict=False)
        found = [b.revision for a, b in pairs if finalizer in {*a.finalizers} - {*b.finalizers}]
        # Removing the last finalizer stores no state: it removes the object.
        if self.gone and self.last.deleting and finalizer in self.last.finalizers:
            found.append(self.gone)
        return found

    def overtook(self, finalizer: str) -> bool:
        """Whether a DELETE removed it while it had this finalizer and was not yet deleting."""
        return bool(self.gone) and not self.last.deleting and finalizer in self.last.finalizers


class Renewal(NamedTuple):
    """One stored state of a Lease. `holder` is a replica's name, or empty."""

    time: float
    holder: str
    seconds: int


class Record:
    def __init__(self) -> None:
        self.objects: dict[str, History] = {}
        self.children: dict[str, list[History]] = defaultdict(list)
        self.lives: dict[tuple[str, str], History] = {}
        self.namespaces: dict[str, History] = {}
        self.leases: dict[str, list[Renewal]] = defaultdict(list)
        self.watching = asyncio.Event()
        # Each is told every object that is new.
        self.listeners: list[Callable[[History], None]] = []
        self._stored: dict[bytes, History] = {}
        self._waiting: dict[str, list[asyncio.Event]] = defaultdict(list)

    async def follow(self, plane: ControlPlane) -> None:
        """Runs until cancelled. A record with a gap proves nothing, so any break is raised."""
        tls = ssl.create_default_context(cafile=plane.ca_file)
        tls.load_cert_chain(plane.directory / "server.crt", plane.directory / "server.key")
        keys = {"key": b"/registry/", "range_end": b"/registry0"}
        request = {name: base64.b64encode(key).decode() for name, key in keys.items()}
        url = f"https://127.0.0.1:{plane._etcd.port}/v3/watch"
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), read_bufsize=1 << 24) as session,
            session.post(url, json={"create_request": request}, ssl=tls) as reply,
        ):
            async for line in reply.content:
                result = json.loads(line)["result"]
                if result.get("canceled"):
                    break
                self.watching.set()
                for event in result.get("events", ()):
                    key = base64.b64decode(event["kv"]["key"])
                    value = base64.b64decode(event["kv"].get("value", ""))
                    if not key.startswith(_NOISE):
                        body = json.loads(value) if value else None
                        self.take(key, int(event["kv"]["mod_revision"]), body)
        raise RuntimeError("the watch on etcd ended, so the record is incomplete")

    def take(self, key: bytes, revision: int, body: dict[str, Any] | None) -> None:
        """One write, or with no body a removal."""
        history = self._stored.get(key)
        if body is None:
            if history:
                self._stored.pop(key).gone = revision
                self._wake(history)
            return
        metadata = body["metadata"]
        if body["kind"] == "Lease":
            spec = body["spec"]
            renewed = datetime.fromisoformat(spec["renewTime"]).timestamp()
            holder = spec.get("holderIdentity", "").rpartition("_")[0]
            self.leases[metadata["name"]].append(
                Renewal(renewed, holder, spec["leaseDurationSeconds"])
            )
        elif "uid" in metadata:
            metadata.pop("managedFields", None)
            history = history or self._begin(key, History(body))
            history.body = body
            if metadata.get("labels", {}).get("scope") == "out":
                history.left_scope = history.left_scope or revision
            if history.owners and not metadata.get("ownerReferences"):
                history.orphaned = history.orphaned or revision
            finalizers = tuple(metadata.get("finalizers", ()))
            history.states.append(State(revision, finalizers, "deletionTimestamp" in metadata))
            self._wake(history)

    def entries(self) -> list[dict[str, Any]]:
        """What the controllers' own records hold now."""
        packed = (
            secret.body.get("data", {}).get("entries.json.gz")
            for key, secret in self._stored.items()
            if key.startswith(b"/registry/secrets/default/finis-")
        )
        texts = (gzip.decompress(base64.b64decode(text)) for text in packed if text)
        return [entry for text in texts for entry in json.loads(text)]

    async def until(self, condition: Callable[[], object], about: str, seconds: float) -> bool:
        """Wait for a condition on a UID, its children or a life's id. False if time runs out."""
        woken, deadline = asyncio.Event(), time.monotonic() + seconds
        self._waiting[about].append(woken)
        try:
            while not condition():
                if time.monotonic() > deadline:
                    return False
                woken.clear()
                # The condition may also depend on what exists outside, or on the namespace. Rarely,
                # since hundreds may be waiting, and the proxies share this event loop.
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(seconds, 5 if about else 1)):
                        await woken.wait()
            return True
        finally:
            self._waiting[about].remove(woken)
            if not self._waiting[about]:
                del self._waiting[about]

    def _begin(self, key: bytes, history: History) -> History:
        self._stored[key] = self.objects[history.uid] = history
        for owner in history.owners:
            self.children[owner].append(history)
        if life := _life_of(history):
            self.lives[history.namespace, life] = history
        if history.kind == "Namespace":
            # The first of its name. One is made again only for its orphans' cleanups.
            self.namespaces.setdefault(history.name, history)
        for listener in self.listeners:
            listener(history)
        return history

    def _wake(self, history: History) -> None:
        for about in (history.uid, _life_of(history), *history.owners):
            for waiter in self._waiting.get(about, ()):
                waiter.set()


def _life_of(history: History) -> str:
    return history.body["metadata"].get("annotations", {}).get(LIFE, "")
