"""Finding a program's orphans, choosing among them, and forgetting them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass

from finis._base.errors import InputError
from finis._base.text import some_of
from finis._client.client import Client
from finis._kube.concurrency import each
from finis._loop.loop import Loop
from finis._loop.record.home import is_home
from finis._loop.record.search import Orphan, Survey, kind_in, survey
from finis._run.addresses import as_name
from finis._run.serve import Runnable, loops_of
from finis.names import PINS_ANNOTATION


@dataclass(frozen=True)
class Program:
    controllers: Sequence[Runnable]
    # Makes the Loop of that name which one of them starts at run time, or raises why it cannot.
    started: Callable[[Client, str], Awaitable[Loop]] | None = None

    async def loop(self, kube: Client, name: str) -> Loop:
        """A new one each time, since a Controller's keeps state."""
        for loop in loops_of(self.controllers):
            if loop.name == name and loop.cleanup:
                return loop
        if self.started is None:
            raise InputError(f"its cleanup belongs to the Loop {name}, which is not among these")
        return await self.started(kube, name)


async def find(kube: Client, program: Program, namespace: str | None) -> Survey:
    """The orphans in that namespace, or in all."""
    mains = [loops_of([controller])[0] for controller in program.controllers]
    return await survey(kube, mains, as_name(mains[0].name), namespace)


def choose(orphans: Sequence[Orphan], names: Collection[str], namespace: str) -> list[Orphan]:
    """Those named as `[NS/]NAME`, or all. Raises `InputError` for a name that fits none."""

    def spellings(orphan: Orphan) -> set[str]:
        its, name = orphan.entry.namespace, orphan.entry.name
        return {f"{its}/{name}" if its else name, *([name] if its == namespace else [])}

    known = {spelling for orphan in orphans for spelling in spellings(orphan)}
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"no orphan is named {some_of(unknown, 5)}, so nothing was changed: "
            "write NAMESPACE/NAME as the list shows it"
        )
    return [orphan for orphan in orphans if not names or spellings(orphan).intersection(names)]


async def unproven(
    kube: Client, found: Survey, orphans: Sequence[Orphan], homes: Collection[str]
) -> list[tuple[Orphan, str]]:
    """Those that a tenant may have made up, each with why. The user vouches for `homes`.

    A controller makes its record with its first object, and nobody else can take that away. So
    the only record needs no proof, unless it has pins: those always leave one.
    """
    records = [r for r in dict.fromkeys(o.record for o in orphans) if r.namespace not in homes]
    proven = await each(records, lambda r: is_home(kube._api, r.namespace, r.name), workers=8)
    doubted = {record for record, home in zip(records, proven, strict=True) if not home}

    def needs_proof(orphan: Orphan) -> bool:
        entry, record = orphan
        notes = entry.object(kind_in(entry, None)).annotations
        return any(key.startswith(PINS_ANNOTATION) for key in notes) or any(
            other.name == record.name and other is not record for other in found.records
        )

    said = (
        "anyone who may write Secrets in {0} could have recorded it, and nothing shows that the "
        "controller has run there. If it has, pass --recorded-in {0}"
    )
    return [
        (orphan, said.format(orphan.record.namespace))
        for orphan in orphans
        if orphan.record in doubted and needs_proof(orphan)
    ]


async def forget(orphans: Collection[Orphan]) -> None:
    """Drop them from their records for good."""

    async def drop(orphan: Orphan) -> None:
        ids = (orphan.entry.id, orphan.entry.id._replace(orphan=False))
        for id_ in ids:
            orphan.record.drop(id_)
        await orphan.record.save(*ids)

    await each(orphans, drop, workers=len(orphans))
