"""A PostgreSQL on loopback that asks for passwords."""

import contextlib
import os
import pwd
import secrets
import signal
import socket
import sys
import tempfile
from pathlib import Path

import psycopg

from finis.testing import eventually
from finis.testing._processes import ProcessGroup
from tests.support.conda import install_in

_AS_USER = """
import os, sys
os.setgroups([]); os.setgid(int(sys.argv[2])); os.setuid(int(sys.argv[1]))
os.execv(sys.argv[3], sys.argv[3:])
"""


@contextlib.contextmanager
def postgres_server():
    """Yields the URL of its superuser."""
    with (
        tempfile.TemporaryDirectory(prefix="finis-postgres-") as scratch,
        ProcessGroup(home := Path(scratch)) as group,
        socket.socket() as reserved,
    ):
        # Not in the cache, which for root is out of every other user's reach.
        install_in(prefix := home / "prefix", "postgresql 17.*", "postgresql-17")
        launcher, log, password = [], home / "log", secrets.token_hex()
        (home / "password").write_text(password)
        if os.geteuid() == 0:
            # PostgreSQL refuses root. The prefix's files are hard links, and stay root's.
            nobody = pwd.getpwnam("nobody")
            for path in (*home.glob("**/"), home / "password"):
                os.lchown(path, nobody.pw_uid, nobody.pw_gid)
            launcher = [sys.executable, "-ISc", _AS_USER, str(nobody.pw_uid), str(nobody.pw_gid)]

        def start(program, *arguments):
            command = [*launcher, prefix / "bin" / program, "-D", "data", *arguments]
            return group.spawn(command, log, env={"TZ": "GMT"}, cwd=home)

        login = ("--username=admin", "--pwfile=password", "--auth=scram-sha-256")
        made = start("initdb", *login, "--no-locale", "--encoding=UTF8", "--no-sync")
        assert made.wait() == 0, log.read_text()

        # Bound but not listening: PostgreSQL can take the port, and nothing else is given it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        url = f"postgresql://admin:{password}@127.0.0.1:{port}/postgres"
        server = start("postgres", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F")

        def answers():
            if server.poll() is not None:
                raise RuntimeError(log.read_text())
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url):
                return True

        try:
            eventually(answers, "PostgreSQL to start")
            yield url
        finally:
            # SIGKILL would leave its shared memory behind.
            server.send_signal(signal.SIGQUIT)
            server.wait()
