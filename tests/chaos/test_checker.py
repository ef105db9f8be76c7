"""The checker's finer judgements, on records written out here."""

import pytest

from bench.chaos.checker import Evidence, check
from bench.chaos.fleet import Pass
from bench.chaos.plan import DRAIN, FOREIGN, SHARES, divide
from bench.chaos.record import Record, Renewal

OURS = "example.com/storage"


class Scene:
    """Replica `a` has held the Lease from time 0 to 100."""

    def __init__(self):
        self.record, self.revision = Record(), 0
        self.record.leases["lock"] = [Renewal(time, "a", 6) for time in range(100)]
        self.write("home", kind="Namespace")
        self.evidence = Evidence(self.record, OURS, [], [], {}, {}, set(), [], [], lambda child: "")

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

    def die(self, time):
        del self.record.leases["lock"][time + 1 :]

    def verdict(self):
        self.evidence.objects = [o for o in self.record.objects.values() if o.kind == "Bucket"]
        return [finding.sort for finding in check(self.evidence)]


@pytest.fixture
def scene():
    return Scene()


@pytest.mark.parametrize("deleting", [False, True])
def test_neither_an_overtaken_finalizer_nor_a_crash_excuses_a_leak(scene, deleting):
    scene.evidence.left_behind.append(scene.write("leaked", OURS, deleting=deleting))
    scene.began(10, "leaked")
    scene.remove("leaked")
    scene.die(10)
    assert scene.verdict() == ["leak"]


def test_a_child_that_was_orphaned_is_the_workloads_to_delete(scene):
    scene.write("parent")
    scene.write("child", kind="ConfigMap", owner="parent")
    scene.write("child", kind="ConfigMap")
    assert scene.verdict() == []
    scene.remove("child")
    assert scene.verdict() == ["destroyed"]
    scene.evidence.dropped.add("child")
    assert scene.verdict() == []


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
