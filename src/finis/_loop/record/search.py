"""Reading a Loop's records from outside its process, wherever they are."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from finis._base.errors import Error, Forbidden
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._client.client import Client
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.lookup import look_up
from finis._loop.loop import Loop
from finis._loop.record.entries import (
    Entry,
    as_deleted,
    entry_for,
    is_record,
    record_name,
    with_notes_of,
)
from finis._loop.record.history import judge
from finis._loop.record.secrets import SECRETS, Record
from finis.kinds import Namespace
from finis.names import RECORD_LABEL

_OVERTAKEN = "a DELETE overtook its finalizer; a running controller cleans it up by itself"


class Orphan(NamedTuple):
    entry: Entry
    record: Record


@dataclass
class Survey:
    records: list[Record] = field(default_factory=list)
    orphans: list[Orphan] = field(default_factory=list)
    # Orphans under the Loop's name that have none of its finalizers.
    foreign: list[Orphan] = field(default_factory=list)
    # Where it was not allowed to look, and what it could not read.
    warnings: list[str] = field(default_factory=list)
    errors: list[Error] = field(default_factory=list)


async def survey(
    kube: Client, loops: Collection[Loop], workload: str, namespace: str | None
) -> Survey:
    """The orphans of these Loops and of those that they start, in `namespace` or in all.

    Records are looked for in every namespace. Where Secrets cannot be listed so, they are looked
    for in each namespace that can be named: also where `finis manifests` installs that `workload`.
    """
    api, found, likely = kube._api, Survey(), {kube.namespace, workload, f"{workload}-system"}
    for name in dict.fromkeys(record_name(loop.name) for loop in loops):
        found.records += await _records(api, name, likely, found)
    by_name = {loop.name: loop for loop in loops}
    for record in found.records:
        entries = [
            entry
            for entry in record
            if namespace in (None, entry.namespace) and is_of(entry, by_name.get(entry.loop))
        ]
        for entry in await _orphans(api, record, entries):
            cleanup = (loop := by_name.get(entry.loop)) and loop.cleanup
            ours = not cleanup or cleanup._on(entry.object(kind_in(entry, loop)))
            (found.orphans if ours else found.foreign).append(Orphan(entry, record))
    found.orphans.sort(key=lambda o: (o.entry.namespace or "", o.entry.name, str(o.entry.since)))
    return found


def is_of(entry: Entry, loop: Loop | None) -> bool:
    """Unrelated controllers may have one name. A Loop that is not known was started by another."""
    return loop is None or not loop.kinds or any(map(entry.is_of, loop.kinds))


def kind_in(entry: Entry, loop: Loop | None) -> Kind:
    """The entry's kind, with the type that the Loop gives its spec."""
    kind = Kind(entry.api_version, entry.kind)
    return next((own for own in (loop.kinds if loop else ()) if own == kind), kind)


async def _records(api: Api, name: str, likely: Collection[str], found: Survey) -> list[Record]:
    refusal: Forbidden | None = None
    try:
        selector = f"{RECORD_LABEL}={name}"
        secrets = await api.list(SECRETS, None, selector=selector, metadata_only=True)
        namespaces = {secret.namespace or "" for secret in secrets if is_record(secret)}
    except Forbidden as error:
        refusal, namespaces = error, set(likely)
        with suppress(Forbidden):
            listed = await api.list(await api.resource(Namespace), None, metadata_only=True)
            namespaces.update(each.name for each in listed)
    records = [Record(api, namespace, name) for namespace in sorted(namespaces)]
    await each(records, Record.load, workers=8)
    if refusal:
        records = [r for r in records if not any(isinstance(e, Forbidden) for e in r.refusals)]
        if not records:
            found.errors.append(Error(f"the record of {name} can be read nowhere: {refusal}"))
            return []
        where = ", ".join(record.namespace for record in records)
        found.warnings.append(f"the records of {name} could be looked for only in {where}")
    found.errors += [error for record in records for error in record.refusals]
    return records


async def _orphans(api: Api, record: Record, entries: list[Entry]) -> list[Entry]:
    """With those that a controller would find to have gone, were it running."""
    young = [entry for entry in entries if entry.state != "orphan"]
    alive = await look_up(api, [entry.ref for entry in young])

    def is_open(entry: Entry) -> bool:
        now = alive.get(entry.ref)
        if now and not (now.deleting and set(entry.finalizers).isdisjoint(now.finalizers)):
            return False
        return bool(record.get(entry.id)) and not record.get(entry.id._replace(orphan=True))

    if any(map(is_open, young)):
        # A running controller drops an entry and then lets its object go.
        await record.load(again=True)
    judged = await each(filter(is_open, young), lambda entry: _judged(api, entry), workers=8)
    return [*(entry for entry in entries if entry.state == "orphan"), *filter(None, judged)]


async def _judged(api: Api, entry: Entry) -> Entry | None:
    now = api.transport.server_now().replace(microsecond=0)
    if entry.state == "overtaken":
        return replace(entry, state="orphan", since=entry.since or now, reason=_OVERTAKEN)

    def holds(obj: Object) -> bool:
        return not set(entry.finalizers).isdisjoint(obj.finalizers)

    known = entry.object(kind_in(entry, None))
    verdict = await judge(api, known, holds, metadata_only=False)
    if verdict.fate in ("alive", "released"):
        return None
    # An editor may have forged the object's own.
    state = as_deleted(with_notes_of(known, verdict.state, overrule=True), now)
    names = [name for name in state.finalizers if name in entry.finalizers]
    orphan = entry_for(entry.loop, "orphan", state, names)
    return replace(orphan, since=now, reason=verdict.reason or _OVERTAKEN)
