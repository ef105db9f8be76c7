"""What a Loop's functions are given."""

from __future__ import annotations

from typing import TYPE_CHECKING

from finis._base.errors import InputError
from finis._base.kind import Kind, Spec
from finis._client.client import Client
from finis._loop.cache import Cache
from finis._loop.key import Key
from finis._loop.loop import Loop, Watch

if TYPE_CHECKING:
    from finis._loop.runner import Runner


class LoopContext:
    """One for each running Loop, shared by all of its passes."""

    def __init__(self, runner: Runner, kube: Client) -> None:
        self._runner = runner
        #: The client to write with: the caches show its writes at once.
        self.kube = kube
        #: The namespaces that this process runs for; empty if it runs for all.
        self.namespaces = runner.runtime.settings.namespaces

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
        """The cache of a `Watch`, or the first one of a kind, the Loop's own kinds first."""
        cache = self._runner.subscriptions.find(watched)
        if cache is None:
            kind = watched.kind if isinstance(watched, Watch) else watched
            raise InputError(f"{self._runner.loop.name} does not watch {kind}: add a Watch for it")
        return cache

    def enqueue(self, key: Key, after: float = 0) -> None:
        """Ask for a pass on `key`, at the latest after that many seconds."""
        self._runner.enqueue(key, after)

    def watch(self, watch: Watch) -> Cache:
        """Start one more watch, unless it runs already. Passes do not wait for it to be ready."""
        return self._runner.subscriptions.add(watch)

    def unwatch(self, watch: Watch) -> None:
        """Drop a watch. Its request ends unless another Loop shares it."""
        self._runner.subscriptions.remove(watch)

    def start(self, loop: Loop) -> None:
        """Run another Loop in this process, until `stop` or the end of the process."""
        self._runner.runtime.start(loop)

    async def stop(self, loop: Loop) -> None:
        """Stop another Loop, and return once its last pass has ended."""
        await self._runner.runtime.stop(loop)
