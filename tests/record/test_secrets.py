"""The Secrets that make up one record."""

import base64
import gzip
import random
from datetime import UTC, datetime

import pytest

import finis
from finis._loop.record.entries import Id, entry_for, unpack
from finis._loop.record.secrets import Record
from finis._loop.record.youth import seconds_held
from finis.kinds import ConfigMap, Secret


def entry(name, state="young", noise=0):
    metadata = {"name": name, "namespace": "a", "uid": name, "resourceVersion": "1"}
    data = {"noise": base64.b64encode(random.Random(name).randbytes(noise)).decode()}
    obj = finis.Object.from_dict({"metadata": metadata, "data": data}, ConfigMap)
    return entry_for("loop", state, obj, ["example.com/x"])


async def opened(kube):
    record = Record(kube._api, kube.namespace, "r")
    await record.load()
    return record


async def store(record, *entries):
    for each in entries:
        record.put(each)
    await record.save(*(each.id for each in entries))


async def names(kube):
    return sorted(each.name for each in await opened(kube))


async def test_two_processes_keep_each_others_entries(kube):
    one, other = await opened(kube), await opened(kube)
    await store(one, entry("a"))
    await store(other, entry("b"))
    await store(one, entry("c"))
    other.drop(entry("b").id)
    await other.save(entry("b").id)
    assert await names(kube) == ["a", "c"]


async def test_a_write_whose_reply_is_lost_can_still_be_taken_back(kube, proxy):
    async with finis.connect(proxy.kubeconfig) as faulty:
        record = await opened(faulty)
        with proxy.drop_reply(verb="create"), pytest.raises(finis.Error):
            await store(record, entry("a"))
        assert await names(kube) == ["a"]
        record.drop(entry("a").id)
        await record.save(entry("a").id)
    assert await names(kube) == []


async def test_a_secret_that_is_deleted_comes_back_with_its_entries(kube):
    record = await opened(kube)
    await store(record, entry("a", "orphan"))
    await kube.delete(await kube.get(Secret, "finis-r-orphans-0"))
    await store(record, entry("b", "orphan"))
    assert await names(kube) == ["a", "b"]


async def test_orphans_are_never_dropped_and_leave_room_for_the_young(kube, monkeypatch):
    monkeypatch.setattr("finis._loop.record.secrets._BYTES_A_SECOND", 1e12)
    record = await opened(kube)
    await store(record, *(entry(f"o{number}", "orphan", 700_000) for number in range(4)))
    with pytest.raises(finis.Error, match="no room"):
        await store(record, entry("o4", "orphan", 700_000))
    assert record.get(Id("loop", "o4", orphan=True))
    with pytest.raises(finis.Error, match="no room"):
        await store(record, entry("huge", noise=1_100_000), entry("small"))
    assert await names(kube) == ["o0", "o1", "o2", "o3", "small"]


@pytest.mark.parametrize("labels", [{}, {finis.names.RECORD_LABEL: "r"}])
async def test_a_secret_that_is_damaged_or_a_strangers_is_not_overwritten(kube, labels):
    metadata = {"name": "finis-r-young-0", "labels": labels}
    head = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}
    secret = await kube.create({**head, "stringData": {finis.names.RECORD_KEY: "hunter2"}})
    record = await opened(kube)
    await store(record, entry("a"))
    [refusal] = record.refusals
    assert "finis-r-young-0" in str(refusal) and "hunter2" not in str(refusal)
    assert (await kube.refresh(secret)).resource_version == secret.resource_version
    assert await names(kube) == ["a"]


def test_the_stored_format_stays_readable():
    stored = b"""[{"loop": "disks", "state": "orphan", "apiVersion": "v1", "kind": "ConfigMap",
        "namespace": "shop", "name": "logs", "uid": "u", "resourceVersion": "7",
        "finalizers": ["a.example/b"], "body": {"metadata": {"name": "other"}, "data": {"k": "v"}},
        "since": "2026-01-02T03:04:05Z", "reason": "why"}]"""
    [read] = unpack(gzip.compress(stored), "here")
    obj = read.object(ConfigMap)
    assert (obj.ref, obj["data"]) == (("v1", "ConfigMap", "shop", "logs", "u"), {"k": "v"})


def writer(second, *finalizers, **more):
    owned = {"f:metadata": {"f:finalizers": {f'v:"{name}"': {} for name in finalizers}}}
    return {"time": f"2026-01-01T00:00:{second:02}Z", "fieldsV1": owned, **more}


@pytest.mark.parametrize(
    ("writers", "seconds"),
    [
        ([writer(0), writer(20, "ours"), writer(50, "theirs")], 40),
        # Admission added it, with any of the writes.
        ([writer(0), writer(30), writer(50, subresource="status")], 30),
        ([], 0),
    ],
)
def test_how_long_a_finalizer_has_been_on_is_never_overestimated(writers, seconds):
    metadata = {"creationTimestamp": "2026-01-01T00:00:00Z", "managedFields": writers}
    obj = finis.Object.from_dict({"metadata": metadata}, ConfigMap)
    assert seconds_held(obj, ["ours"], datetime(2026, 1, 1, 0, 1, tzinfo=UTC)) == seconds


def test_no_copy_of_a_secrets_data_is_recorded():
    kept = {"example.com/retain": "true", "pins.finis.dev/c": '{"values":{"data":"disk-1"}}'}
    copy = {"kopf.zalando.org/last-handled-configuration": '{"data": {"k": "aHVudGVyMg=="}}'}
    metadata = {"name": "s", "uid": "u", "resourceVersion": "1", "annotations": kept | copy}
    secret = finis.Object.from_dict({"metadata": metadata}, Secret)
    assert entry_for("loop", "young", secret, []).object(Secret).annotations == kept
