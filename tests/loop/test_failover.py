"""Leader election, between real processes. bench/failover.py times it at full size."""

import asyncio
import signal
import time
from datetime import UTC, datetime, timedelta

import pytest

import finis
from finis._loop.lease import holders
from finis.kinds import ConfigMap
from finis.testing._processes import ProcessGroup
from tests.loop.replicas import port_of, scrape, seconds
from tests.loop.serving import config_map, serving
from tests.support import eventually, rule, unique, until, user_with_role

NAMES = [f"object-{n}" for n in range(8)]


def test_guarantee_10_one_actor_per_object(replicas, proxy):
    """Through a pause, a cut and a kill, passes begin only on the replica with the Lease."""
    replicas.load(*NAMES)
    paused = replicas.start("paused")
    replicas.first_pass("paused")
    cut = replicas.standby("cut", kubeconfig=proxy.kubeconfig)
    assert scrape(port_of(paused))("leader_election_master_status", name="lock") == 1
    assert scrape(port_of(cut))("leader_election_master_status", name="lock") == 0
    assert scrape(port_of(cut))("finis_cached_objects") == len(NAMES)
    won = {"paused": seconds(replicas.lease()["acquireTime"])}
    renewed = {}

    def fail_over(old, new):
        def last_renewal():
            lease = replicas.lease()
            if lease["leaseTransitions"] < len(won):
                renewed[old] = seconds(lease["renewTime"])
            return replicas.begun(new)

        eventually(last_renewal)
        won[new] = seconds(replicas.lease()["acquireTime"])
        assert won[new] >= renewed[old] + 6

    paused.process.send_signal(signal.SIGSTOP)
    fail_over("paused", "cut")
    paused.process.send_signal(signal.SIGCONT)
    assert paused.wait() == 1
    assert "lock" in paused.output.splitlines()[-1]

    killed = replicas.standby("killed")
    with proxy.cut():
        fail_over("cut", "killed")
        assert cut.wait() == 1

    replicas.standby("last")
    killed.kill()
    fail_over("killed", "last")

    for replica, since in won.items():
        began = [entry.time for entry in replicas.begun(replica)]
        # It may act for two thirds of the duration; the rest is room for a slow test machine.
        assert since <= began[0] <= began[-1] <= renewed.get(replica, time.time()) + 5


async def test_guarantee_10_no_pass_and_no_write_after_the_deadline(proxy, kube, namespace):
    """The event loop is held up past the deadline, so that only the fence stands in the way."""
    first, second = [await kube.create(config_map(name, load="on")) for name in ("a", "b")]
    passes, refused = [], []

    async def handle(key, ctx):
        passes.append(key.name)
        election = ctx._runner.runtime.election
        election.deadline -= 15
        try:
            await ctx.kube.patch(first, {"data": {"late": "yes"}})
        except finis.Error as error:
            refused.append(str(error))

    loop = finis.Loop("fenced", [ConfigMap], handle, selector="load")
    options = {"namespace": namespace, "lease": "lock", "workers": 1}
    with pytest.raises(finis.Error, match=f"lost Lease {namespace}/lock"):
        await finis.serve(loop, kubeconfig=proxy.kubeconfig, **options)
    assert passes == ["a"]
    assert refused == [f"this replica does not hold Lease {namespace}/lock, and may not act"]
    assert proxy.count(verb="write", resource="configmaps") == 0
    assert (await kube.refresh(second)).resource_version == second.resource_version


@pytest.mark.parametrize("how", ["thread", "block"])
def test_guarantee_10_exits_if_a_handler_outlives_the_lease(replicas, proxy, how):
    replicas.load("hangs", how=how)
    leader = replicas.start("leader", kubeconfig=proxy.kubeconfig, duration=3)
    replicas.first_pass("leader")
    with proxy.cut():
        assert leader.wait() == 1
    assert "/hangs: exiting, since its handler still runs" in leader.output
    if how == "block":
        assert "blocked the event loop" in leader.output
        assert "time.sleep(3600)" in leader.output


def test_sigterm_hands_over_without_waiting_for_the_lease_to_run_out(replicas):
    replicas.load(*NAMES)
    leader = replicas.start("leader", duration=3600)
    replicas.first_pass("leader")
    replicas.standby("standby", duration=3600)
    assert leader.terminate() == 0
    began = replicas.first_pass("standby")
    assert max(e.time for e in replicas.journal() if e.replica == "leader") < began
    assert replicas.lease()["leaseTransitions"] == 1


def test_the_lease_is_not_released_while_a_thread_still_works(replicas):
    replicas.load("hangs", how="thread")
    leader = replicas.start("leader")
    replicas.first_pass("leader")
    leader.process.terminate()
    ended = eventually(lambda: [e.time for e in replicas.journal() if e.event == "end"])[0]
    eventually(lambda: seconds(replicas.lease()["renewTime"]) > ended + 0.5)
    assert replicas.lease()["holderIdentity"]


def foreign_lease(replicas, skew, duration=3):
    renewed = (datetime.now(UTC) + skew).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    spec = {"holderIdentity": "other", "leaseDurationSeconds": duration, "renewTime": renewed}
    replicas.plane.request("POST", replicas.leases, {"metadata": {"name": "lock"}, "spec": spec})


@pytest.mark.parametrize(("hours", "deleted"), [(-5, False), (5, False), (0, True)])
async def test_a_lease_lasts_its_duration_whatever_its_holders_clock_says(
    replicas, kube, caplog, hours, deleted
):
    caplog.set_level("INFO")
    began = []

    async def handle(key, ctx):
        began.append(time.monotonic())

    started = time.monotonic()
    foreign_lease(replicas, timedelta(hours=hours), duration=2)
    async with serving(kube, finis.Loop("skewed", [ConfigMap], handle), lease="lock"):
        await until(lambda: "is held by other" in caplog.text)
        if deleted:
            replicas.plane.request("DELETE", f"{replicas.leases}/lock")
        await until(lambda: began)
    assert began[0] - started >= 2


async def test_a_standby_with_a_stalled_watch_does_not_act_on_what_it_last_saw(
    replicas, kube, proxy
):
    old = await kube.create(config_map("reborn", load="on"))
    gone = await kube.create(config_map("gone", load="on"))
    foreign_lease(replicas, timedelta(), duration=3600)
    seen = []

    async def handle(key, ctx):
        seen.append([obj.uid for obj in ctx.cache(ConfigMap).list()])

    async with finis.connect(proxy.kubeconfig) as standby:
        loop = finis.Loop("stale", [ConfigMap], handle, selector="load")
        with proxy.hold_watches(resource="configmaps"):
            async with serving(standby, loop, lease="lock"):
                await until(lambda: proxy.count(verb="watch", resource="configmaps"))
                await kube.delete(gone)
                await kube.delete(old)
                new = await kube.create(config_map("reborn", load="on"))
                released = {"spec": {"holderIdentity": ""}}
                replicas.plane.request("PATCH", f"{replicas.leases}/lock", released)
                await until(lambda: seen)
    assert seen[0] == [new.uid]


async def test_a_leader_outlasts_lost_replies_and_edits_but_not_a_usurper(replicas, proxy):
    async def handle(key, ctx):
        pass

    def renewed():
        before = replicas.lease().get("renewTime")
        return until(lambda: replicas.lease().get("renewTime") not in (before, None))

    path, loop = f"{replicas.leases}/lock", finis.Loop("steady", [ConfigMap], handle)
    options = {"namespace": replicas.namespace, "lease": "lock", "lease_duration": 6}
    task = asyncio.create_task(finis.serve(loop, kubeconfig=proxy.kubeconfig, **options))
    try:
        await renewed()
        fault = proxy.drop_reply(verb="update", resource="leases")
        await until(lambda: fault.hits)
        replicas.plane.request("PATCH", path, {"metadata": {"labels": {"team": "a"}}})
        await renewed()
        assert replicas.plane.request("GET", path)["metadata"]["labels"] == {"team": "a"}
        replicas.plane.request("DELETE", path)
        await renewed()
        assert not task.done()
        replicas.plane.request("PATCH", path, {"spec": {"holderIdentity": "usurper"}})
        with pytest.raises(finis.Error, match="it was given to usurper"):
            await task
    finally:
        task.cancel()
    assert replicas.lease()["holderIdentity"] == "usurper"


async def test_a_role_written_for_client_go_is_enough(replicas, kube):
    kubeconfig = user_with_role(
        replicas.plane,
        replicas.namespace,
        rule("get create update", "leases", "coordination.k8s.io"),
        rule("get list watch", "configmaps"),
    )
    foreign_lease(replicas, timedelta(), duration=1)
    passes, name = [], unique("plain")

    async def handle(key, ctx):
        passes.append(key)

    async with (
        finis.connect(kubeconfig) as limited,
        serving(limited, finis.Loop(name, [ConfigMap], handle), lease="lock"),
    ):
        await until(lambda: passes)
        (held,) = await holders(kube._api, [name])
        assert held.startswith(f"Lease {replicas.namespace}/lock is held by")
        assert await holders(kube._api, [name[:-1]]) == []
    assert await holders(kube._api, [name], f"{replicas.namespace}/lock") == []


def test_client_go_honours_our_lease_and_we_honour_its(replicas, control_plane, tmp_path):
    replicas.load("object")
    first = replicas.start("first")
    replicas.first_pass("first")
    ours, log = replicas.lease()["holderIdentity"], tmp_path / "manager.log"
    command = [
        str(control_plane.binaries / "kube-controller-manager"),
        f"--kubeconfig={control_plane.kubeconfig}",
        f"--leader-elect-resource-namespace={replicas.namespace}",
        "--leader-elect-resource-name=lock",
        "--leader-elect-lease-duration=5s",
        "--leader-elect-renew-deadline=4s",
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
        holds_on(ours, time.time(), 6)
        assert first.terminate() == 0
        theirs = eventually(lambda: replicas.lease()["holderIdentity"])
        assert theirs != ours
        replicas.standby("second")
        holds_on(theirs, time.time(), 5)
        assert not replicas.begun("second")
        manager.kill()
        replicas.first_pass("second")
    assert replicas.lease()["leaseTransitions"] == 2
