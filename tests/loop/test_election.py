"""The rules of an election, inside one process. test_failover.py has real replicas."""

import asyncio
import socket
import time
from datetime import UTC, datetime, timedelta

import pytest

import finis
from finis._loop.claims import Claim
from finis._loop.lease import clock
from finis._retire.stopped import holders
from finis.kinds import ConfigMap
from tests.loop.serving import config_map, serving
from tests.support import rule, unique, until, user_with_role


@pytest.fixture(autouse=True)
def _no_exit(monkeypatch):
    """Here, the process that a lost Lease would end is pytest's."""
    monkeypatch.setattr("finis._run.watchdog.Watchdog._enforce_lease", lambda self: None)


async def test_guarantee_10_a_pass_does_not_resume_after_a_pause_past_the_deadline(kube):
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    steps = []

    def pause(election):
        theirs.send(b"the reply that the pass waits for")
        time.sleep(election.deadline - clock() + 0.05)

    async def handle(key, ctx):
        steps.append("began")
        event_loop = asyncio.get_running_loop()
        event_loop.call_soon(pause, ctx._runner.runtime.election)
        await event_loop.sock_recv(ours, 100)
        steps.append("resumed")

    loop = finis.Loop("paused", [ConfigMap], handle)
    with ours, theirs, pytest.raises(finis.Error, match="lost Lease"):
        await finis.serve(loop, kube=kube, namespace=kube.namespace, lease="a", lease_duration=9)
    assert steps == ["began"]


async def test_guarantee_10_no_pass_and_no_write_after_the_deadline(proxy, kube, namespace):
    """The deadline passes inside a pass, so that only the fence stands in the way."""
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


async def test_a_standby_whose_watch_lags_never_sees_what_came_and_went_before_its_time(
    replicas, kube, proxy
):
    """Found by seed 1 of the campaign: it made the resource of an object that was long gone."""
    await kube.create(config_map("first", load="on"))
    foreign_lease(replicas, timedelta(), duration=3600)
    passes = []

    async def handle(key, ctx):
        passes.append(key.name)

    async with finis.connect(proxy.kubeconfig) as standby:
        loop = finis.Loop("late", [ConfigMap], handle, selector="load")
        async with serving(standby, loop, lease="lock"):
            with proxy.hold_watches(resource="configmaps"):
                await until(lambda: proxy.count(verb="watch", resource="configmaps"))
                await kube.delete(await kube.create(config_map("fleeting", load="on")))
                released = {"spec": {"holderIdentity": ""}}
                replicas.plane.request("PATCH", f"{replicas.leases}/lock", released)
                await until(lambda: passes)
            await kube.create(config_map("last", load="on"))
            await until(lambda: "last" in passes)
    assert passes == ["first", "last"]


async def test_a_leader_outlasts_lost_replies_and_edits_but_not_a_usurper(replicas, proxy):
    async def handle(key, ctx):
        pass

    def renewed():
        before = replicas.lease().get("renewTime")
        return until(lambda: replicas.lease().get("renewTime") not in (before, None))

    path, loop = f"{replicas.leases}/lock", finis.Loop("steady", [ConfigMap], handle)
    options = {"namespace": replicas.namespace, "lease": "lock", "lease_duration": 15}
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
        (held,) = await holders(kube._api, [Claim(name)])
        assert held.startswith(f"Lease {replicas.namespace}/lock is held by")
        assert await holders(kube._api, [Claim(name[:-1])]) == []
    assert await holders(kube._api, [Claim(name)], f"{replicas.namespace}/lock") == []
