"""A sweep from Python, against races and faults."""

import asyncio
import json
import os
import threading
from pathlib import Path

import pytest

import finis
from finis.controllers.sweep import Sweep, carry_out, plan, restore
from finis.kinds import ConfigMap, Secret
from tests.support import install_crd, unique, until
from tests.sweep.scene import OLD, OTHER, entries, names

STALE = Sweep(finalizers=[OLD], kinds=[ConfigMap, Secret])
VERSION_1 = Path(__file__).with_name("journal-v1.jsonl")


async def test_racing_another_writer_of_finalizers_loses_none_of_its(scene, kube, journal):
    """The writer shifts every index: it drops its first entry and puts two around the stale one."""
    size = 1000
    scene.add_many(size, "writer.example.com/first", OLD)
    planned = await plan(kube, STALE)
    first, last = "writer.example.com/head", "writer.example.com/tail"
    saw_stale = []

    def write(name):
        path = "/metadata/finalizers"
        steps = [
            {"op": "test", "path": f"{path}/0", "value": "writer.example.com/first"},
            {"op": "replace", "path": f"{path}/0", "value": first},
            {"op": "add", "path": f"{path}/0", "value": OTHER},
            {"op": "add", "path": f"{path}/-", "value": last},
        ]
        stored = scene.plane.request("PATCH", scene.path(name), steps)
        saw_stale.append(OLD in stored["metadata"]["finalizers"])

    # From the other end, so that the two are sure to cross.
    order = [each.object.name for each in reversed(planned.removals)]
    async with asyncio.TaskGroup() as tasks:
        for lane in range(4):
            tasks.create_task(asyncio.to_thread(lambda lane=lane: list(map(write, order[lane::4]))))
        outcome = await carry_out(kube, planned, journal=journal)

    assert set(saw_stale) == {True, False}
    assert (len(outcome.changed), outcome.failed) == (size, {})
    assert list(scene.all_held().values()) == [[OTHER, first, last]] * size
    assert len(entries(journal)) == size


async def test_what_changes_after_the_plan_is_left_alone(scene, kube, journal):
    for name in ("namesake", "gained", "released", "deleting", "relabelled"):
        scene.add(name, OLD, labels={"app": "a"})
    sweep = Sweep(prefix="old.example.com/", kinds=[ConfigMap], selector="app=a")
    planned = await plan(kube, sweep)
    scene.set("namesake")
    scene.delete("namesake")
    scene.add("namesake", OLD, labels={"app": "a"})
    scene.set("gained", "old.example.com/new", OLD)
    scene.set("released")
    scene.delete("deleting")
    scene.plane.request("PATCH", scene.path("relabelled"), {"metadata": {"labels": {"app": "b"}}})

    outcome = await carry_out(kube, planned, journal=journal)
    assert scene.all_held() == {
        "namesake": [OLD],
        "gained": ["old.example.com/new"],
        "released": [],
        "deleting": [OLD],
        "relabelled": [OLD],
    }
    assert [ref.name for ref in outcome.failed] == ["deleting"]
    assert names(entries(journal)) == ["gained"]


async def test_a_live_object_in_a_terminating_namespace_cannot_be_restored(scene, kube):
    scene.add("a", OLD)
    assert not (await plan(kube, STALE)).irreversible
    # From 1.33 on, this Pod keeps the ConfigMap from being deleted yet.
    scene.add(
        "p", OTHER, plural="pods", body={"spec": {"containers": [{"name": "c", "image": "i"}]}}
    )
    scene.plane.request("DELETE", f"/api/v1/namespaces/{scene.namespace}")
    planned = await plan(kube, STALE)
    assert planned.irreversible == {planned.removals[0].object.uid}
    scene.set("p", plural="pods")
    scene.set("a")


async def test_a_namesake_made_while_the_patch_travels_is_untouched(scene, proxy, journal):
    scene.add("a", OLD)
    async with finis.connect(proxy.kubeconfig) as kube, asyncio.TaskGroup() as tasks:
        with proxy.pause(verb="patch") as held:
            tasks.create_task(carry_out(kube, await plan(kube, STALE), journal=journal))
            await until(lambda: held.hits)
            scene.set("a")
            scene.delete("a")
            scene.add("a", OLD)
    assert scene.held("a") == [OLD]


async def test_what_changes_while_the_patch_travels_is_judged_again(scene, proxy, journal):
    for name in ("deleting", "relabelled", "annotated"):
        scene.add(name, OLD, labels={"app": "a"})
    sweep = Sweep(finalizers=[OLD], kinds=[ConfigMap], selector="app=a")
    async with finis.connect(proxy.kubeconfig) as kube, asyncio.TaskGroup() as tasks:
        with proxy.pause(verb="patch", times=3) as held:
            sweeping = tasks.create_task(carry_out(kube, await plan(kube, sweep), journal=journal))
            await until(lambda: held.hits == 3)
            scene.delete("deleting")
            for name, field in (("relabelled", "labels"), ("annotated", "annotations")):
                scene.plane.request("PATCH", scene.path(name), {"metadata": {field: {"app": "b"}}})
    assert scene.all_held() == {"deleting": [OLD], "relabelled": [OLD], "annotated": []}
    assert [ref.name for ref in sweeping.result().failed] == ["deleting"]


async def test_no_change_is_sent_before_its_entry_is_synced(scene, proxy, journal, monkeypatch):
    scene.add_many(100, OLD)
    durable, syncs, early, real = set(), [], [], os.fsync

    def fsync(handle):
        written = journal.read_text().split("\n")[:-1]
        real(handle)
        threading.Event().wait(0.02)  # A slow disk, for a patch to overtake if it could.
        durable.update(names(map(json.loads, written)))
        syncs.append(handle)

    monkeypatch.setattr(os, "fsync", fsync)
    proxy.pause(verb="patch", where=lambda r: r.name not in durable and early.append(r.name))
    async with finis.connect(proxy.kubeconfig) as kube:
        outcome = await carry_out(kube, await plan(kube, STALE), journal=journal)
    assert (len(outcome.changed), proxy.count(verb="patch"), early) == (100, 100, [])
    assert len(syncs) < 75
    assert proxy.count(verb="get", resource="configmaps") == 0


async def test_a_failed_sync_stops_every_change(scene, kube, journal, monkeypatch):
    scene.add_many(40, OLD)
    faults = [None, OSError(28, "No space left on device")]  # The first sync is the directory's.

    def fsync(handle):
        if faults and (fault := faults.pop(0)):
            raise fault

    monkeypatch.setattr(os, "fsync", fsync)
    outcome = await carry_out(kube, await plan(kube, STALE), journal=journal)
    assert len(outcome.failed) == 40
    assert all("No space left" in reason for reason in outcome.failed.values())
    assert all(scene.all_held().values())


async def test_of_a_secret_only_its_identity_is_recorded(scene, kube, journal):
    body = {"stringData": {"password": "hunter2"}}
    notes = {"last-applied": "hunter2"}
    made = scene.add("s", OLD, plural="secrets", body=body, annotations=notes, labels={"a": "b"})
    journal.touch(0o644)
    await carry_out(kube, await plan(kube, STALE), journal=journal)
    assert entries(journal)[0]["before"] == {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "name": "s",
            "namespace": scene.namespace,
            "uid": made["metadata"]["uid"],
            "labels": {"a": "b"},
            "finalizers": [OLD],
        },
    }
    assert "hunter2" not in journal.read_text()
    assert journal.stat().st_mode & 0o777 == 0o600


async def test_a_file_that_is_no_journal_is_not_appended_to(scene, kube, tmp_path):
    scene.add("a", OLD)
    planned = await plan(kube, STALE)
    notes = tmp_path / "notes.yaml"
    notes.write_text("apiVersion: v1\n")
    for path, said in [
        (notes, "not from a journal"),
        (tmp_path, "Is a directory"),
        (tmp_path / "absent" / "j", "No such file"),
        (os.devnull, "regular file"),
    ]:
        with pytest.raises(finis.Error, match=said):
            await carry_out(kube, planned, journal=path)
    assert (notes.read_text(), scene.held("a")) == ("apiVersion: v1\n", [OLD])


async def test_a_journal_cut_short_restores_and_can_be_continued(scene, kube, journal):
    scene.add("a", OLD)
    await carry_out(kube, await plan(kube, STALE), journal=journal)
    journal.write_bytes(journal.read_bytes() + journal.read_bytes()[:70])
    scene.add("b", OLD)
    await carry_out(kube, await plan(kube, STALE), journal=journal)

    outcome = await restore(kube, journal)
    assert scene.all_held() == {"a": [OLD], "b": [OLD]}
    assert len(outcome.warnings) == 1
    assert "line 2 is cut short" in outcome.warnings[0]
    again = await restore(kube, journal)
    assert (again.changed, again.failed, len(again.unchanged)) == ({}, {}, 2)


async def test_version_1_always_restores(scene, kube, journal, control_plane):
    """Never edit the fixture. Its Widget is in a version that is no longer served."""
    install_crd(control_plane, "sweep.example.com/v1", "Widget")
    widget = {"apiVersion": "sweep.example.com/v1", "kind": "Widget", "metadata": {"name": "w"}}
    uids = [
        scene.add("settings", OTHER)["metadata"]["uid"],
        scene.add("token", plural="secrets")["metadata"]["uid"],
        (widget := await kube.create(widget)).uid,
    ]
    scene.add("namesake")
    text = VERSION_1.read_text().replace('"shop"', f'"{scene.namespace}"')
    for number, uid in enumerate(uids, 1):
        text = text.replace(f"00000000-0000-4000-8000-00000000000{number}", uid)
    journal.write_text(text)

    outcome = await restore(kube, journal)
    assert scene.all_held() == {"settings": [OTHER, OLD, "old.example.com/dns"], "namesake": []}
    assert scene.held("token", "secrets") == [OLD]
    assert (await kube.refresh(widget)).finalizers == (OLD,)
    assert [ref.name for ref in outcome.failed] == ["namesake"]


async def test_in_use_is_read_again_before_the_removal(scene, kube, journal):
    scene.add("a", "x.example.com/one", "x.example.com/two", "x.example.com/three")
    live = {"x.example.com/one"}

    async def in_use(kube):
        return live

    planned = await plan(kube, Sweep(prefix="x.example.com/", in_use=in_use, kinds=[ConfigMap]))
    assert planned.removals[0].finalizers == ("x.example.com/two", "x.example.com/three")
    live.add("x.example.com/two")
    await carry_out(kube, planned, journal=journal)
    assert scene.held("a") == ["x.example.com/one", "x.example.com/two"]


async def test_it_warns_when_the_owner_looks_alive(scene, kube):
    operator = unique("operator")
    metadata = {"name": "a", "finalizers": [f"{operator}.example.com/x"]}
    scene.plane.request("POST", f"{scene.path()}?fieldManager={operator}", {"metadata": metadata})
    sweep = Sweep(finalizers=metadata["finalizers"], kinds=[ConfigMap])
    now = f"{kube._api.transport.server_now():%Y-%m-%dT%H:%M:%S.%fZ}"
    spec = {"holderIdentity": operator, "renewTime": now, "leaseDurationSeconds": 600}
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": spec}
    lease = await kube.apply({**lease, "metadata": {"name": operator}}, field_manager=operator)
    [warning] = (await plan(kube, sweep)).warnings
    assert f"{operator}, the owner of" in warning
    await kube.patch(lease, {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})
    assert not (await plan(kube, sweep)).warnings
