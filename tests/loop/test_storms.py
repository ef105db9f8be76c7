"""Which chains of writes are slowed down, on a clock of the test's; and one on a real server."""

import itertools
import time

import pytest

import finis
from finis._loop.storms import Storms, Wrote
from finis.kinds import ConfigMap, Event
from tests.loop.serving import config_map, serving
from tests.support import until

Site = finis.Kind("example.com/v1", "Site")
OWN, OTHER = finis.Key(Site, "shop", "web"), finis.Key(Site, "shop", "api")
CHILD, READ = finis.Key(ConfigMap, "shop", "child"), finis.Key(ConfigMap, "shop", "read")


def change(key, path, **metadata):
    def state(value):
        body = {"metadata": {"name": key.name, "namespace": "shop", "uid": key.name, **metadata}}
        *parents, last = path.split(".")
        place = body
        for name in parents:
            place = place.setdefault(name, {})
        place[last] = value
        return finis.Object.from_dict(body, key.kind)

    before = None if path.endswith("Timestamp") else "old"
    return finis.Change("MODIFIED", state("2030-01-01T00:00:00Z"), state(before))


class World:
    def __init__(self):
        self.storms, self.now, self.reports = Storms(), 0.0, []

    def write(self, *keys, by=OWN, deleted=()):
        wrote = {key: Wrote(key.name, key in deleted) for key in (*keys, *deleted)}
        if report := self.storms.passed(("loop", by), wrote, self.now):
            self.reports.append(report)

    def hear(self, change, *, after=0.01, by=OWN, own=False):
        self.now += after
        return self.storms.delay(("loop", by), change, self.now, own_write=own)

    def repeat(self, one_round, times=60):
        """The last round's delay."""
        for number in range(times):
            delay = one_round(self, number)
            self.now += delay
        return delay


def timestamp_in_the_status(world, number):
    world.write(OWN)
    return world.hear(change(OWN, "status.at"), own=True)


def asks_to_run_again(world, number):
    world.write(OWN)
    return world.storms.delay_of_repeat(("loop", OWN), world.now)


def fight_over_a_child(world, number):
    world.write(CHILD)
    return world.hear(change(CHILD, "data.mode"))


def fight_over_the_spec(world, number):
    world.write(OWN)
    world.storms.echoed(("loop", OWN), change(OWN, "spec.replicas"))
    return world.hear(change(OWN, "spec.replicas"))


def another_controller_answers(world, number):
    world.write(OWN)
    world.storms.echoed(("loop", OWN), change(OWN, "status.ours"))
    return world.hear(change(OWN, "status.theirs"))


def timestamp_in_a_childs_name(world, number):
    old, new = (CHILD._replace(name=f"child-{n}") for n in (number, number + 1))
    world.write(new, deleted=[old])
    return world.hear(change(old, "data.x")._replace(type="DELETED"))


def a_grandchild_answers(world, number):
    world.write(CHILD)
    return world.hear(change(READ, "data.x", ownerReferences=[{"uid": CHILD.name}]))


def two_keys_wake_each_other(world, number):
    world.write(OTHER, by=OTHER)
    world.now += world.hear(change(OTHER, "status.at"))
    world.write(OWN)
    return world.hear(change(OWN, "status.at"), by=OTHER)


def deleted_and_made_again(world, number):
    world.write(deleted=[OWN])
    world.hear(change(OWN, "spec.x")._replace(type="DELETED"))
    return world.hear(change(OWN, "spec.x")._replace(type="ADDED", old=None))


@pytest.mark.parametrize(
    ("storm", "least", "most"),
    [
        (timestamp_in_the_status, 10, 30),
        (fight_over_a_child, 10, 30),
        (fight_over_the_spec, 10, 30),
        (asks_to_run_again, 0.9, 1),
        (another_controller_answers, 0.9, 1),
        (timestamp_in_a_childs_name, 0.9, 1),
        (a_grandchild_answers, 0.9, 1),
        (deleted_and_made_again, 0.9, 1),
    ],
)
def test_a_storm_is_slowed_and_reported_once(storm, least, most):
    world = World()
    assert least <= world.repeat(storm) <= most
    assert len(world.reports) == 1


def test_two_keys_that_wake_each_other_are_slowed():
    world = World()
    world.repeat(two_keys_wake_each_other)
    assert world.now > 40
    assert world.reports


def busy(key, path):
    def one_round(world, number):
        world.write(OWN, CHILD)
        world.hear(change(CHILD, "data.x"), own=True)
        return world.hear(change(key, path))

    return one_round


def rollout(world, number):
    child = CHILD._replace(name=f"child-{number}")
    world.write(OWN, child)
    return world.hear(change(child, "status.ready"))


def child_reports_progress(world, number):
    world.write(OWN if number else CHILD)
    return world.hear(change(CHILD, "status.ready"))


def slow_rival(world, number):
    world.write(CHILD)
    return world.hear(change(CHILD, "data.mode"), after=3)


@pytest.mark.parametrize(
    "one_round",
    [
        busy(OWN, "spec.size"),
        busy(OWN, "metadata.labels.tier"),
        busy(READ, "data.x"),
        rollout,
        child_reports_progress,
        slow_rival,
    ],
)
def test_what_really_changes_often_never_waits(one_round):
    world = World()
    assert not any(one_round(world, number) for number in range(100))
    assert not world.reports


def test_a_status_that_changes_by_itself_is_not_taken_for_a_storm():
    world, due = World(), 0
    for _ in range(500):
        if world.now >= due:
            world.write(OWN)
        delay = world.hear(change(OWN, "status.theirs"), after=0.1)
        assert delay <= 0.5
        due = world.now + delay
    assert not world.reports


@pytest.mark.parametrize("path", ["spec.size", "metadata.deletionTimestamp"])
def test_a_real_change_is_served_at_once_in_a_storm(path):
    world = World()
    world.repeat(fight_over_a_child)
    assert fight_over_a_child(world, 0) > 10
    assert world.hear(change(OWN, path)) == 0
    assert fight_over_a_child(world, 0) == 0


def test_writers_are_forgotten():
    world = World()
    world.repeat(fight_over_a_child)
    world.write(CHILD)
    world.now += 3
    world.write(by=OTHER)
    assert not (world.storms._streaks or world.storms._by_object)


async def test_a_loop_that_stamps_the_time_is_slowed_and_says_so(kube, caplog, monkeypatch):
    monkeypatch.setattr("finis._loop.storms._STEP", 0.02)
    monkeypatch.setattr("finis._loop.storms._REACTION_SECONDS", 60)
    passes, numbers = [], itertools.count()

    async def stamp(key, ctx):
        passes.append(time.monotonic())
        obj = ctx.cache(ConfigMap).get(key.name, namespace=key.namespace)
        await ctx.kube.patch(obj, {"data": {"at": str(next(numbers))}})

    await kube.create(config_map("clock", stamped="yes"))
    async with serving(kube, finis.Loop("stamps", [ConfigMap], stamp, selector="stamped")):
        (event,) = await until(lambda: kube.list(Event))
        await until(lambda: len(passes) > 20)
    assert passes[20] - passes[19] >= 0.2
    assert event["reason"] == "SlowedDown"
    assert f"ConfigMap {kube.namespace}/clock (data.at) has changed" in event["message"]
    assert caplog.text.count("slowing down") == 1
