"""Child processes that cannot outlive their parent."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from finis.testing._binaries import PlaneError


class ProcessGroup:
    """Processes that die on `close`, or when this process ends, however it ends.

    They are a process group of their own, so Ctrl-C reaches only their parent, which can still use
    them while it winds down. If the parent is killed, `scratch` is removed too.
    """

    def __init__(self, scratch: Path | None = None) -> None:
        if os.name != "posix":
            raise PlaneError("the demo and the local control plane need Linux or macOS, or WSL")
        script = Path(__file__).with_name("_reaper.py")
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(os.getpid()), *([scratch] if scratch else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._members: list[subprocess.Popen[bytes]] = []

    def spawn(
        self,
        command: Sequence[str | Path],
        log: Path,
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> subprocess.Popen[bytes]:
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                process_group=self._reaper.pid,
            )
        self._members.append(process)
        return process

    def close(self) -> None:
        # Until the reaper is waited for, its ID cannot pass to a stranger's group.
        if self._reaper.returncode is None:
            # macOS refuses to signal a group of which only zombies are left.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._reaper.pid, signal.SIGKILL)
            for process in self._members:
                process.wait()
            self._reaper.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
