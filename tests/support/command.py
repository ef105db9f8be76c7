"""Run the finis command, or a Python script, as a user would: in a process of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from finis.testing import eventually
from finis.testing._processes import ProcessGroup

ROOT = Path(__file__).parents[2]
FINIS = Path(sys.executable).with_name("finis")


def run_finis(*arguments, kubeconfig=None, input="", env=None, cwd=None, timeout=180):
    """Return the CompletedProcess, with text output. A traceback fails the test."""
    done = subprocess.run(
        [FINIS, *map(str, arguments)],
        input=input.encode() if isinstance(input, str) else input,
        env=_environment(kubeconfig, env),
        cwd=cwd,
        capture_output=True,
        timeout=timeout,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback (most recent call last)" not in done.stderr, done.stderr
    return done


def start_finis(*arguments, **options):
    return Background([FINIS, *arguments], **options)


def start_python(*arguments, **options):
    return Background([sys.executable, *arguments], **options)


class Background:
    """A process that is killed when its `with` block ends, or pytest does."""

    def __init__(self, command, *, kubeconfig=None, env=None, cwd=None):
        self._folder = tempfile.TemporaryDirectory(prefix="finis-test-")
        self._log = Path(self._folder.name) / "output"
        self._group = ProcessGroup(Path(self._folder.name))
        self.process = self._group.spawn(
            list(map(str, command)), self._log, env=_environment(kubeconfig, env), cwd=cwd
        )

    @property
    def output(self):
        """Standard output and standard error so far."""
        return self._log.read_text(errors="replace") if self._log.exists() else self._final

    def wait_for(self, text, timeout=90):
        def printed():
            ended = self.process.poll() is not None
            if ended and text not in self.output:
                raise RuntimeError(f"the process ended without printing {text!r}:\n{self.output}")
            return text in self.output

        eventually(printed, f"{text!r} in the output", timeout=timeout)

    def wait(self, timeout=90):
        return self.process.wait(timeout)

    def terminate(self):
        """Send SIGTERM and return the exit code."""
        self.process.terminate()
        return self.wait()

    def kill(self):
        self.process.kill()
        self.wait()

    def close(self):
        self._group.close()
        self._final = self.output
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        self.close()
        if failed:
            print(f"--- output of {' '.join(self.process.args)}\n{self.output}")


def _environment(kubeconfig, extra):
    given = {"KUBECONFIG": kubeconfig} if kubeconfig else {}
    added = {name: str(value) for name, value in {**given, **(extra or {})}.items()}
    return {**os.environ, "PYTHONUNBUFFERED": "1", **added}
