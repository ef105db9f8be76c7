"""A program under measurement, as a process of its own with a user of its own."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, grant, rule
from tests.support.command import Background

PROGRAMS = Path(__file__).with_name("operators")
PEERS = Path(os.environ.get("FINIS_BENCH_PEERS") or ROOT / ".venv-peers")
PEER_VERSIONS = ["kopf==1.45.2", "kubernetes==37.0.3"]


def peer_python():
    """The interpreter of an environment that has the peers and not finis."""
    python = PEERS / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_VERSIONS], check=True)
    return python


class Measured(Background):
    def __init__(self, plane, namespace, program, *arguments, peer=False, **env):
        # One account for each run, so that the audit log tells whose a request was.
        self.user = f"system:serviceaccount:{namespace}:bench"
        kubeconfig = plane.service_account_kubeconfig("bench", namespace=namespace)
        grant(plane, self.user, [rule("*", "*", "*")])
        env |= {
            "NAMESPACE": namespace,
            "SERVER": plane.server,
            "CA": plane.ca_file,
            "TOKEN": plane.service_account_token("bench", namespace=namespace),
        }
        python = peer_python() if peer else sys.executable
        super().__init__([python, PROGRAMS / program, *arguments], kubeconfig=kubeconfig, env=env)

    def cpu_seconds(self):
        """User and system time since its start."""
        fields = self._proc("stat").rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def mebibytes(self, field="VmHWM"):
        """Resident memory: the peak, or with VmRSS the present."""
        return int(self._proc("status").partition(f"{field}:")[2].split()[0]) / 1024

    def _proc(self, name):
        return Path(f"/proc/{self.process.pid}/{name}").read_text()
