"""Everything that is read and checked before the first delete."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._base.resource import Unseen
from finis._deletion.rules.order import CONTAINERS, NAMESPACES, waves
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.delete import delete_object
from finis._kube.scan import scan, scannable


@dataclass
class Plan:
    """`contents` is what each named namespace and CRD takes with it, by its UID."""

    named: Sequence[Object]
    waves: list[list[Object]] = field(default_factory=list)
    contents: dict[str, list[Object]] = field(default_factory=dict)
    unseen: list[Unseen] = field(default_factory=list)

    @property
    def doomed(self) -> dict[str, Object]:
        """All that goes, dependents aside, by UID."""
        return {obj.uid: obj for group in (*self.waves, *self.contents.values()) for obj in group}


async def make_plan(api: Api, named: Sequence[Object]) -> Plan:
    """Raises, with nothing changed, if the server would refuse to delete a namespace or a CRD."""
    plan = Plan(list({obj.uid: obj for obj in named}.values()))
    # One that is already terminating is being emptied, in an order that is no longer ours.
    containers = [obj for obj in plan.named if obj in CONTAINERS and not obj.deleting]
    if containers:
        await each(containers, lambda container: delete_object(api, container, dry_run=True))
        await _read_contents(api, plan, containers)
    plan.waves = waves(plan.named, (obj for found in plan.contents.values() for obj in found))
    return plan


async def _read_contents(api: Api, plan: Plan, containers: Sequence[Object]) -> None:
    resources, down = await scannable(api, insist=True)
    namespaced = [r for r in resources if r.namespaced and r.name != "events"]
    custom = {r.name: r for r in resources if is_custom(r.kind)}
    unseen: set[Unseen] = set()

    async def read(container: Object) -> None:
        if container in NAMESPACES:
            found, missed = await scan(api, namespaced, container.name, insist=True)
            missed += down
        elif container.name in custom:
            found, missed = await scan(api, [custom[container.name]], None, insist=True)
        else:
            group = container.name.partition(".")[2]
            reasons = [entry.reason for entry in down if entry.resource.startswith(f"{group}/")]
            found, missed = [], [Unseen(container.name, reason) for reason in reasons[:1]]
        plan.contents[container.uid] = found
        unseen.update(missed)

    await each(containers, read)
    plan.unseen = sorted(unseen)
