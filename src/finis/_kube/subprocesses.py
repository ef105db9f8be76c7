"""Ending the programs that finis runs: credential plugins and helm."""

from __future__ import annotations

import asyncio
from contextlib import suppress


async def kill(process: asyncio.subprocess.Process) -> None:
    """Kill it, if it still runs."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            process.kill()
        # Bounded: wait() also waits for any child of the program that holds its output open.
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), 1)
