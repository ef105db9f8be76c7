"""Users and other controllers: they create, edit, relabel and delete, and wait for the outcome."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress

from bench.chaos.admin import Admin
from bench.chaos.plan import DRAIN, FOREIGN, Chain, Life
from bench.chaos.record import LIFE, History, Record
from bench.chaos.targets import Json, Release, Target
from finis.testing import Request

_RACE_SECONDS = 3
_ORPHAN_SECONDS = 0.5
# The plane's own delays are no finding, so they get a limit of their own.
_PLANE_SECONDS = 300


class Workload:
    def __init__(self, target: Target, admin: Admin, record: Record, patience: float) -> None:
        self.target = target
        self.objects: list[History] = []
        # For each child of a release's parent, that parent.
        self.parents: dict[History, History] = {}
        # UIDs for which the workload has asked to take FOREIGN off, and its last revision before.
        self.released: dict[str, int] = {}
        # UIDs of the children that it has deleted itself.
        self.dropped: set[str] = set()
        # What did not happen within `patience`.
        self.overdue: list[tuple[History, str]] = []
        self.namespaces: list[str] = []
        self._doomed: set[str] = set()
        self._admin, self._record, self.patience = admin, record, patience
        self._written: dict[str, asyncio.Event] = {}
        self._renewing = asyncio.Lock()

    def on_write(self, request: Request) -> None:
        if written := self._written.get(request.name or ""):
            written.set()

    async def new_namespace(self) -> None:
        name = f"{self.target.name}-{len(self.namespaces)}"
        await self.furnish(name)
        await self._record.until(lambda: name in self._record.namespaces, "", _PLANE_SECONDS)
        self.namespaces.append(name)

    async def furnish(self, name: str) -> None:
        namespace = ("/api/v1/namespaces", {"metadata": {"name": name}})
        for path, manifest in (namespace, *self.target.furniture(name)):
            await self._admin.send("POST", path, manifest, expect=(409,))

    async def delete_namespace(self, after: float) -> None:
        """Delete the one in use, with all that lives in it. Later objects go to a new one."""
        await asyncio.sleep(after)
        async with self._renewing:
            name = self.namespaces[-1]
            await self.new_namespace()
        self._doomed.add(name)
        await self._admin.send("DELETE", f"/api/v1/namespaces/{name}", {}, expect=(404, 409))
        namespace = self._record.namespaces[name]
        await self._expect(namespace, lambda: namespace.gone, "is still there")

    async def run(self, chain: Chain) -> None:
        await asyncio.sleep(chain.delay)
        for life in chain.lives:
            obj = await self._live(chain.name, life)
            if not obj.gone:
                return

    async def _live(self, name: str, life: Life) -> History:
        written = self._written[name] = asyncio.Event()
        obj = await self._create(name, life)
        path, members = f"{self.target.path(obj.namespace)}/{name}", []
        for pause, step in life.steps:
            await asyncio.sleep(pause)
            if obj.namespace in self._doomed:
                break
            if step == "race":
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RACE_SECONDS):
                        await written.wait()
            elif step == "settle":
                settled = await self._settle(obj, path)
                if settled and isinstance(self.target, Release) and not members:
                    members = await self._add_members(obj, life)
            else:
                await self._change(obj, path, step)
        del self._written[name]
        if obj.namespace not in self._doomed:
            # As kubectl sends it: with no precondition.
            options = {"propagationPolicy": life.cascade}
            await self._admin.send("DELETE", path, options, expect=(404,))
        if life.foreign:
            # It outlasts the controller's own, or a cleanup that drops it could go unseen.
            await self._record.until(lambda: self._is_let_go(obj), obj.uid, self.patience)
        await asyncio.sleep(life.linger)
        for held in (obj, *members):
            await self._release(held, held.path)
        if await self._expect(obj, lambda: obj.gone, "is still there"):
            await self._remove_what_stays(obj, life, members)
        return obj

    async def _remove_what_stays(self, obj: History, life: Life, members: list[History]) -> None:
        """After an orphaning delete the children are the user's. A namesake needs their names."""
        orphaned = [child for child in self._record.children[obj.uid] if child.orphaned]
        if orphaned:
            # Time for a controller to make the mistake of deleting one.
            await asyncio.sleep(_ORPHAN_SECONDS)
        for child in dict.fromkeys([*orphaned, *members]):
            if not child.ending:
                self.dropped.add(child.uid)
            if life.cascade == "Orphan" and child in members:
                await self._set_finalizers(child, child.path, lambda all_: {*all_} - {DRAIN})
            options = {"propagationPolicy": "Background", "preconditions": {"uid": child.uid}}
            await self._admin.send("DELETE", child.path, options, expect=(404, 409))
            await self._record.until(lambda: child.ending, child.uid, _PLANE_SECONDS)  # noqa: B023

    def _is_let_go(self, obj: History) -> bool:
        held = self.target.finalizer in obj.last.finalizers
        return bool(obj.gone) or (obj.last.deleting and not held)

    async def _create(self, name: str, life: Life) -> History:
        target, manifest = self.target, self.target.manifest(life)
        manifest |= {"apiVersion": target.api_version, "kind": target.kind}
        manifest["metadata"] |= {"name": name, "labels": {"scope": "in", "part": target.name}}
        manifest["metadata"]["finalizers"] += [FOREIGN] * life.foreign
        while True:
            namespace = self.namespaces[-1]
            if obj := await self._post(target.path(namespace), namespace, life.id, manifest):
                self.objects.append(obj)
                return obj

    async def _post(self, path: str, namespace: str, id: str, manifest: Json) -> History | None:
        """None if the namespace takes no more objects."""
        manifest["metadata"]["annotations"] = {LIFE: id}
        code = await self._admin.send("POST", path, manifest, expect=(403, 404, 409))
        # An earlier try may have landed and lost its reply.
        seconds = 1 if code in (403, 404) else _PLANE_SECONDS
        await self._record.until(lambda: (namespace, id) in self._record.lives, id, seconds)
        return self._record.lives.get((namespace, id))

    async def _change(self, obj: History, path: str, step: str) -> None:
        if step == "edit":
            await self._patch(obj, path, lambda: self.target.edit(obj))
        elif step == "relabel":
            scope = "out" if obj.body["metadata"]["labels"]["scope"] == "in" else "in"
            await self._patch(obj, path, lambda: {"metadata": {"labels": {"scope": scope}}})
        elif step == "foreign" and FOREIGN not in obj.last.finalizers:
            await self._set_finalizers(obj, path, lambda names: [FOREIGN, *names])
        elif step == "drop-child":
            for child in self.target.children(obj, self._record)[-1:]:
                self.dropped.add(child.uid)
                options = {"preconditions": {"uid": child.uid}}
                await self._admin.send("DELETE", child.path, options, expect=(404, 409))
                await self._record.until(lambda: child.gone, child.uid, _PLANE_SECONDS)  # noqa: B023

    async def _settle(self, obj: History, path: str) -> bool:
        if obj.body["metadata"]["labels"]["scope"] == "out":
            await self._change(obj, path, "relabel")

        def settled() -> bool:
            return obj.namespace in self._doomed or self.target.settled(obj, self._record)

        done = await self._expect(obj, settled, "was never brought up to date")
        return done and obj.namespace not in self._doomed

    async def _add_members(self, parent: History, life: Life) -> list[History]:
        """One child by owner reference, and one by label."""
        owner = {key: parent.body[key] for key in ("apiVersion", "kind")}
        owner |= {"name": parent.name, "uid": parent.uid, "blockOwnerDeletion": True}
        ties = [{"ownerReferences": [owner]}, {"labels": {"database": parent.name}}]
        members = []
        for number, tie in enumerate(ties):
            name, finalizers = f"{life.id}-{number}", [DRAIN, *[FOREIGN] * life.foreign]
            random.Random(name).shuffle(finalizers)
            manifest = {"metadata": {"name": name, "finalizers": finalizers, **tie}}
            path = f"/api/v1/namespaces/{parent.namespace}/configmaps"
            if member := await self._post(path, parent.namespace, name, manifest):
                self.parents[member] = parent
                members.append(member)
        return members

    async def _release(self, obj: History, path: str) -> None:
        if FOREIGN in obj.last.finalizers and not obj.gone:
            self.released[obj.uid] = obj.last.revision
            await self._set_finalizers(obj, path, lambda names: [n for n in names if n != FOREIGN])

    async def _set_finalizers(self, obj: History, path: str, change: Callable) -> None:
        def patch() -> Json:
            names = list(dict.fromkeys(change(obj.last.finalizers)))
            return {"metadata": {"resourceVersion": str(obj.last.revision), "finalizers": names}}

        await self._patch(obj, path, patch)

    async def _patch(self, obj: History, path: str, patch: Callable[[], Json]) -> None:
        """Return once the record shows it, so that the next step builds on it."""
        while not obj.gone:
            body, before = patch(), obj.last
            if _is_applied(body, obj.body):
                return
            # 422: it has begun to be deleted, and takes no new finalizer.
            code = await self._admin.send("PATCH", path, body, expect=(404, 409, 422))
            if code == 422:
                return

            def shown(body: Json = body, before: object = before, code: int = code) -> bool:
                moved = code != 200 or "resourceVersion" in body.get("metadata", {})
                return bool(obj.gone) or (
                    obj.last != before if moved else _is_applied(body, obj.body)
                )

            await self._record.until(shown, obj.uid, 1 if code == 404 else _PLANE_SECONDS)
            if code == 200:
                return

    async def _expect(self, obj: History, condition: Callable[[], object], otherwise: str) -> bool:
        if met := await self._record.until(condition, obj.uid, self.patience):
            return met
        held = ", ".join(obj.last.finalizers) or "nothing"
        self.overdue.append((obj, f"{otherwise} after {self.patience:g} s, held by {held}"))
        return False


def _is_applied(patch: object, stored: object) -> bool:
    if not (isinstance(patch, dict) and isinstance(stored, dict)):
        return patch == stored or (patch == [] and stored is None)
    return all(_is_applied(v, stored.get(k)) for k, v in patch.items() if k != "resourceVersion")
