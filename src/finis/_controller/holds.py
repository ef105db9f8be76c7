"""`ctx.hold`: a finalizer on another object, for as long as any of ours has a use for it.

Each holder records what it holds before the finalizer goes on. A second Loop takes the finalizer
off once no holder has that record, so it needs no word from the last holder, which may have been
removed by force or while we were down.

Another shard may take a hold just as this one lets go. So the one that lets go first marks the
object, then looks for holders, and removes the finalizer only from the state that it marked. The
one that takes first records, then reads the object, and clears a mark. One of them sees the other.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from finis._base.errors import Blocked, InputError, Wait
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._controller.errors import Gone, Pause
from finis._controller.reasons import waiting_for
from finis._controller.rules.holds import (
    HOLDING,
    RELEASING,
    held_by_others,
    is_deadlocked,
    parties_of,
    parties_text,
    party,
)
from finis._controller.rules.records import mirror_of, split_path
from finis._controller.state import State
from finis._controller.subject import Overtaken, Subject
from finis._kube.concurrency import Batched
from finis._kube.finalizers import add_finalizers, remove_finalizers
from finis._loop.key import Key
from finis.names import HELD_ANNOTATION, HOLD_FINALIZER, HOLDS_ANNOTATION


class Holds:
    def __init__(self, state: State, release: Callable[[Key], None]) -> None:
        """`release` asks for `let_go` of an object."""
        self._state = state
        self._release = release
        self._finalizer = HOLD_FINALIZER + state.name
        # What is held is often a credential, which a controller that runs Jobs must never receive.
        self._api = replace(state.api, metadata_replies=True)
        self._by_holder: dict[str, dict[str, Key]] = {}
        self._holders: Counter[str] = Counter()
        self._stored_holders = Batched(self._list_holders)

    def note(self, holder: Object) -> None:
        """Take a holder's latest state, and look again at whatever it has stopped holding."""
        recorded = self._state.memos.of(holder.uid, HOLDS_ANNOTATION)
        self._count(holder.uid, self._held_by(holder, recorded))

    def forget(self, uid: str, recorded: Mapping[str, Any]) -> None:
        """Once a holder is gone and needs no cleanup. It may have gone before we started."""
        self._count(uid, self._by_holder.get(uid, {}) | _keys(recorded))
        self._count(uid, {})

    def _count(self, holder: str, after: dict[str, Key]) -> None:
        before = self._by_holder.pop(holder, {})
        if after:
            self._by_holder[holder] = after
        if after or before:
            self._holders.update(after.keys() - before.keys())
        for uid in before.keys() - after.keys():
            self._holders[uid] -= 1
            if not self._holders[uid]:
                del self._holders[uid]
                self._look_again(before[uid])

    async def take(self, holder: Subject, target: Object) -> bool:
        """Return once the hold is stored, and say whether that took a write."""
        state, memos, obj = self._state, self._state.memos, holder.obj
        recorded = memos.of(obj.uid, HOLDS_ANNOTATION)
        # Under -n this process sees only some of those who may hold a cluster-scoped object.
        confined = state.ctx.namespaces and not target.namespace
        ours = party(obj.kind, obj.namespace if confined else None)
        if target.uid in recorded and parties_of(target, state.name).get(ours) == HOLDING:
            return False
        if target.deleting and not (
            self._finalizer in target.finalizers and target.uid in recorded
        ):
            raise _too_late(target)
        await memos.change(holder, HOLDS_ANNOTATION, {**recorded, target.uid: [*target.ref[:4]]})
        holder.require_unchanged(obj)
        stored = state.cached(Key.of(obj))
        if not (isinstance(holder, Overtaken) or (stored and stored.uid == obj.uid)):
            # It went during the pass, so no further event would end a hold counted now.
            raise Gone
        self.note(holder.obj)
        current: Object | None = target
        if parties_of(target, state.name).get(ours) == HOLDING:
            resource = await self._api.resource(target.kind)
            current = await self._api.find(resource, target.namespace, target.name)
        if current and current.uid == target.uid:
            current = await self._mark(current, {ours: HOLDING})
        if not (current and current.uid == target.uid):
            raise Wait(f"{target} went before it could be held", seconds=1)
        if self._finalizer not in current.finalizers:
            raise _too_late(target)
        return True

    async def keep_only(self, holder: Subject, uids: set[str]) -> None:
        recorded = self._state.memos.of(holder.obj.uid, HOLDS_ANNOTATION)
        if not recorded.keys() <= uids:
            kept = {uid: entry for uid, entry in recorded.items() if uid in uids}
            await self._state.memos.change(holder, HOLDS_ANNOTATION, kept)
            self.note(holder.obj)

    async def await_holders(self, subject: Subject) -> None:
        """Before a cleanup: it would destroy what the object's holders still need."""
        obj = subject.obj
        held = [name for name in obj.finalizers if name.startswith(HOLD_FINALIZER)]
        if not held:
            return
        others = held != [self._finalizer] or held_by_others(obj, self._state.controller)
        # Nobody can take a finalizer off the last state of an object that is gone.
        if others and not isinstance(subject, Overtaken):
            other = next((name for name in held if name != self._finalizer), self._finalizer)
            raise Pause(f"waiting for the objects that hold it with {other} to be cleaned up")
        holders = await self._stored_holders()
        if not is_deadlocked(obj.uid, holders):
            raise Pause(waiting_for(holders[obj.uid], "to stop holding it"), 5)

    async def let_go(self, target: Object) -> None:
        """Take the finalizer off, unless the object has a holder."""
        state = self._state
        parties = parties_of(target, state.name)
        kind, namespaces = state.controller.kind, state.ctx.namespaces
        ours = [
            name
            for name in parties or [party(kind)]
            if name.partition("/")[0] == party(kind)
            and (not namespaces or name.partition("/")[2] in ("", *namespaces))
        ]
        if not ours:
            return
        if await self._is_held(target):
            if not parties:
                # The first release took it, and said nothing of whose it is.
                await self._mark(target, dict.fromkeys(ours, HOLDING), like=target)
            return
        marked = await self._mark(target, dict.fromkeys(ours, RELEASING), like=target)
        if marked is None or await self._is_held(marked):
            return
        if parties_of(marked, state.name).keys() - ours:
            await self._mark(marked, dict.fromkeys(ours), like=marked)
        else:
            await remove_finalizers(
                self._api,
                marked,
                [self._finalizer],
                if_unchanged=True,
                annotations=[HELD_ANNOTATION + state.name],
            )

    async def _is_held(self, target: Object) -> bool:
        if target.uid in self._holders:
            return True
        ending = {obj.uid for obj in self._state.unfinished()}
        holders = (await self._stored_holders()).get(target.uid, ())
        if holders and all(holder.uid in ending for holder in holders):
            # Its cleanup may be done already, and nothing tells when it then leaves the record.
            raise Wait("its last holder is gone, and still on record", seconds=2)
        return bool(holders)

    async def _mark(
        self, target: Object, changes: Mapping[str, str | None], like: Object | None = None
    ) -> Object | None:
        """Add the finalizer, and change some parties. With `like`, only in that very state."""
        name = self._state.name

        def annotations(current: Object) -> dict[str, str | None]:
            if like and current is not like:
                raise Wait(f"{target} has changed", seconds=0)
            parties = {**parties_of(current, name), **changes}
            return {HELD_ANNOTATION + name: parties_text({p: s for p, s in parties.items() if s})}

        return await add_finalizers(self._api, target, [self._finalizer], annotations=annotations)

    def _look_again(self, held: Key) -> None:
        # An earlier release of the controller may have read another version, or other kinds.
        for kind in self._state.controller.reads:
            if (kind.group, kind.kind) == (held.kind.group, held.kind.kind):
                self._release(held._replace(kind=kind))

    async def _list_holders(self) -> dict[str, list[Object]]:
        """Who holds each UID, as the server has it now."""
        state = self._state
        objects = {obj.uid: obj for obj in (*state.unfinished(), *await state.stored_objects())}
        records = await state.memos.stored()
        for uid, record in records.items():
            namespace, name = split_path(record.path)
            if uid not in objects and state.reaches(namespace):
                # It is gone, and its shard has yet to find that it needs no cleanup.
                metadata = {"uid": uid, "namespace": namespace, "name": name}
                objects[uid] = Object.from_dict({"metadata": metadata}, state.controller.kind)
        holders: dict[str, list[Object]] = {}
        for obj in objects.values():
            sections = records[obj.uid].sections if obj.uid in records else {}
            for uid in self._held_by(obj, sections.get(HOLDS_ANNOTATION, {})):
                holders.setdefault(uid, []).append(obj)
        return holders

    def _held_by(self, holder: Object, recorded: Mapping[str, Any]) -> dict[str, Key]:
        """By its record or by its annotation: another installation's records are not ours."""
        mirror = mirror_of(holder, HOLDS_ANNOTATION + self._state.name)
        if not (recorded or mirror):
            return {}
        # Not the finalizer for its children, which may wait for the very object that is held.
        if holder.deleting and not self._state.controller._awaits_cleanup(holder):
            return {}
        return _keys(mirror.values if mirror and mirror.uid == holder.uid else {}) | _keys(recorded)


def _keys(entries: Mapping[str, Any]) -> dict[str, Key]:
    try:
        refs = msgspec.convert(entries, dict[str, Ref])
        return {u: Key(Kind(r.api_version, r.kind), r.namespace, r.name) for u, r in refs.items()}
    except (InputError, msgspec.ValidationError):
        # An annotation that was damaged by hand. The holder's own pass mends it.
        return {}


def _too_late(target: Object) -> Blocked:
    return Blocked(f"{target} is being deleted and cannot be held: let it go, then replace it")
