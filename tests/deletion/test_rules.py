"""The three rules of a delete, on random clusters, with kubectl on a copy as the oracle."""

import asyncio
import itertools
import threading
import time
from contextlib import contextmanager
from functools import partial

import pytest

import finis
from finis._deletion.choose import Choice
from finis._deletion.deleting import prepare
from finis._deletion.files import read_manifests
from finis._deletion.rules.options import Options
from finis._deletion.teardown import Teardown
from finis._kube.api import Api
from finis.cli.cost import ask
from finis.cli.deleting import report_json
from finis.testing import ControlPlane
from tests.deletion.scene import stream
from tests.deletion.worlds import CUSTOM, FINALIZER, GROUP, Copy, World
from tests.support import install_crd, until

WATCHED = (
    *(f"/apis/{GROUP}/v1/{plural}" for plural in ("cogs", "rollouts")),
    *(f"/api/v1/{plural}" for plural in ("configmaps", "persistentvolumeclaims")),
    "/api/v1/persistentvolumes",
)
PATIENCE = 180


class Breach(AssertionError):
    pass


def require(holds, rule, world, what):
    if not holds:
        raise Breach(f"{rule}, seed {world.seed}: {what}")


@contextmanager
def operators(plane):
    """Runs the operators of the copies that are added to the list."""
    copies, done, faults = [], threading.Event(), []

    def listed(path):
        return [
            o["metadata"] for o in plane.request("GET", f"{path}?labelSelector={GROUP}")["items"]
        ]

    def run():
        try:
            while not done.wait(0.3):
                ready = list(copies)
                found = [meta for path in WATCHED for meta in listed(path)]
                deleting = {meta["uid"] for meta in found if "deletionTimestamp" in meta}
                for copy in ready:
                    copy.reconcile(deleting, {meta["uid"] for meta in found})
        except Exception as fault:
            faults.append(fault)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield copies
    finally:
        done.set()
        thread.join()
        for copy in copies:
            copy.release()
        assert not faults


async def check(kube, plane, copies, world, folder):
    ours, theirs = [await asyncio.to_thread(Copy, plane, world) for _ in range(2)]
    copies += [ours, theirs]
    files = {copy: folder / f"{copy.prefix}.json" for copy in (ours, theirs)}
    for copy, file in files.items():
        file.write_text(stream(*(copy.stored[thing] for thing in world.named)))
    options = ("--wait=false", "--ignore-not-found")
    await asyncio.to_thread(plane.kubectl, "delete", "-f", files[theirs], *options)
    choice = Choice([], read_manifests([str(files[ours])], recursive=False), "", None, False)
    things = {stored["metadata"]["uid"]: thing for thing, stored in ours.stored.items()}

    async def touched():
        return await asyncio.to_thread(lambda: {t for t in world.things if not ours.is_intact(t)})

    # The oracle has had its time once the namespaces that nothing can hold have gone.
    holding = {thing.home for thing in world.things if thing.operator}
    unhindered = [t for t in world.named if t.kind == "Namespace" and t not in holding]
    held_back, planned, consent = world.held_back(), set(), False
    deadline = time.monotonic() + PATIENCE
    while True:
        deletion = await prepare(kube._api, choice, "default", Options(), include_kept=False)
        try:
            ask(deletion.plan, yes=consent)
        except finis.Refused:
            require(world.needs_consent(), "rule 2", world, "it refused for no reason")
            require(planned or not await touched(), "rule 1", world, "it began and then refused")
            consent = True
            continue
        planned |= {things[uid] for uid in deletion.plan.doomed.keys() & things}
        # A delete that cannot finish is cut short, and run again if it had more to do.
        await deletion.carry_out(2 if held_back else PATIENCE, lambda work: work)
        report = report_json(deletion.teardown, deletion.left)

        for ref in report["deleted"]:
            thing = things.get(ref["uid"])
            require(not (thing and ours.now(thing)), "rule 3", world, f"{thing} is not gone")
        for blocker in (b for entry in report["remaining"] for b in entry["blockers"]):
            if blocker["finalizer"] == FINALIZER:
                thing = things[blocker["object"]["uid"]]
                require(thing.operator, "rule 3", world, f"{thing} has no finalizer to blame")
        went = await touched()
        beyond = went - world.going(cleanups=consent) | {t for t in went if t.kept and not consent}
        require(not beyond, "rule 1", world, f"{beyond} went without consent")
        require(went <= planned, "the plan", world, f"{went - planned} went unannounced")

        await until(lambda: not any(map(theirs.now, unhindered)))
        due = [t for t in world.named if not (t.kept or t in held_back or theirs.now(t))]
        missed = [thing for thing in due if ours.now(thing)]
        if not (missed and held_back) or time.monotonic() > deadline:
            break
    require(not missed, "rule 2", world, f"kubectl removed {missed}")
    if not held_back:
        left = [thing for thing in world.going(cleanups=False) if ours.now(thing)]
        left += [str(leftover.diagnosis) for leftover in deletion.left or ()]
        require(not left, "the order", world, f"{left} got stuck")


async def check_all(plane, folder, *batches):
    """The worlds of one batch run side by side, since most of the time is spent waiting."""
    for kind in CUSTOM:
        install_crd(plane, f"{GROUP}/v1", kind)
    async with finis.connect(plane.kubeconfig) as kube:
        for batch in batches:
            with operators(plane) as copies:
                checks = (check(kube, plane, copies, world, folder) for world in batch)
                for outcome in await asyncio.gather(*checks, return_exceptions=True):
                    if outcome:
                        raise outcome


@pytest.fixture
def checked(control_plane, tmp_path):
    return partial(check_all, control_plane, tmp_path)


def worlds(start=0, **options):
    return (world for seed in itertools.count(start) if (world := World(seed, **options)).named)


def first(wanted):
    return next(filter(wanted, worlds()))


def is_quick(world):
    """The namespace controller takes its time."""
    return all(thing.kind != "Namespace" for thing in world.named)


async def test_a_few_random_clusters(checked):
    await checked(
        [
            first(
                lambda w: not is_quick(w) and w.evident and w.needs_consent() and not w.held_back()
            ),
            first(lambda w: not is_quick(w) and not w.evident and not w.held_back()),
            first(lambda w: w.evident and w.held_back() and len(w.named) > 10),
        ]
    )


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("start", range(0, 12_000, 1000))
async def test_300_random_clusters(start, tmp_path):
    """Each 25 get a plane of their own, since a plan reads what the earlier ones have left."""
    some = worlds(start, custom_owners=True)
    with ControlPlane() as plane:
        for kind in CUSTOM:
            install_crd(plane, f"{GROUP}/v1", kind, collected=kind == CUSTOM[-1])
        await check_all(plane, tmp_path, *(list(itertools.islice(some, 5)) for _ in range(5)))


async def test_it_catches_a_cleanup_that_reaches_outside(checked, monkeypatch):
    monkeypatch.setattr("finis._graph.graph.inventory", lambda obj: None)
    world = first(
        lambda w: (
            is_quick(w)
            and not w.held_back()
            and not any(thing.kept for thing in w.named)
            and w.needs_consent()
        )
    )
    with pytest.raises(Breach, match="rule 1"):
        await checked([world])


async def test_it_catches_an_object_that_is_left_out(checked, monkeypatch):
    monkeypatch.setattr("finis._deletion.deleting.keep_mark", lambda *metadata: "planted")
    world = first(lambda w: is_quick(w) and not w.held_back() and w.named[0].kind == "Secret")
    with pytest.raises(Breach, match="rule 2"):
        await checked([world])


async def test_it_catches_an_object_that_is_called_gone_unseen(checked, monkeypatch):
    delete = Api.delete

    async def trusting(*args, **options):
        await delete(*args, **options)

    monkeypatch.setattr(Api, "delete", trusting)
    monkeypatch.setattr(Teardown, "_will_linger", lambda self, obj: False)
    world = first(lambda w: is_quick(w) and any(t.stuck and not t.kept for t in w.named))
    with pytest.raises(Breach, match="rule 3"):
        await checked([world])
