"""Run the finis command on a terminal."""

import os
import pty
import select
import subprocess
import sys
from contextlib import suppress

from tests.support import eventually
from tests.support.command import FINIS

# The terminal has to be the controlling one for Ctrl-C to become a signal.
_LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    """`output` is all that was written to it, escape sequences included."""

    def __init__(self, *arguments, kubeconfig=None, env=None):
        self._master, slave = pty.openpty()
        self._written = b""
        settings = {"TERM": "xterm", "COLUMNS": "160", "KUBECONFIG": str(kubeconfig or "")}
        self._process = subprocess.Popen(
            [sys.executable, "-c", _LOGIN, FINIS, *map(str, arguments)],
            stdin=slave,
            env={**os.environ, **settings, **(env or {})},
        )
        os.close(slave)

    @property
    def output(self):
        with suppress(OSError, ValueError):  # The command has ended.
            while select.select([self._master], [], [], 0)[0] and (
                chunk := os.read(self._master, 65536)
            ):
                self._written += chunk
        return self._written.decode(errors="replace")

    def type(self, text):
        os.write(self._master, text.encode())

    def wait_for(self, text):
        eventually(lambda: text in self.output, f"{text!r} on the terminal")

    def wait(self):
        # Reading keeps the command from blocking on a full terminal.
        eventually(lambda: (self.output, self._process.poll())[1] is not None, "the command to end")
        assert "Traceback" not in self.output
        return self._process.returncode

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        self._process.kill()
        self._process.wait()
        output = self.output
        if failed:
            print(f"--- the terminal\n{output}")
        os.close(self._master)
        self._master = -1
