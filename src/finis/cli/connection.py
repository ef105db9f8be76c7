"""The connection options of a command, and running its work with them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from finis.cli.output import warn

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager

    from finis._client.client import Client

T = TypeVar("T")


class Connection(NamedTuple):
    """The connection options as given. `namespace` is None without `-n`."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    as_user: str | None = None
    as_groups: tuple[str, ...] = ()
    request_timeout: float = 30

    @classmethod
    def take(cls, params: dict[str, Any]) -> Connection:
        """Remove these options from a command's parsed parameters."""
        given = {name: params.pop(name, None) for name in cls._fields}
        return cls(**{name: value for name, value in given.items() if value is not None})

    def open(self, **overrides: Any) -> AbstractAsyncContextManager[Client]:
        """`finis.connect` with these options. The server's warnings go to standard error."""
        from finis._client.connect import connect

        return connect(**{**self._asdict(), "on_warning": warn, **overrides})

    def run(self, work: Callable[[Client], Awaitable[T]], **overrides: Any) -> T:
        """Connect, and run `work`. Ctrl-C or SIGTERM cancels it, and raises `KeyboardInterrupt`."""
        import asyncio
        import signal

        async def connected() -> T:
            task = asyncio.current_task()
            assert task
            # What a CI job's time limit sends. It deserves the report that Ctrl-C gets.
            soon = task.get_loop().call_soon_threadsafe
            signal.signal(signal.SIGTERM, lambda *_: soon(task.cancel))
            async with self.open(**overrides) as kube:
                return await work(kube)

        before = signal.getsignal(signal.SIGTERM)
        try:
            return asyncio.run(connected())
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            signal.signal(signal.SIGTERM, before)
