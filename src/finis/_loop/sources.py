"""Events from outside the cluster, such as a queue's messages, as keys that are due for a pass."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, TypeAlias

from finis._base.backoff import backoff
from finis._base.errors import InputError
from finis._base.objects import Object
from finis._loop.key import Key

if TYPE_CHECKING:
    from finis._loop.context import LoopContext
    from finis._loop.runner import Runner

_log = logging.getLogger("finis")
# A source that has lasted this long starts its back-off anew.
_STEADY_SECONDS = 60
_END = object()

# What a source yields: a key, an object, or `namespace/name` of the Loop's only kind.
Woken: TypeAlias = "Key | Object | str"
Events: TypeAlias = "AsyncIterable[Woken] | Iterable[Woken]"
Source: TypeAlias = "Callable[[LoopContext], Events]"


async def listen(runner: Runner, source: Source) -> None:
    """Wake what `source` yields until it ends. One that fails is started again."""
    name, failures = runner.loop.name, 0
    label = getattr(source, "__name__", "a source")
    while True:
        began = time.monotonic()
        try:
            async with aclosing(_each(source(runner.context))) as events:
                async for event in events:
                    try:
                        _wake(runner, event)
                    except InputError as error:
                        # One odd message must not cost the connection, and the messages behind it.
                        _log.warning("%s: %s yielded %s", name, label, error)
                    # A source that never waits would otherwise keep the passes from running.
                    await asyncio.sleep(0)
            return
        except (Exception, asyncio.CancelledError):
            task = asyncio.current_task()
            if task and task.cancelling():
                raise asyncio.CancelledError from None
            failures = 1 if time.monotonic() - began > _STEADY_SECONDS else failures + 1
            first, most = runner.loop.backoff
            pause = backoff(failures, first=first, most=most)
            _log.exception("%s: %s failed (next try in %.1fs)", name, label, pause)
        await asyncio.sleep(pause)


def _wake(runner: Runner, event: object) -> None:
    if isinstance(event, Object):
        event = Key.of(event)
    elif isinstance(event, str):
        event = _key_named(runner, event)
    if not isinstance(event, Key):
        raise InputError(f'a {type(event).__name__}; yield "namespace/name", an Object or a Key')
    served = runner.runtime.settings.namespaces
    if not served or event.namespace in (None, *served):
        runner.enqueue(event)


def _key_named(runner: Runner, text: str) -> Key:
    if len(runner.loop.kinds) != 1:
        raise InputError(f"{text!r}, which does not say of which kind: yield a Key")
    (kind,) = runner.loop.kinds
    namespace, _, name = text.rpartition("/")
    resource = runner.context.cache(kind).resource
    if resource and not resource.namespaced:
        return Key(kind, None, name)
    if not (namespace and name):
        raise InputError(f'{text!r}; write "namespace/name"')
    return Key(kind, namespace, name)


async def _each(events: Events) -> AsyncGenerator[object, None]:
    if isinstance(events, AsyncIterable):
        try:
            async for event in events:
                yield event
        finally:
            if isinstance(events, AsyncGenerator):
                await events.aclose()
    else:
        blocking = iter(events)
        while (found := await _next_in_thread(blocking)) is not _END:
            yield found


def _next_in_thread(events: Iterator[Woken]) -> asyncio.Future[object]:
    answer: Future[object] = Future()
    answer.set_running_or_notify_cancel()

    def step() -> None:
        # The event loop may have closed while the source waited.
        with suppress(RuntimeError):
            try:
                answer.set_result(next(events, _END))
            except Exception as error:
                answer.set_exception(error)

    # Not the default executor: the process would wait at its exit for a message that never comes.
    threading.Thread(target=step, name="finis-source", daemon=True).start()
    return asyncio.wrap_future(answer)
