"""`finis orphans`."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
from msgspec import structs

import finis
from finis._loop.record import ledger
from finis._loop.record.entries import entry_for
from finis._loop.record.secrets import Record
from finis._orphans import cleaning, orphans
from tests.record.disks import IMAGE, Disk
from tests.support import rule, run_finis, until, user_with_role

PROGRAM = """
from pathlib import Path
import finis

async def remove(disk, ctx):
    Path(f"{{disk.name}}-{{disk.spec['size']}}.removed").touch()

print("loaded")
kind = finis.Kind("record.example.com/v1", "Disk")
loop = finis.Loop({name!r}, [kind], None, cleanup=finis.Cleanup(["example.com/image"], remove))
"""


async def orphaned(site, *names):
    async with site.running():
        for name in names:
            await site.force_off(await site.made(name))


async def clean_up(site, loop=None, timeout=60):
    outcome, program = cleaning.Outcome(), orphans.Program([loop or site.loop()])
    await cleaning.clean_up(site.kube, program, await site.orphans(), outcome, site.name, timeout)
    return outcome


async def test_the_command_lists_cleans_up_and_forgets(site, kubeconfig, tmp_path):
    await orphaned(site, "a", "b", "c")
    (tmp_path / "op.py").write_text(PROGRAM.format(name=site.name))
    await site.make("b")

    def run(*arguments):
        return run_finis("orphans", "op.py", *arguments, kubeconfig=kubeconfig, cwd=tmp_path)

    listed = json.loads(run("-o", "json").stdout)["orphans"]
    assert [each["object"]["name"] for each in listed] == ["a", "b", "c"]
    assert list(listed[0]) == ["object", "finalizers", "since", "reason"]
    assert listed[0]["finalizers"] == [IMAGE]

    assert run("--clean-up").returncode == 2
    assert not list(tmp_path.glob("*.removed"))
    assert run("--forget", f"{site.name}/c", "--yes").returncode == 0
    done = run("--clean-up", "--yes")
    assert (done.returncode, "/b is not cleaned up" in done.stderr) == (1, True)
    assert [file.name for file in tmp_path.glob("*.removed")] == ["a-1.removed"]
    assert [entry.name for entry in await site.entries()] == ["b"]


async def test_a_leader_learns_of_an_orphan_that_another_process_stored(site, monkeypatch):
    monkeypatch.setattr(ledger, "_REREAD_SECONDS", 0.5)
    async with site.running():
        disk = await site.kube.refresh(await site.made())
        record = Record(site.kube._api, site.name, site.name)
        record.put(entry_for(site.name, "orphan", disk, [IMAGE]))
        await record.save(*record.unsaved)
        await until(site.ctx._runner.ledger.orphans)


async def test_a_namespace_chooses_the_orphans_and_does_not_confine_their_cleanups(site):
    async def remove(disk, ctx):
        reach.append(ctx.namespaces)

    reach = []
    await orphaned(site, "a")
    await clean_up(site, replace(site.loop(), cleanup=finis.Cleanup([IMAGE], remove)))
    assert reach == [()]


async def test_a_name_that_is_no_orphans_changes_nothing(site):
    await orphaned(site, "a")
    found = await site.orphans()
    assert orphans.choose(found, ["a"], site.name) == found
    with pytest.raises(finis.InputError, match="no orphan is named a,"):
        orphans.choose(found, [f"{site.name}/a", "a"], "elsewhere")


async def test_a_namesake_that_comes_during_the_cleanup_waits_for_it(site):
    async with site.running():
        await site.force_off(await site.made())
        site.attached = 1
        cleaning_up = asyncio.create_task(clean_up(site))
        await until(lambda: site.attached > 1)
        namesake, reads = await site.make(spec={"size": 9}), site.proxy.count(resource="secrets")
        await until(lambda: site.proxy.count(resource="secrets") > reads + 24)
        assert not (await site.kube.refresh(namesake)).finalizers
        site.attached = False
        assert len((await cleaning_up).cleaned) == 1
        await until(lambda: site.images == {"d": {"size": 9}})
        await until(lambda: site.ctx._runner.ledger.orphans() == [])


async def test_a_cleanup_that_fails_or_does_not_end_keeps_its_orphan(site):
    async def broken(disk, ctx):
        raise RuntimeError("the pool is offline")

    await orphaned(site, "a")
    loop = replace(site.loop(backoff=(0.01, 0.01)), cleanup=finis.Cleanup([IMAGE], broken))
    [(_, why)] = (await clean_up(site, loop)).failed
    assert "RuntimeError" in why
    site.attached = 1
    assert len((await clean_up(site, timeout=0.3)).failed) == 1
    [entry] = await site.entries()
    assert (entry.state, entry.claimed_until) == ("orphan", None)


async def test_forgetting_an_overtaken_object_frees_its_name(site, gate):
    disk, site.attached = await site.make(), 1
    async with AsyncExitStack() as stack:
        async with gate.deleting(disk):
            await stack.enter_async_context(site.running())
            await until(lambda: site.images)
        await site.states("overtaken")
        await site.make(spec={"size": 9})
        await orphans.forget(await site.orphans())
        await until(lambda: site.images == {"d": {"size": 9}})
    assert not site.removed


async def test_it_looks_where_it_may_and_leaves_out_what_is_anothers(site, control_plane):
    await orphaned(site, "a")
    kubeconfig = user_with_role(control_plane, site.name, rule("get", "secrets"))
    other = replace(site.loop(), cleanup=finis.Cleanup(["example.com/other"], site.remove))
    async with finis.connect(kubeconfig, namespace=site.name) as narrow:
        found = await orphans.find(narrow, orphans.Program([site.loop()]), None)
        assert len(found.orphans) == 1 and f"only in {site.name}" in found.warnings[0]
        found = await orphans.find(narrow, orphans.Program([other]), None)
        assert (len(found.orphans), len(found.foreign)) == (0, 1)
        unrelated = orphans.Program([site.loop(finis.Kind(Disk.api_version, "Tape"))])
        assert not (await orphans.find(narrow, unrelated, None)).orphans


async def test_a_record_that_a_tenant_has_planted_is_not_run(site, kubeconfig, tmp_path):
    await orphaned(site, "a")
    (tmp_path / "op.py").write_text(PROGRAM.format(name=site.name))
    theirs, [entry] = f"{site.name}-tenant", await site.entries()
    head = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": theirs}}
    await site.kube.create(head)
    planted = Record(site.kube._api, theirs, site.name)
    planted.put(structs.replace(entry, name="neighbours", uid="made-up"))
    await planted.save(*planted.unsaved)
    # What a StatefulSet of theirs could be given.
    labels = {finis.names.RECORDS_LABEL: site.name}
    metadata = {"name": f"finis-{site.name}-home-5d8f7c9b44", "namespace": theirs, "labels": labels}
    head = {"apiVersion": "apps/v1", "kind": "ControllerRevision", "metadata": metadata}
    await site.kube.create({**head, "data": {}, "revision": 1})

    done = run_finis("orphans", "op.py", "--clean-up", "--yes", kubeconfig=kubeconfig, cwd=tmp_path)
    assert (done.returncode, "--recorded-in" in done.stderr) == (1, True)
    assert [file.name for file in tmp_path.glob("*.removed")] == ["a-1.removed"]
    found = await orphans.find(site.kube, orphans.Program([site.loop()]), None)
    assert found.orphans and not await orphans.unproven(site.kube, found, found.orphans, [theirs])
