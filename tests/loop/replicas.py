"""Start replicas of replica.py, and read what their handlers and their ports say."""

import re
import urllib.error
import urllib.request
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support import eventually, get, start_finis

SCRIPT = Path(__file__).with_name("replica.py")


class Entry(NamedTuple):
    time: float
    replica: str
    event: str
    name: str


class Replicas(ExitStack):
    def __init__(self, plane, namespace, folder, *, echo=True):
        super().__init__()
        self.echo = echo
        self.plane, self.namespace = plane, namespace
        self.leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._journal = folder / "journal"
        self._journal.touch()

    def load(self, *names, how="on"):
        for name in names:
            metadata = {"name": name, "labels": {"load": how}}
            path = f"/api/v1/namespaces/{self.namespace}/configmaps"
            self.plane.request("POST", path, {"metadata": metadata})

    def start(self, name, *flags, duration=15, kubeconfig=None, script=SCRIPT, every=0.3):
        process = self.enter_context(
            start_finis(
                *("run", script, "-n", self.namespace, "--listen", "127.0.0.1:0", *flags),
                *("--lease", f"{self.namespace}/lock", "--lease-duration", duration),
                kubeconfig=kubeconfig or self.plane.kubeconfig,
                env={"REPLICA": name, "JOURNAL": self._journal, "EVERY": every},
            )
        )
        self.callback(lambda: print(f"--- {name}\n{process.output[-3000:]}") if self.echo else None)
        return process

    def standby(self, name, *flags, **options):
        process = self.start(name, *flags, **options)
        process.wait_for("standing by")
        eventually(lambda: fetch(port_of(process), "/readyz")[0] == 200, "warm caches")
        return process

    def journal(self):
        lines = (line.split() for line in self._journal.read_text().split("\n")[:-1])
        return [Entry(float(time), *rest) for time, *rest in lines]

    def begun(self, replica):
        return [e for e in self.journal() if (e.replica, e.event) == (replica, "begin")]

    def first_pass(self, replica):
        return eventually(lambda: self.begun(replica), f"a pass on {replica}")[0].time

    def lease(self, name="lock"):
        return (get(self.plane, f"{self.leases}/{name}") or {}).get("spec", {})


def seconds(stamp):
    return datetime.fromisoformat(stamp).timestamp()


def port_of(process):
    process.wait_for("/metrics on")
    return port_in(process.output)


def port_in(log):
    return int(re.search(r"/metrics on http://127.0.0.1:(\d+)", log)[1])


def fetch(port, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=60) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def scrape(port):
    """A function that gives the sum of the samples of a name and labels, or None without any."""
    families = list(text_string_to_metric_families(fetch(port, "/metrics")[1]))

    def value(metric, **labels):
        found = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == metric and labels.items() <= sample.labels.items()
        ]
        return sum(found) if found else None

    return value
