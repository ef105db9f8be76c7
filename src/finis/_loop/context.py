"""What a Loop's functions are given."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from finis._base.errors import InputError
from finis._base.kind import Kind, Spec
from finis._base.objects import Object
from finis._client.client import Client
from finis._loop.cache import Cache
from finis._loop.key import Key
from finis._loop.loop import Loop, Watch

if TYPE_CHECKING:
    from finis._loop.runner import Runner


class LoopContext:
    """One for each running Loop, shared by all of its passes.

    `kube` is the client to write with: the caches show its writes at once. `namespaces` are those
    that this process runs for, and empty if it runs for all.
    """

    def __init__(self, runner: Runner, kube: Client) -> None:
        self._runner = runner
        #: The client to write with: the caches show its writes at once.
        self.kube = kube
        #: The namespaces that this process runs for; empty if it runs for all.
        self.namespaces = runner.runtime.settings.namespaces
        self._recorder: Callable[[Object], Awaitable[None]] | None = None

    @property
    def namespace(self) -> str | None:
        """The one namespace that this process runs for, or None for all.

        Raises `InputError` if there are several, since either answer would mislead.
        """
        if len(self.namespaces) > 1:
            raise InputError(
                f"{self._runner.loop.name} reads ctx.namespace, and this process runs for several "
                "namespaces: start one for each, or read ctx.namespaces"
            )
        return self.namespaces[0] if self.namespaces else None

    def cache(self, watched: Kind[Spec] | Watch) -> Cache[Spec]:
        """The cache of a `Watch`, or the first one of a kind, the Loop's own kinds first.

        Raises `InputError` if the Loop does not watch it.
        """
        cache = self._runner.subscriptions.find(watched)
        if cache is None:
            kind = watched.kind if isinstance(watched, Watch) else watched
            raise InputError(f"{self._runner.loop.name} does not watch {kind}: add a Watch for it")
        return cache

    def enqueue(self, key: Key, after: float = 0) -> None:
        """Ask for a pass on `key`, at the latest after that many seconds."""
        self._runner.enqueue(key, after)

    async def record(self, obj: Object) -> None:
        """Make sure that this state can be cleaned up, whatever removes its object or this process.

        Await it once the object has the Loop's finalizer, and before anything is made for it. For
        70 s after the finalizer was added, that stores the state in a Secret; later it costs
        nothing. Where it cannot be stored, it raises `Wait` until those seconds are over, but never
        for an object that is being deleted. It does nothing in a Loop without `cleanup`.
        """
        if self._recorder:
            await self._recorder(obj)

    def watch(self, watch: Watch) -> Cache:
        """Start one more watch, unless it runs already. Passes do not wait for it to be ready."""
        return self._runner.subscriptions.add(watch)

    def unwatch(self, watch: Watch) -> None:
        """Drop a watch. Its request ends unless another Loop shares it."""
        self._runner.subscriptions.remove(watch)

    def start(self, loop: Loop) -> None:
        """Run another Loop in this process, until `stop` or the end of the process."""
        self._runner.runtime.start(loop, self._runner)

    async def stop(self, loop: Loop) -> None:
        """Stop another Loop, and return once its last pass has ended.

        Passes that are running get 10 s, and are then cancelled.
        """
        await self._runner.runtime.stop(loop)
