"""Failover between real processes, with the default timings. bench/failover.py times it.

Each scenario mostly waits for a Lease to run out, so they all run side by side.
"""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from finis.testing import FaultProxy
from finis.testing._processes import ProcessGroup
from tests.loop.replicas import Replicas, port_of, scrape, seconds
from tests.support import eventually, new_namespace

NAMES = ["a", "b", "c"]


def losing_the_leader(fault, replicas, folder):
    replicas.load(*NAMES)
    proxy = replicas.enter_context(FaultProxy(replicas.plane.kubeconfig))
    leader = replicas.start("leader", kubeconfig=proxy.kubeconfig, every=1)
    replicas.first_pass("leader")
    standby = replicas.standby("standby", every=1)
    assert scrape(port_of(leader))("leader_election_master_status", name="lock") == 1
    assert scrape(port_of(standby))("leader_election_master_status", name="lock") == 0
    assert scrape(port_of(standby))("finis_cached_objects") == len(NAMES)
    leases = [replicas.lease()]
    if fault == "cut":
        replicas.enter_context(proxy.cut())
    else:
        leader.process.send_signal(signal.Signals[fault])

    def taken_over():
        leases.append(replicas.lease())
        return leases[-1]["leaseTransitions"]

    eventually(taken_over)
    renewed, won = seconds(leases[-2]["renewTime"]), seconds(leases[-1]["acquireTime"])
    leader.process.send_signal(signal.SIGCONT)
    assert leader.wait() == (-signal.SIGKILL if fault == "SIGKILL" else 1)
    assert renewed + 15 <= won <= replicas.first_pass("standby")
    # Its term is 10 s. A pass is let in a moment before its handler reads the clock.
    assert replicas.begun("leader")[-1].time < renewed + 11


def outliving_the_lease(how, replicas, folder):
    replicas.load("hangs", how=how)
    proxy = replicas.enter_context(FaultProxy(replicas.plane.kubeconfig))
    leader = replicas.start("leader", kubeconfig=proxy.kubeconfig)
    replicas.first_pass("leader")
    with proxy.cut():
        assert leader.wait() == 1
    assert "/hangs: exiting, since its handler still runs" in leader.output
    return leader.output


def handing_over(replicas, folder):
    replicas.load(*NAMES)
    leader = replicas.start("leader", duration=3600)
    replicas.first_pass("leader")
    replicas.standby("standby", duration=3600)
    assert leader.terminate() == 0
    began = replicas.first_pass("standby")
    assert max(e.time for e in replicas.journal() if e.replica == "leader") < began
    assert replicas.lease()["leaseTransitions"] == 1


def stopping_with_a_thread_at_work(replicas, folder):
    replicas.load("hangs", how="thread")
    leader = replicas.start("leader")
    replicas.first_pass("leader")
    assert leader.terminate() == 0
    (cancelled,) = (entry.time for entry in replicas.journal() if entry.event == "end")
    assert seconds(replicas.lease()["renewTime"]) > cancelled
    assert replicas.lease()["holderIdentity"]


def against_client_go(replicas, folder):
    replicas.load("object")
    first = replicas.start("first")
    replicas.first_pass("first")
    ours, log = replicas.lease()["holderIdentity"], folder / "manager.log"
    command = [
        str(replicas.plane.binaries / "kube-controller-manager"),
        f"--kubeconfig={replicas.plane.kubeconfig}",
        f"--leader-elect-resource-namespace={replicas.namespace}",
        "--leader-elect-resource-name=lock",
        "--leader-elect-lease-duration=12s",
        "--leader-elect-renew-deadline=10s",
        "--leader-elect-retry-period=250ms",
        "--secure-port=0",
        "--controllers=ttl",
    ]

    def holds_on(holder, since, duration):
        """It renews the Lease for longer than a rival who ignored that would wait."""
        eventually(lambda: seconds(replicas.lease()["renewTime"]) > since + duration + 1)
        assert replicas.lease()["holderIdentity"] == holder

    with ProcessGroup(None) as group:
        manager = group.spawn(command, log, env={})
        eventually(lambda: "to acquire leader lease" in log.read_text())
        holds_on(ours, time.time(), 15)
        assert first.terminate() == 0
        theirs = eventually(lambda: replicas.lease()["holderIdentity"])
        assert theirs != ours
        replicas.standby("second")
        holds_on(theirs, time.time(), 12)
        assert not replicas.begun("second")
        manager.kill()
        manager.wait()
        replicas.plane.request(
            "PATCH", f"{replicas.leases}/lock", {"spec": {"leaseDurationSeconds": 1}}
        )
        replicas.first_pass("second")
    assert replicas.lease()["leaseTransitions"] == 2


FAULTS = ("SIGSTOP", "SIGKILL", "cut")
SCENARIOS = {
    "client-go": against_client_go,
    **{fault: partial(losing_the_leader, fault) for fault in FAULTS},
    **{how: partial(outliving_the_lease, how) for how in ("thread", "block")},
    "SIGTERM": handing_over,
    "lingering": stopping_with_a_thread_at_work,
}


@pytest.fixture(scope="module")
def outcome(control_plane, tmp_path_factory):
    def play(scenario, folder):
        with Replicas(control_plane, new_namespace(control_plane), folder) as replicas:
            return scenario(replicas, folder)

    with ThreadPoolExecutor(len(SCENARIOS)) as pool:
        playing = {
            name: pool.submit(play, scenario, tmp_path_factory.mktemp(name))
            for name, scenario in SCENARIOS.items()
        }
        yield lambda name: playing[name].result()


@pytest.mark.parametrize("fault", FAULTS)
def test_guarantee_10_one_actor_per_object(outcome, fault):
    outcome(fault)


@pytest.mark.parametrize("how", ["thread", "block"])
def test_guarantee_10_exits_if_a_handler_outlives_the_lease(outcome, how):
    outcome(how)


def test_a_handler_that_blocks_the_event_loop_is_shown_with_its_line(outcome):
    assert "/hangs: the handler has blocked the event loop" in outcome("block")
    assert "time.sleep(3600)" in outcome("block")


def test_sigterm_hands_over_without_waiting_for_the_lease_to_run_out(outcome):
    outcome("SIGTERM")


def test_the_lease_is_not_released_while_a_thread_still_works(outcome):
    outcome("lingering")


def test_client_go_honours_our_lease_and_we_honour_its(outcome):
    outcome("client-go")
