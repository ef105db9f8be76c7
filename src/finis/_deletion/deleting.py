"""`finis delete` in two steps: `prepare` only reads, and `Deletion.carry_out` deletes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

import msgspec

from finis._base.errors import ApiError, Error
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._deletion.choose import Choice, Chosen, choose, still_matches
from finis._deletion.leftovers import Leftover, explain_leftovers
from finis._deletion.plan import Plan, make_plan
from finis._deletion.returned import Returned, find_returned
from finis._deletion.rules.cascade import propagation
from finis._deletion.rules.options import Options
from finis._deletion.teardown import Teardown
from finis._graph import storage
from finis._graph.inventory import keep_mark
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.delete import delete_object
from finis._kube.lookup import look_up


class Deletion(msgspec.Struct):
    api: Api
    chosen: Chosen
    plan: Plan
    teardown: Teardown
    #: None where there was no time, or no need, for a diagnosis.
    left: Sequence[Leftover] | None = None
    returned: Sequence[Returned] = ()

    async def carry_out(
        self, timeout: float | None, watched: Callable[[Awaitable[bool]], Awaitable[bool]]
    ) -> None:
        """`watched` awaits the deletes, and may show their progress meanwhile."""
        teardown = self.teardown
        if not await watched(teardown.run(timeout)):
            self.left = await explain_leftovers(self.api, teardown)
        if self.plan.options.wait:
            named = [obj for obj in teardown.deleted if obj.uid in self.plan.reach.named]
            self.returned = await find_returned(self.api, named, self.plan.doomed)

    async def rehearse(self) -> list[Error]:
        """What the server says against the DELETEs of the named objects, by a dry run of each."""

        async def refusal(obj: Object) -> Error | None:
            policy = propagation(obj, self.plan.options.cascade)
            try:
                await delete_object(self.api, obj, propagation=policy, dry_run=True)
            except ApiError as error:
                return error
            return None

        named = (obj for uid, obj in self.plan.doomed.items() if uid in self.plan.reach.named)
        return [error for error in await each(named, refusal) if error]


async def prepare(
    api: Api, choice: Choice, default_namespace: str, options: Options, *, include_kept: bool
) -> Deletion:
    chosen = await choose(api, choice, default_namespace)

    def mark(obj: Object) -> str | None:
        if include_kept or obj.uid in chosen.by_name or obj.deleting:
            return None
        return keep_mark(obj.labels, obj.annotations) or chosen.marked.get(obj.uid)

    async def recheck(obj: Object) -> str | None:
        if found := mark(obj):
            return f"it is now marked {found}"
        return None if await still_matches(api, choice, obj) else "it no longer matches"

    kept = {obj.uid: (obj, found) for obj in chosen.objects if (found := mark(obj))}
    # Deleting a bound volume cannot be undone, and would take effect once its claim goes.
    claims = [obj.ref for obj, _ in kept.values() if storage.is_claim(obj)]
    if volumes := [o for o in chosen.objects if claims and storage.is_volume(o)]:
        bound = {storage.volume_of(c): c for c in (await look_up(api, claims, whole=True)).values()}
        for volume in volumes:
            claim = bound.get(volume.ref._replace(uid=None))
            if claim and not (volume.uid in chosen.by_name or volume.deleting):
                kept.setdefault(volume.uid, (volume, f"{kept[claim.uid][1]} by way of its claim"))
    named = [obj for obj in chosen.objects if obj.uid not in kept]
    # An earlier run may have timed out on their dependents, which still need what is left.
    absent = chosen.absent if options.cascade == "auto" and named else ()
    absent = [ref for ref in absent if is_custom(Kind(ref.api_version, ref.kind))]
    plan = await make_plan(api, named, options, kept=kept, absent=absent)
    return Deletion(api, chosen, plan, Teardown(api, plan, recheck=recheck))
