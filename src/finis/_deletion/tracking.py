"""Following UIDs until they are gone, on one watch for each kind and namespace."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial

from finis._base.backoff import backoff
from finis._base.errors import Error, Forbidden, Unauthorized
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._deletion.absence import require_gone
from finis._kube.api import Api
from finis._kube.concurrency import each, shared
from finis._kube.lookup import look_up, served
from finis._kube.watch import Listed, Seen, follow

# Beyond this many namespaces, one request for the whole cluster is the lighter load.
MANY_NAMESPACES = 8


class Tracked:
    """One waiter's view of one UID. `error` is set when there is no way left to see it."""

    __slots__ = ("_changed", "error", "gone", "last")

    def __init__(self, obj: Object, changed: Callable[[Tracked, Object], None]) -> None:
        self.last = obj
        self.gone = False
        self.error: Exception | None = None
        self._changed = changed

    def saw(self, obj: Object | None, *, gone: bool = False) -> None:
        """Take a state that any source reports; None says that the UID no longer exists."""
        before = self.last
        if self.gone:
            return
        if obj is not None and _is_newer(obj, before):
            self.last = obj
        self.gone = gone or obj is None
        if self.gone or self.last is not before:
            self._changed(self, before)

    def lose(self, error: Exception) -> None:
        self.error = error
        self._changed(self, self.last)


def _is_newer(obj: Object, than: Object) -> bool:
    # A watch may trail the reply to a write.
    new, old = obj.resource_version, than.resource_version
    return int(new) > int(old) if new.isdecimal() and old.isdecimal() else new != old


async def reread(api: Api, entries: Sequence[Tracked], *, whole: bool) -> None:
    """Ask the server for the state of each."""
    found = await look_up(api, (entry.last.ref for entry in entries), whole=whole)
    for kind in {entry.last.kind for entry in entries if entry.last.ref not in found}:
        if not await served(api, kind):
            await require_gone(api, kind)
    for entry in entries:
        entry.saw(found.get(entry.last.ref))


class Tracker:
    """One call's share in the watches of its connection. Closing `stack` gives that share up."""

    def __init__(self, api: Api, stack: AsyncExitStack, *, whole: bool) -> None:
        self._api = api
        self._stack = stack
        self._whole = whole

    async def track(self, entries: Iterable[Tracked]) -> None:
        """Return once no change to these can be missed, or a first attempt to watch has failed."""
        groups: dict[tuple[Kind, str | None], list[Tracked]] = {}
        entries = list(entries)
        places = {(entry.last.kind, entry.last.namespace) for entry in entries}
        spread = Counter(kind for kind, _ in places)
        for entry in entries:
            kind = entry.last.kind
            namespace = entry.last.namespace if spread[kind] <= MANY_NAMESPACES else None
            groups.setdefault((kind, namespace), []).append(entry)
        joined = []
        for key, members in groups.items():
            feed = self._stack.enter_context(
                shared(self._api, key, partial(_Feed, self._api, *key))
            )
            feed.join(members, whole=self._whole)
            self._stack.push_async_callback(feed.leave, members)
            joined.append((feed, members))
        await each(joined, lambda pair: pair[0].catch_up(pair[1]))


class _Feed:
    """The watch on one kind in one namespace: by name for one object, and on all for several.

    Its task outlives any one caller, so it belongs to the feed: the first to join starts it, and
    the last to leave ends it and waits for that.
    """

    def __init__(self, api: Api, kind: Kind, namespace: str | None) -> None:
        self._api, self._kind, self._namespace = api, kind, namespace
        self._waiters: dict[str, list[Tracked]] = {}
        self._names: set[str] = set()
        self._whole = False
        self._known: dict[str, Object] = {}
        self._listed = False
        self._ready = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._watching: asyncio.Timeout | None = None

    def join(self, entries: Sequence[Tracked], *, whole: bool) -> None:
        before = (self._field_selector(), self._whole)
        self._whole |= whole
        for entry in entries:
            self._waiters.setdefault(entry.last.uid, []).append(entry)
            if len(self._names) < 2:
                self._names.add(entry.last.name)
        if self._task is None:
            self._reset()
            self._task = asyncio.create_task(self._run())
        elif self._watching and before != (self._field_selector(), self._whole):
            self._reset()
            if not self._watching.expired():
                self._watching.reschedule(0)

    async def catch_up(self, entries: Sequence[Tracked]) -> None:
        listed = self._listed
        await self._ready.wait()
        if listed:
            # What the watch does not know has either gone before we joined, or not reached it yet.
            for entry in entries:
                if known := self._known.get(entry.last.uid):
                    entry.saw(known)
            unknown = [e for e in entries if not e.gone and e.last.uid not in self._known]
            await reread(self._api, unknown, whole=self._whole)

    async def leave(self, entries: Sequence[Tracked]) -> None:
        for entry in entries:
            waiters = self._waiters[entry.last.uid]
            waiters.remove(entry)
            if not waiters:
                del self._waiters[entry.last.uid]
        if not self._waiters and self._task:
            task, self._task, self._watching = self._task, None, None
            self._names.clear()
            task.cancel()
            await asyncio.wait([task])

    def _reset(self) -> None:
        self._known, self._listed = {}, False
        self._ready.clear()

    def _field_selector(self) -> str:
        if len(self._names) != 1:
            return ""
        (name,) = self._names
        return "metadata.name=" + "".join(f"\\{c}" if c in "\\,=" else c for c in name)

    def _open(self) -> list[Tracked]:
        return [entry for waiters in self._waiters.values() for entry in waiters if not entry.gone]

    async def _run(self) -> None:
        try:
            # No right to list or watch, no such verb, or a version that is no longer served.
            with suppress(Error):
                while True:
                    # Not a time limit: `join` expires it when the watch has to widen.
                    with suppress(TimeoutError):
                        async with asyncio.timeout(None) as scope:
                            self._watching = scope
                            await self._watch(scope)
            self._watching, self._listed = None, False
            await self._poll()
        except Exception as bug:
            # Nobody reads this task's result, and its waiters would hang.
            for entry in self._open():
                entry.lose(bug)
            self._ready.set()

    async def _watch(self, scope: asyncio.Timeout) -> None:
        events = follow(
            self._api,
            await self._api.discovery.resource(self._kind),
            self._namespace,
            field_selector=self._field_selector(),
            metadata_only=not self._whole,
            on_trouble=lambda error: self._ready.set(),
        )
        async with aclosing(events):
            async for event in events:
                if scope.when() is not None:
                    return
                if isinstance(event, Listed):
                    await self._relisted(event.objects)
                elif isinstance(event, Seen):
                    self._note(event.object, gone=event.type == "DELETED")

    async def _relisted(self, objects: Iterable[Object]) -> None:
        before, self._known, self._listed = self._known, {}, True
        for obj in objects:
            self._note(obj, gone=False)
        missing = [entry for entry in self._open() if entry.last.uid not in self._known]
        for entry in missing:
            if entry.last.uid in before:
                entry.saw(None)
        self._ready.set()
        # The list may be older than an object that it never showed.
        await reread(self._api, [entry for entry in missing if not entry.gone], whole=self._whole)

    def _note(self, obj: Object, *, gone: bool) -> None:
        if gone:
            self._known.pop(obj.uid, None)
        else:
            self._known[obj.uid] = obj
        for entry in self._waiters.get(obj.uid, ()):
            entry.saw(obj, gone=gone)

    async def _poll(self) -> None:
        rounds = 0
        while True:
            self._ready.set()
            rounds += 1
            await asyncio.sleep(backoff(rounds, first=0.1, most=2))
            entries = self._open()
            try:
                await reread(self._api, entries, whole=self._whole)
            except (Forbidden, Unauthorized) as error:
                for entry in entries:
                    entry.lose(error)
            except Error:
                pass  # An outage proves nothing, and the waiters have their own time limits.
