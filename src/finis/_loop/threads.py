"""The handlers that run in threads. Cancelling a pass does not stop one, so the Lease asks here."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from finis._loop.writes import Pass, current_pass

busy: dict[int, Pass | None] = {}


@contextmanager
def handler_thread() -> Iterator[None]:
    """Enter this in the thread, around the author's function."""
    busy[threading.get_ident()] = current_pass.get()
    try:
        yield
    finally:
        del busy[threading.get_ident()]
