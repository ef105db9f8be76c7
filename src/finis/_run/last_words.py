"""Ending a process whose handlers outlive its Lease, and recording the late ones afterwards.

A thread cannot be stopped, and must not go on while the record is written. `exec` ends every
thread at once, and keeps the process, which may be a container's first, for that one write.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import signal
import sys
import tempfile
from typing import NoReturn

from finis._client.connect import connect
from finis._kube.config import Config
from finis._loop.record.entries import Making
from finis._loop.record.late import keep_as_orphans
from finis._run import logs

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m.main()"


def exit_now(config: Config, late: list[Making]) -> NoReturn:
    try:
        if late:
            # It has no name, since it holds the credentials. A pipe would block on large objects.
            with tempfile.TemporaryFile() as file:
                pickle.dump((config, late, logs.format_in_use()), file)
                file.seek(0)
                os.dup2(file.fileno(), 0)
                # The mask outlasts `exec`. It ends by itself, within a Pod's default grace period.
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
                os.execv(sys.executable, [sys.executable, "-c", _PROGRAM, *sys.path])
    finally:
        os._exit(1)


def main() -> NoReturn:
    config, late, log_format = pickle.load(sys.stdin.buffer)
    logs.set_up(log_format, None)

    async def record() -> None:
        async with connect(lambda: config) as kube:
            await keep_as_orphans(kube._api, late)

    asyncio.run(record())
    sys.exit(1)
