"""A locked file that tells other processes on this machine whether a Lease's holder still lives.

The system drops the lock when the process ends, however it ends. So a restart need not wait for
the Lease of its predecessor to run out. Without such a file, the Lease alone decides.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO

with suppress(ImportError):  # Windows has none.
    import fcntl

# The holder's watchdog touches the file four times a second while a handler runs.
_FRESH_SECONDS = 3


class Presence:
    def __init__(self, identity: str) -> None:
        self._identity = identity
        self._file: BinaryIO | None = None

    def show(self) -> None:
        """Call it before the Lease names this holder."""
        with suppress(OSError):
            if self._file is None:
                self._file = _path(self._identity).open("xb")
                fcntl.flock(self._file, fcntl.LOCK_EX)
                os.utime(self._file.fileno(), (0, 0))

    def note_work(self) -> None:
        """Say that a handler is running, which a blocked or cut-off process cannot by its Lease."""
        with suppress(OSError, ValueError):
            if file := self._file:
                os.utime(file.fileno())

    def end(self, *, released: bool) -> None:
        """Nothing acts any more. The file stays as proof of that while the Lease says otherwise."""
        if self._file:
            if released:
                forget(self._identity)
            self._file.close()
            self._file = None


def is_acting(identity: str) -> bool | None:
    """Whether that holder runs a handler or has ended; None if this machine cannot tell."""
    try:
        # Whatever another user has put there must neither block this nor be believed.
        descriptor = os.open(_path(identity), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.getuid():
            return None
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return time.time() - status.st_mtime < _FRESH_SECONDS or None
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return False


def forget(identity: str) -> None:
    with suppress(OSError):
        _path(identity).unlink()


def _path(identity: str) -> Path:
    if not sys.modules.get("fcntl"):
        raise OSError("there is no flock")
    name = blake2b(identity.encode(), digest_size=16).hexdigest()
    return Path(tempfile.gettempdir(), f"finis-{name}.lock")
