"""A process that was given no Lease acts alone, and never stops for want of one."""

import asyncio
import functools
import os
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

import finis
from finis._loop.claims import Claim, Claims
from finis._loop.fingerprint import fingerprint
from finis._loop.presence import Presence, is_acting
from finis.kinds import ConfigMap, Lease
from tests.loop.serving import config_map
from tests.support import new_namespace, rule, unique, until, user_with_role

READING = rule("get list watch", "configmaps")


@pytest.fixture(autouse=True)
def _no_exit(monkeypatch, caplog):
    """Here, the process that a lost Lease would end is pytest's."""
    caplog.set_level("INFO")
    monkeypatch.setattr("finis._run.watchdog.exit_now", None)
    monkeypatch.setattr("finis._run.watchdog.Watchdog._enforce_lease", _only_note_work)


def _only_note_work(watchdog):
    if watchdog._runtime.election and watchdog._acting():
        watchdog._runtime.election.presence.note_work()


DISKS = Claim("disks", ("example.com/Disk",), "region=east", ("a", "b"))


@pytest.mark.parametrize(
    ("other", "copy"),
    [
        ({}, True),
        ({"namespaces": ()}, True),
        ({"namespaces": ("b", "c")}, True),
        ({"namespaces": ("c",)}, False),
        ({"name": "backups"}, False),
        ({"kinds": ("example.org/Disk",)}, False),
        ({"when": "region=west"}, False),
    ],
)
def test_a_copy_has_the_same_name_kind_and_when_and_a_namespace_in_common(other, copy):
    fields = {name: getattr(DISKS, name) for name in DISKS.__struct_fields__}
    plain, installed = Claims((DISKS,), unasked=True), Claims((Claim(**fields | other),))
    assert plain.excludes(installed) == installed.excludes(plain) == copy
    assert not Claims((DISKS,)).excludes(installed)


@dataclass
class Settings:
    region: str
    started: object


def in_region(settings, disk):
    return disk.spec["region"] == settings.region


def from_the_environment(region):
    os.environ["FINIS_TEST_REGION"] = region
    return lambda disk: disk.spec["region"] == os.environ["FINIS_TEST_REGION"]


def through_a_helper(region):
    settings = Settings(region, unique("at"))
    return lambda disk: in_region(settings, disk)


@pytest.mark.parametrize(
    "make",
    [
        lambda region: f"tier,region={region}",
        lambda region: lambda disk: disk.spec["region"] == region,
        lambda region: lambda disk, wanted=frozenset([region, "any"]): disk.name in wanted,
        lambda region: functools.partial(in_region, Settings(region, object())),
        from_the_environment,
        through_a_helper,
    ],
)
def test_when_is_told_apart_by_the_settings_that_it_reads(make, monkeypatch):
    monkeypatch.setenv("FINIS_TEST_REGION", "")
    assert fingerprint(make("east")) == fingerprint(make("east")) != fingerprint(make("west"))


def test_when_is_told_apart_by_its_meaning_and_not_its_spelling():
    assert fingerprint("a=1,b in (y,x)") == fingerprint("b in (x, y), a==1")
    east = fingerprint(lambda disk: disk.name == "east")
    assert east == fingerprint(lambda disk: disk.name=='east')  # fmt: skip
    assert east != fingerprint(lambda disk: disk.name != "east")


def test_a_holder_on_this_machine_is_known_to_work_or_to_have_ended():
    identity = unique("holder")
    presence = Presence(identity)
    assert is_acting(identity) is None
    presence.show()
    assert is_acting(identity) is None
    presence.note_work()
    assert is_acting(identity) is True
    presence.end(released=False)
    assert is_acting(identity) is False


class Copies:
    def __init__(self, kube, kubeconfig, caplog):
        self.kube, self.kubeconfig, self.caplog = kube, kubeconfig, caplog
        self.name, self.acting, self.passes, self.most = unique("disks"), [], [], 0

    @asynccontextmanager
    async def run(self, who, *, selector="copied", then=None, **options):
        @asynccontextmanager
        async def lifespan(ctx):
            self.acting.append(who)
            self.most = max(self.most, len(self.acting))
            try:
                yield
            finally:
                self.acting.remove(who)

        async def handle(key, ctx):
            self.passes.append((who, key.name))
            if then:
                await then(key, ctx)

        loop = finis.Loop(self.name, [ConfigMap], handle, selector=selector, lifespan=lifespan)
        options = {"kubeconfig": self.kubeconfig, "namespace": self.kube.namespace, **options}
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(finis.serve(loop, **options))
            yield
            task.cancel()

    async def act(self, *who):
        await until(lambda: sorted(self.acting) == sorted(who), f"{who} to act")

    async def serves(self, who):
        obj = await self.kube.create(config_map(unique("item"), copied="yes"))
        await until(lambda: (who, obj.name) in self.passes, f"a pass of {who}")

    async def said(self, text):
        await until(lambda: text in self.caplog.text, text)


@pytest.fixture
def copies(kube, kubeconfig, caplog):
    return Copies(kube, kubeconfig, caplog)


@pytest.mark.parametrize("installed", [None, "first", "second"])
async def test_the_second_copy_stands_by_wherever_the_lease_is(copies, control_plane, installed):
    options = {installed: {"lease": f"{new_namespace(control_plane)}/lock"}}
    first = copies.run("first", lease_duration=6, **options.get("first", {}))
    await first.__aenter__()
    await copies.act("first")
    async with copies.run("second", lease_duration=6, **options.get("second", {})):
        await copies.said("standing by")
        async with copies.run("other", selector="region=west"):
            await copies.act("first", "other")
        await first.__aexit__(None, None, None)
        await copies.serves("second")
    assert copies.most == 2


async def test_it_gives_way_to_an_installation_that_cannot_see_it(copies, control_plane):
    home = new_namespace(control_plane)
    leases = f"/apis/coordination.k8s.io/v1/namespaces/{home}/leases"
    # As the first release writes it: with the controllers' names, and no claims.
    metadata = {"name": "old", "annotations": {"finis.dev/controllers": f'["{copies.name}"]'}}
    spec = {"holderIdentity": "pod", "leaseDurationSeconds": 3600}
    spec["renewTime"] = "2020-01-01T00:00:00.000000Z"
    async with copies.run("plain", lease_duration=6):
        await copies.act("plain")
        control_plane.request("POST", leases, {"metadata": metadata, "spec": spec})
        await copies.said(f"standing by: Lease {home}/old is held by pod")
        assert not copies.acting
        control_plane.request("PATCH", f"{leases}/old", {"spec": {"holderIdentity": ""}})
        await copies.serves("plain")


async def test_a_restart_on_this_machine_does_not_wait_for_the_lease(copies, proxy):
    async with copies.run("crashed", kubeconfig=proxy.kubeconfig, lease_duration=3600):
        await copies.act("crashed")
        proxy.fail(403, times=None, resource="leases")
    (lease,) = await copies.kube.list(Lease)
    assert lease.spec["holderIdentity"]
    async with copies.run("restarted", lease_duration=3600):
        await copies.serves("restarted")


async def test_a_copy_on_this_machine_waits_for_a_handler_that_outlasts_the_lease(copies):
    began, may_end = threading.Event(), threading.Event()

    async def block(key, ctx):
        began.set()
        may_end.wait(90)  # With the event loop, and so with the renewals.

    async def blocked():
        async with copies.run("blocked", then=block, lease_duration=3):
            await until(began.is_set)

    await copies.kube.create(config_map("slow", copied="yes"))
    thread = asyncio.create_task(asyncio.to_thread(asyncio.run, blocked()))
    try:
        await until(began.is_set)
        async with copies.run("second"):
            await copies.said("standing by")
            await asyncio.sleep(3.5)  # The Lease runs out, which must not be enough.
            assert copies.acting == ["blocked"]
            may_end.set()
            await copies.serves("second")
    finally:
        may_end.set()
        await thread


async def test_without_the_right_to_leases_it_says_so_and_goes_on(copies, control_plane):
    limited = user_with_role(control_plane, copies.kube.namespace, READING)
    async with copies.run("limited", kubeconfig=limited):
        await copies.serves("limited")
    assert copies.caplog.text.count("going on without a Lease") == 1
    assert "was not released" not in copies.caplog.text


async def test_it_goes_on_when_the_server_fails_only_for_leases(copies, proxy):
    proxy.fail(500, times=None, verb="write", resource="leases")
    async with copies.run("plain", kubeconfig=proxy.kubeconfig, lease_duration=2):
        await copies.serves("plain")
    assert "going on without a Lease" in copies.caplog.text


@pytest.mark.parametrize("asked", [False, True])
async def test_another_lease_stands_in_while_the_namespace_is_deleted(copies, asked):
    kube = copies.kube
    held = config_map("held", copied="yes")
    held["metadata"]["finalizers"] = ["example.com/cleanup"]
    held = await kube.create(held)
    await kube.delete(await kube.get(finis.kinds.Namespace, kube.namespace))
    lease = f"{kube.namespace}/lock" if asked else None
    try:
        async with copies.run("plain", lease=lease, lease_duration=3 if asked else 15):
            await until(lambda: copies.passes)
    finally:
        await kube.remove_finalizer(held, "example.com/cleanup")
    assert f"holding Lease default/{kube.namespace}." in copies.caplog.text


@pytest.mark.parametrize("contested", [False, True])
async def test_an_outage_ends_its_work_only_if_a_copy_stands_by(copies, proxy, contested):
    elections = []

    async def note(key, ctx):
        elections.append(ctx._runner.runtime.election)

    async with copies.run("first", kubeconfig=proxy.kubeconfig, then=note, lease_duration=6):
        await copies.serves("first")
        election = elections[0]
        if contested:
            async with copies.run("second", lease_duration=6):
                await until(lambda: election.strict)
                with proxy.cut():
                    await copies.act("second")
            assert copies.most == 1
        else:
            with proxy.cut():
                await until(lambda: not election.leading)
            await copies.serves("first")
            assert elections[-1] is election
