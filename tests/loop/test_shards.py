"""Sharding. FINIS_SHARDED_OBJECTS sets the size of the test with real processes."""

import os
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from itertools import count, groupby
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

import finis
from finis._loop.shards import Keep, Shard
from finis.kinds import ConfigMap, Namespace
from tests.loop.replicas import port_of, scrape
from tests.loop.serving import config_map, serving
from tests.support import eventually, until

# The namespace is random and is hashed too: with fewer, one of three shards gets half by chance.
OBJECTS = int(os.environ.get("FINIS_SHARDED_OBJECTS", 150))


@given(st.none() | st.text(), st.text(), st.integers(1, 20))
def test_each_name_has_exactly_one_shard(namespace, name, total):
    assert sum(Shard(number, total).has(namespace, name) for number in range(total)) == 1


def test_the_hash_is_even_and_never_changes():
    shards = [Shard(number, 3) for number in range(3)]
    sizes = [sum(shard.has("shop", f"bucket-{n}") for n in range(3000)) for shard in shards]
    assert sizes == [998, 1012, 990]


def test_a_child_is_cached_by_its_parents_shard_whatever_the_parents_scope():
    child = finis.Object.from_dict(config_map("child"))
    for name in map(str, range(20)):
        for shard in (Shard(0, 2), Shard(1, 2)):
            key = finis.Key(Namespace, "the-childs", name)
            inside, outside = shard.has("the-childs", name), shard.has(None, name)
            for namespaced, kept in ((True, inside), (False, outside), (None, inside or outside)):
                keep = Keep(shard, {child: key}.get, {Namespace: namespaced}.get)
                assert keep(child) == kept
            assert Keep(shard, {}.get, {}.get)(child)


def test_an_object_whose_belongs_to_fails_is_kept(caplog):
    obj = finis.Object.from_dict(config_map("odd"))
    assert Keep(Shard(0, 2), lambda obj: obj.labels["owner"], lambda kind: True)(obj)
    assert "cannot tell which shard ConfigMap odd belongs to" in caplog.text


async def test_a_loop_says_what_its_shards_divide(kube):
    names = {f"object-{n}" for n in range(12)}
    for name in names:
        await kube.create(config_map(name, load="on"))
    passes, cached = defaultdict(set), {}

    def loop(sharding):
        async def handle(key, ctx):
            passes[sharding].add(key.name)
            cached[sharding] = {obj.name for obj in ctx.cache(ConfigMap).list()}

        return finis.Loop(sharding, [ConfigMap], handle, selector="load", sharding=sharding)

    own = {name for name in names if Shard(1, 2).has(kube.namespace, name)}
    async with serving(kube, *map(loop, ("passes", "cache", "none")), shard="1/2"):
        await until(lambda: all(passes[mode] >= own for mode in ("passes", "cache")))
        await until(lambda: passes["none"] == names)
        assert [lease.name for lease in await kube.list(finis.kinds.Lease)] == ["passes-1-of-2"]
    assert passes["passes"] == passes["cache"] == own
    assert cached == {"passes": names, "cache": own, "none": names}


async def test_replicas_that_disagree_never_act_together_though_they_start_together(kube):
    acting, most, seen = set(), Counter(), set()

    def loop(shard):
        @contextmanager
        def leading():
            acting.add(shard)
            seen.add(shard)
            most[len(acting)] += 1
            yield
            acting.remove(shard)

        async def handle(key, ctx):
            pass

        def lifespan(ctx):
            stack = AsyncExitStack()
            stack.enter_context(leading())
            return stack

        return finis.Loop("rivals", [], handle, lifespan=lifespan)

    async with AsyncExitStack() as stack:
        tasks = {
            shard: await stack.enter_async_context(
                serving(kube, loop(shard), lease="a", shard=shard)
            )
            for shard in (None, "0/2", "0/3")
        }
        while tasks:
            (leader,) = await until(lambda: acting & set(tasks))
            tasks.pop(leader).cancel()
    assert (len(seen), set(most)) == (3, {1})


@contextmanager
def churning(replicas):
    """Meanwhile, objects are created and deleted."""
    stop, path = threading.Event(), f"/api/v1/namespaces/{replicas.namespace}/configmaps"

    def churn():
        for n in count():
            replicas.load(f"churn-{n}")
            doomed = f"object-{n}" if n < OBJECTS // 2 else f"churn-{n - 10}"
            replicas.plane.request("DELETE", f"{path}/{doomed}")
            if stop.wait(0.1):
                return

    with ThreadPoolExecutor() as pool:
        churned = pool.submit(churn)
        try:
            yield
        finally:
            stop.set()
        churned.result()


def test_killing_a_shard_and_going_from_3_to_4_loses_nothing_and_never_overlaps(replicas, tmp_path):
    files = tmp_path / "files"
    files.mkdir()
    base = f"/api/v1/namespaces/{replicas.namespace}"

    def start(name, shard):
        script = Path(__file__).with_name("sharded.py")
        return replicas.start(name, "--shard", shard, script=script, every=OBJECTS / 60)

    def items(resource, label):
        listed = replicas.plane.request("GET", f"{base}/{resource}?labelSelector={label}")
        return [item["metadata"] for item in listed["items"]]

    def converged():
        parents, children = items("configmaps", "load"), items("secrets", "account")
        uids = sorted(parent["uid"] for parent in parents)
        assert not any("deletionTimestamp" in parent for parent in parents)
        assert sorted(file.name for file in files.iterdir()) == uids
        assert sorted(child["ownerReferences"][0]["uid"] for child in children) == uids
        return True

    replicas.load(*(f"object-{n}" for n in range(OBJECTS)))
    three = [start(f"three-{number}", f"{number}/3") for number in range(3)]
    eventually(converged, timeout=90 + OBJECTS / 10)
    cached = [scrape(port_of(shard)) for shard in three]
    for kind, everything in (("ConfigMap", OBJECTS + 1), ("Secret", OBJECTS)):
        sizes = [value("finis_cached_objects", kind=kind) for value in cached]
        print(kind, sizes)
        assert sum(sizes) == everything
        assert max(sizes) < everything / 2

    with churning(replicas):
        three[1].kill()
        # It is dead, and test_failover.py has waited for a Lease to run out already.
        brief = {"spec": {"leaseDurationSeconds": 2}}
        replicas.plane.request("PATCH", f"{replicas.leases}/lock-1-of-3", brief)
        three[1] = start("restarted-1", "1/3")
        # As a StatefulSet's update goes: the new ordinal, and then the others from the top down.
        four = [start("four-3", "3/4")]
        four[0].wait_for("with 3 shards and not 4")
        replicas.first_pass("restarted-1")
        for number in (2, 1, 0):
            assert not any(entry.replica.startswith("four") for entry in replicas.journal())
            assert three[number].terminate() == 0
            four.append(start(f"four-{number}", f"{number}/4"))
            if number == 1:
                four[-1].wait_for("with 3 shards and not 4")
        for number in range(4):
            replicas.first_pass(f"four-{number}")
    eventually(converged, timeout=90 + OBJECTS / 10)

    turns = defaultdict(list)
    for entry in sorted(replicas.journal()):
        turns[entry.name].append(entry.replica)
    for name, seen in turns.items():
        order = [replica for replica, _ in groupby(seen)]
        assert len(order) == len(set(order)), f"{name} went back and forth: {order}"
        assert sum(replica.startswith("three") for replica in order) <= 1
        assert sum(replica.startswith("four") for replica in order) <= 1
    print(len(turns), "objects;", sum(map(len, turns.values())) // 2, "handler calls")
