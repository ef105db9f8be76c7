"""The checker's finer judgements, on records written out here."""

import pytest

from bench.chaos.checker import CLEANUP_SECONDS, Evidence, check
from bench.chaos.fleet import Pass, Relist
from bench.chaos.plan import FOREIGN, SHARES, divide
from bench.chaos.record import Record, Renewal
from bench.chaos.targets import DRAIN

OURS = "example.com/storage"


class Scene:
    """Replica `a` has held the Lease from time 0 to 100."""

    def __init__(self):
        self.record, self.revision = Record(), 0
        self.record.leases["lock"] = [Renewal(time, "a", 6) for time in range(100)]
        self.write("home", kind="Namespace")
        self.evidence = Evidence(self.record, OURS, [], [], {}, {}, set(), [], [], {"a": []}, set())

    def write(self, name, *finalizers, kind="Bucket", deleting=False, owner=None):
        metadata = {"name": name, "namespace": "home", "uid": name, "finalizers": finalizers}
        metadata |= {"deletionTimestamp": "now"} if deleting else {}
        metadata |= {"ownerReferences": [{"uid": owner}]} if owner else {}
        self.revision += 1
        self.record.take(name, self.revision, {"kind": kind, "metadata": metadata})
        return self.record.objects[name]

    def remove(self, name):
        self.revision += 1
        self.record.take(name, self.revision, None)

    def began(self, time, name, replica="a"):
        self.evidence.passes.append(Pass(time, replica, f"home/{name}", name))

    def leak(self, *, deleting=False):
        """`a` works on it at 10, and at 20 on an object that was created after it had gone."""
        obj = self.write("leaked", OURS, deleting=deleting)
        self.remove("leaked")
        self.write("later")
        self.began(10, "leaked")
        self.began(20, "later")
        self.evidence.left_behind.append(obj)
        return obj

    def die(self, time):
        del self.record.leases["lock"][time + 1 :]
        self.evidence.ended.add("a")

    def verdict(self):
        self.evidence.objects = [o for o in self.record.objects.values() if o.kind == "Bucket"]
        findings, admitted = check(self.evidence)
        return [finding.sort for finding in findings] + ["admitted"] * len(admitted)


@pytest.fixture
def scene():
    return Scene()


def test_an_overtaken_finalizer_alone_excuses_no_leak(scene):
    scene.leak()
    assert scene.verdict() == ["leak"]


@pytest.mark.parametrize(("time", "verdict"), [(21, "admitted"), (20 + CLEANUP_SECONDS, "leak")])
def test_a_crash_excuses_it_only_if_it_left_no_time_to_clean_up(scene, time, verdict):
    scene.leak()
    scene.die(time)
    assert scene.verdict() == [verdict]


@pytest.mark.parametrize(
    ("time", "after", "until", "verdict"),
    [(15, -1, 0, "admitted"), (25, -1, 9, "leak"), (15, -2, -1, "leak"), (15, 0, 9, "leak")],
)
def test_a_relist_excuses_it_only_if_it_skipped_the_event(scene, time, after, until, verdict):
    gone = scene.leak().gone
    scene.evidence.relists["a"].append(Relist(time, gone + after, gone + until))
    assert scene.verdict() == [verdict]


def test_nothing_excuses_a_leak_after_an_ordinary_deletion(scene):
    gone = scene.leak(deleting=True).gone
    scene.evidence.relists["a"].append(Relist(15, gone - 1, gone))
    scene.die(21)
    assert scene.verdict() == ["leak"]


@pytest.mark.parametrize(("time", "verdict"), [(55.9, []), (56.1, ["no-lease"])])
def test_a_lease_lasts_its_duration_from_the_last_renewal(scene, time, verdict):
    scene.die(50)
    scene.began(time, "x")
    assert scene.verdict() == verdict


def test_a_released_lease_ends_at_once(scene):
    scene.die(50)
    scene.record.leases["lock"].append(Renewal(51, "", 1))
    scene.began(51.5, "x")
    assert scene.verdict() == ["no-lease"]


def test_two_shards_that_each_hold_a_lease_may_not_share_an_object(scene):
    scene.record.leases["other"] = [Renewal(10, "b", 6)]
    scene.began(11, "x")
    scene.began(12, "y", "b")
    assert scene.verdict() == []
    scene.began(13, "x", "b")
    assert scene.verdict() == ["no-lease"]


def test_a_foreign_finalizer_that_goes_with_its_object_is_dropped_unless_released(scene):
    obj = scene.write("x", FOREIGN, OURS, deleting=True)
    scene.remove("x")
    assert scene.verdict() == ["foreign"]
    scene.evidence.released["x"] = obj.last.revision
    assert scene.verdict() == []


def test_a_child_may_not_be_released_while_its_parent_lives(scene):
    parent, child = scene.write("parent"), scene.write("child", DRAIN, kind="ConfigMap")
    scene.evidence.parents[child] = parent
    scene.write("child", kind="ConfigMap")
    scene.write("parent", deleting=True)
    assert scene.verdict() == ["foreign"]


def test_a_second_child_is_a_duplicate_unless_the_workload_deleted_the_first(scene):
    scene.write("parent")
    scene.write("first", kind="ConfigMap", owner="parent")
    scene.remove("first")
    scene.write("second", kind="ConfigMap", owner="parent")
    assert scene.verdict() == ["duplicate"]
    scene.evidence.dropped.add("first")
    assert scene.verdict() == []


def test_a_seed_decides_the_plan_and_the_plan_adds_up():
    parts = divide(1001, 203, list(SHARES))
    first, again, other = ([b for part in parts for b in part.bursts(seed)] for seed in (1, 1, 2))
    assert first == again != other
    assert sum(len(chain.lives) for burst in first for chain in burst.chains) == 1001
    faults = [burst.fault.name for burst in first if burst.fault]
    assert (len(faults), faults.count("restart-api-server")) == (203, 2)
