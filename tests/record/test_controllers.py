"""The record under a Controller: its pins, its manifests and its retirement."""

import json
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

import finis
from finis._loop.record.home import Revision
from finis._manifests.build import build, program_of
from finis._manifests.container import Container
from finis._orphans import cleaning, orphans
from finis._retire.records import Records
from finis.kinds import Secret
from tests.record.disks import IMAGE, Disk
from tests.support import create, until


@pytest.fixture
def disks(site):
    async def make(disk, ctx):
        site.images[disk.name] = ctx.pin("image", f"image-{disk.uid}")

    async def remove(disk, ctx):
        if site.attached:
            site.attached += 1
            raise finis.Wait("it is attached", seconds=0.05)
        site.removed.append(ctx.pinned("image"))
        return finis.DONE

    finalizers = [finis.Finalizer(IMAGE, remove)]
    return finis.Controller(site.name, Disk, reconcile=make, finalizers=finalizers)


async def clean_up(site, controller):
    outcome, program = cleaning.Outcome(), orphans.Program([controller])
    found = await orphans.find(site.kube, program, None)
    await cleaning.clean_up(site.kube, program, found.orphans, outcome, site.name, 60)
    return outcome


async def test_under_its_manifests_a_successor_cleans_up_with_the_true_pin(
    site, disks, gate, control_plane
):
    program = program_of([disks], ["run", "x.py"], crds=False)
    options = {"image": "x", "new_namespace": False, "namespaced": True, "shards": None}
    documents, _ = build(program, name="op", namespace=site.name, container=Container(), **options)
    rules = [rule for document in documents for rule in document.get("rules", ())]
    [grant] = [rule for rule in rules if "secrets" in rule["resources"]]
    assert grant["verbs"] == ["get", "update"]
    secrets = [each["metadata"]["name"] for each in documents if each["kind"] == "Secret"]
    assert grant["resourceNames"] == secrets
    for document in documents:
        if document["kind"] in ("Secret", "Role", "RoleBinding"):
            create(control_plane, document, site.name)
    kubeconfig = control_plane.service_account_kubeconfig("op", namespace=site.name)

    disk = await site.make()
    async with gate.deleting(disk):
        async with site.running(loop=disks, kubeconfig=kubeconfig):
            await until(lambda: site.images)
        forged = json.dumps({"uid": disk.uid, "values": {"image": "a-neighbours"}})
        annotations = {finis.names.PINS_ANNOTATION + site.name: forged}
        await site.kube.patch(disk, {"metadata": {"annotations": annotations}})
    async with site.running(loop=disks, kubeconfig=kubeconfig):
        await site.states()
    assert site.removed == [f"image-{disk.uid}"]


async def test_an_orphan_keeps_its_pins_and_stops_a_retirement(site, disks):
    async def blocked(disk, ctx):
        raise finis.Blocked("it is not empty")

    async with site.running(loop=disks):
        disk = await site.made()
        await site.force_off(disk)
    records = Records(site.kube, [disks], site.name)
    with pytest.raises(finis.Refused, match="1 orphan"):
        await records.require_no_orphans()

    stubborn = replace(disks, finalizers=[finis.Finalizer(IMAGE, blocked)])
    [(_, why)] = (await clean_up(site, stubborn)).failed
    assert "Blocked: it is not empty" in why
    assert len((await clean_up(site, disks)).cleaned) == 1
    assert site.removed == [f"image-{disk.uid}"]

    assert await records.require_no_orphans() == []
    await records.remove()
    assert await site.kube.list(Secret) == []


async def test_a_hold_in_an_orphans_last_state_does_not_stop_its_cleanup(site, disks):
    hold = finis.names.HOLD_FINALIZER + "backups"
    async with site.running(loop=disks):
        disk = await site.made(finalizers=[hold])
        await site.kube.delete(disk)
        await site.set_finalizers(disk)
        await until(lambda: site.has(disk, "orphan"))
    assert len((await clean_up(site, disks)).cleaned) == 1
    assert site.removed == [f"image-{disk.uid}"]


async def test_another_installation_takes_neither_the_entry_nor_the_pins(site, disks, gate):
    blue, green = (replace(disks, when=f"side={side}") for side in ("blue", "green"))
    disk = await site.make(labels={"side": "blue"})
    async with AsyncExitStack() as stack:
        async with gate.deleting(disk):
            async with site.running(loop=blue):
                await until(lambda: site.images)
            await stack.enter_async_context(site.running(loop=green))
            await site.made("other", labels={"side": "green"})

        async def tidied():
            return not any(disk.uid in each.name for each in await site.kube.list(Revision))

        await until(tidied)
    assert await site.has(disk, "young")
    async with site.running(loop=blue):
        await until(lambda: site.removed)
    assert site.removed == [f"image-{disk.uid}"]


async def test_an_orphan_has_its_users_last_annotations_and_the_recorded_pins(site, disks):
    async with site.running(loop=disks):
        disk = await site.made()
    pins = finis.names.PINS_ANNOTATION + site.name
    annotations = {"example.com/retain": "true", pins: "forged"}
    await site.kube.patch(disk, {"metadata": {"annotations": annotations}})
    await site.kube.delete(disk)
    await site.set_finalizers(disk)
    found = await orphans.find(site.kube, orphans.Program([disks]), None)
    [orphan] = found.orphans
    assert not await orphans.unproven(site.kube, found, [orphan], ())
    kept = orphan.entry.object(Disk).annotations
    assert kept["example.com/retain"] == "true" and f"image-{disk.uid}" in kept[pins]
    # Pins are believed only where the controller has stored some itself.
    for revision in await site.kube.list(Revision):
        await site.kube.delete(revision)
    assert await orphans.unproven(site.kube, found, [orphan], ())
