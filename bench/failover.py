"""How long a standby takes to begin its first pass, after each way of losing the leader.

    python -m bench.failover [OBJECTS [ROUNDS]]

Both replicas have the default timings. Each object is written to every two seconds throughout.
"""

import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from finis.testing import ControlPlane, FaultProxy
from tests.loop.replicas import Replicas, seconds
from tests.support import eventually, new_namespace


def hand_over(plane, fault, objects):
    """Seconds until the standby's first pass, and the passes that began without the Lease."""
    namespace = new_namespace(plane)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        proxy = stack.enter_context(FaultProxy(plane.kubeconfig))
        replicas = stack.enter_context(Replicas(plane, namespace, folder, echo=False))
        replicas.load(*(f"object-{n}" for n in range(objects)))
        through = proxy.kubeconfig if fault == "cut" else None
        leader = replicas.start("leader", duration=15, every=2, kubeconfig=through)
        replicas.first_pass("leader")
        replicas.standby("standby", duration=15, every=2)
        # Just after a renewal, which is the worst moment.
        before = replicas.lease()["renewTime"]
        eventually(lambda: replicas.lease()["renewTime"] != before)
        began = time.time()
        if fault == "cut":
            stack.enter_context(proxy.cut())
        else:
            leader.process.send_signal(signal.Signals[fault])
        renewed = seconds(replicas.lease()["renewTime"])
        first = replicas.first_pass("standby")
        leader.process.send_signal(signal.SIGCONT)
        leader.wait()
        won = seconds(replicas.lease()["acquireTime"])
        late = sum(entry.time > min(renewed + 10, won) for entry in replicas.begun("leader"))
        early = sum(entry.time < won for entry in replicas.begun("standby"))
        return first - began, late + early


def main(objects=100, rounds=2):
    with ControlPlane() as plane:
        for fault in ("SIGTERM", "SIGKILL", "SIGSTOP", "cut"):
            results = [hand_over(plane, fault, objects) for _ in range(rounds)]
            times = ", ".join(f"{taken:.2f} s" for taken, _ in results)
            strays = sum(stray for _, stray in results)
            print(f"{fault:8} {times}; passes without the Lease: {strays}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
