"""All Topics by their topic id, so that a deletion need not list them."""

from __future__ import annotations

import asyncio
import contextvars
from collections import Counter
from collections.abc import Iterable
from contextlib import aclosing, suppress

import finis
from finis.controllers.topic._resource import Topic, TopicObject

# A watch that is further behind than this is not waited for: the server is asked instead.
_LAG_SECONDS = 5


class Directory:
    """It has a watch of its own, since the controller's covers only its namespaces and shard."""

    def __init__(self, kube: finis.Client) -> None:
        self._kube = kube
        self._views: dict[str | None, _View] = {}
        # The newest resourceVersion that a pass has seen, in each namespace and in None for all.
        self._newest: Counter[str | None] = Counter()

    def note(self, topic: TopicObject) -> None:
        """No later answer may be older than this state."""
        for scope in (None, topic.namespace):
            self._newest[scope] = max(self._newest[scope], int(topic.resource_version))

    async def naming(self, topic_id: str, asker: TopicObject) -> Iterable[TopicObject]:
        """The Topics that name this id, in any project."""
        self.note(asker)
        try:
            return await self._naming(topic_id, None)
        except finis.Forbidden:  # The controller is confined to its namespaces.
            return await self._naming(topic_id, asker.namespace)

    async def aclose(self) -> None:
        for view in self._views.values():
            view.task.cancel()
        await asyncio.gather(*(v.task for v in self._views.values()), return_exceptions=True)

    async def _naming(self, topic_id: str, scope: str | None) -> Iterable[TopicObject]:
        view = self._views.get(scope)
        if view is None or view.task.done():
            view = self._views[scope] = _View(self._kube, scope)
        if await view.reaches(self._newest[scope]):
            return list(view.by_id.get(topic_id, {}).values())
        topics = await self._kube.list(Topic, namespace=scope, all_namespaces=scope is None)
        return [topic for topic in topics if _id_of(topic) == topic_id]


class _View:
    def __init__(self, kube: finis.Client, scope: str | None) -> None:
        self.by_id: dict[str, dict[str, TopicObject]] = {}
        self._version = 0
        self._moved = asyncio.Event()
        # It outlives the pass that starts it, and so must not log in that pass's name.
        self.task = asyncio.create_task(self._follow(kube, scope), context=contextvars.Context())
        self.task.add_done_callback(lambda _: self._moved.set())

    async def reaches(self, version: int) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAG_SECONDS):
                while self._version < version and not self.task.done():
                    self._moved.clear()
                    await self._moved.wait()
        return self._version >= version and not self.task.done()

    async def _follow(self, kube: finis.Client, scope: str | None) -> None:
        watch = kube.watch(Topic, namespace=scope, all_namespaces=scope is None)
        # The list that follows a refusal raises it again, in the pass that it concerns.
        with suppress(finis.Error):
            # Nothing here may wait: a list arrives in name order, and nobody may see half of it.
            async with aclosing(watch):
                async for change in watch:
                    topic = change.object
                    before = _id_of(change.old or topic)
                    self.by_id.get(before, {}).pop(topic.uid, None)
                    if not self.by_id.get(before):
                        self.by_id.pop(before, None)
                    if change.type != "DELETED":
                        self.by_id.setdefault(_id_of(topic), {})[topic.uid] = topic
                    self._version = max(self._version, int(topic.resource_version))
                    self._moved.set()


def _id_of(topic: TopicObject) -> str:
    # Not `topic.spec`: one malformed Topic must not hold up every deletion.
    return str(topic.status.get("topicId") or (topic.get("spec") or {}).get("topic"))
