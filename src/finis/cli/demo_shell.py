"""The demo's terminal: it narrates, shows each command, and runs exactly what it shows."""

from __future__ import annotations

import shutil
import subprocess
import textwrap
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from finis._base.errors import Error
from finis.cli import output
from finis.testing._processes import ProcessGroup

_PATIENCE = 180
_SECONDS_TO_READ = 1.5


class Job:
    """A command in the background."""

    def __init__(self, command: str, process: subprocess.Popen[bytes], log: Path) -> None:
        self.command = command
        self.process = process
        self._log = log
        self._shown = 0

    @property
    def lines(self) -> list[str]:
        return self._log.read_text(errors="replace").split("\n")[:-1]

    def show(self) -> None:
        """Print what it has said since the last time."""
        for line in self.lines[self._shown :]:
            output.say(line)
            self._shown += 1

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            code = self.process.poll()
            if condition():
                return
            if code is not None or time.monotonic() > deadline:
                what = "got nowhere" if code is None else f"exited with status {code}"
                raise Error("\n".join([f"`{self.command}` {what}", *self.lines[-10:]]))
            time.sleep(0.1)


class Shell:
    def __init__(self, folder: Path, environment: Mapping[str, str], group: ProcessGroup) -> None:
        self.folder = folder
        self._environment = environment
        self._group = group
        self._jobs = 0

    def run(self, command: str, *, fails: bool = False) -> None:
        prompt(command)
        done = subprocess.run(
            command, shell=True, cwd=self.folder, env=self._environment, stdin=subprocess.DEVNULL
        )
        if bool(done.returncode) != fails:
            raise Error(f"`{command}` exited with status {done.returncode}")

    def start(self, command: str) -> Job:
        prompt(f"{command} &")
        self._jobs += 1
        log = self.folder / f".job-{self._jobs}"
        process = self._group.spawn(
            ["/bin/sh", "-c", f"exec {command}"], log, env=self._environment, cwd=self.folder
        )
        return Job(command, process, log)

    def ask(self, *words: str) -> str:
        """Run a command that is no part of the story, and return what it prints."""
        done = subprocess.run(
            words,
            cwd=self.folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise Error(f"`{' '.join(words)}` failed: {done.stderr.strip()}")
        return done.stdout


def heading(text: str) -> None:
    _pause()
    output.say()
    output.say((text, "bold cyan"))


def narrate(text: str) -> None:
    _pause()
    output.say()
    for line in textwrap.wrap(text, min(shutil.get_terminal_size().columns, 100) - 2):
        output.say((f"# {line}", "cyan"))


def prompt(command: str) -> None:
    output.say(("$ ", "dim"), (command, "bold"))


def _pause() -> None:
    if output.is_fancy():
        time.sleep(_SECONDS_TO_READ)
