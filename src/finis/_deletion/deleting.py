"""`finis delete` in two steps: `prepare` only reads, and `Deletion.carry_out` deletes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._deletion.choose import Choice, Chosen, choose
from finis._deletion.impact import Impact, assess
from finis._deletion.leftovers import Leftover, explain_leftovers
from finis._deletion.plan import Plan, make_plan
from finis._deletion.rules.cascade import Cascade
from finis._deletion.teardown import Teardown
from finis._kube.api import Api


@dataclass
class Deletion:
    api: Api
    cascade: Cascade
    chosen: Chosen
    plan: Plan
    impact: Impact
    teardown: Teardown
    #: None where there was no time, or no need, for a diagnosis.
    left: Sequence[Leftover] | None = None

    async def carry_out(
        self, timeout: float | None, watched: Callable[[Awaitable[bool]], Awaitable[bool]]
    ) -> None:
        """`watched` awaits the deletes, and may show their progress meanwhile."""
        # An earlier run may have timed out on their dependents, which still need what is left.
        absent = self.chosen.absent if self.cascade == "auto" and self.plan.waves else ()
        after = [ref for ref in absent if is_custom(Kind(ref.api_version, ref.kind))]
        if not await watched(self.teardown.run(timeout, after=after)):
            self.left = await explain_leftovers(self.api, self.teardown)


async def prepare(api: Api, choice: Choice, default_namespace: str, cascade: Cascade) -> Deletion:
    chosen = await choose(api, choice, default_namespace)
    plan = await make_plan(api, chosen.objects)
    impact = await assess(api, plan)
    return Deletion(api, cascade, chosen, plan, impact, Teardown(api, plan, cascade=cascade))
