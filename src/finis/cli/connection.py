"""The connection options of a command, and running its work with them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from finis._base.errors import Error
from finis._kube.overrides import Overrides
from finis.cli.output import warn

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager

    from finis._client.client import Client
    from finis._kube.config import Config

T = TypeVar("T")


class Connection(NamedTuple):
    """The connection options as given. `namespace` is None without `-n`."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    request_timeout: float = 30
    warnings_as_errors: bool = False
    overrides: Overrides = Overrides()

    @classmethod
    def take(cls, params: dict[str, Any]) -> Connection:
        """Remove these options from a command's parsed parameters."""

        def given(names: tuple[str, ...]) -> dict[str, Any]:
            return {name: value for name in names if (value := params.pop(name, None)) is not None}

        return cls(**given(cls._fields), overrides=Overrides(**given(Overrides._fields)))

    def config(self) -> Config:
        from finis._kube.config import load

        return load(self.kubeconfig, self.context, self.overrides)

    def open(self, **options: Any) -> AbstractAsyncContextManager[Client]:
        """`finis.connect` with these options. The server's warnings go to standard error."""
        from finis._client.connect import connect

        own = {"namespace": self.namespace, "request_timeout": self.request_timeout}
        return connect(kubeconfig=self.config, **{**own, "on_warning": warn, **options})

    def run(self, work: Callable[[Client], Awaitable[T]], **options: Any) -> T:
        """Connect, and run `work`. Ctrl-C or SIGTERM cancels it, and raises `KeyboardInterrupt`."""
        import asyncio
        import signal

        warned = False

        def on_warning(text: str) -> None:
            nonlocal warned
            warned = True
            warn(text)

        async def connected() -> T:
            task = asyncio.current_task()
            assert task
            # What a CI job's time limit sends. It deserves the report that Ctrl-C gets.
            soon = task.get_loop().call_soon_threadsafe
            signal.signal(signal.SIGTERM, lambda *_: soon(task.cancel))
            async with self.open(**{"on_warning": on_warning, **options}) as kube:
                return await work(kube)

        before = signal.getsignal(signal.SIGTERM)
        try:
            result = asyncio.run(connected())
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            signal.signal(signal.SIGTERM, before)
        if warned and self.warnings_as_errors:
            raise Error("the server sent a warning, and --warnings-as-errors is set")
        return result
