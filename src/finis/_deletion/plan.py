"""Everything that is read and checked before the first delete."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

from finis._base.errors import ApiError, NotServed
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Unseen
from finis._base.text import some_of
from finis._deletion.dependents import UNRESOLVED, Finder
from finis._deletion.protected import refuse_protected, rehearse
from finis._deletion.result import DeletePlan
from finis._deletion.rules import cost
from finis._deletion.rules.cascade import cleanups
from finis._deletion.rules.controllers import Controllers, controllers, provisioners
from finis._deletion.rules.options import Options
from finis._deletion.rules.order import Order, order
from finis._deletion.rules.precedence import Strength
from finis._deletion.rules.reach import Reach
from finis._deletion.survey import Survey
from finis._deletion.webhooks import configurations_of
from finis._graph.fields import dig, entries
from finis._graph.graph import BINDINGS, CONTAINERS, CRDS
from finis._graph.inquiry import Inquiry
from finis._graph.rbac import Account
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.scan import scannable

_WHO_AM_I = Kind("authentication.k8s.io/v1", "SelfSubjectReview")


@dataclass(frozen=True)
class Plan:
    options: Options
    reach: Reach
    order: Order
    impact: tuple[cost.Impact, ...]
    stranded: list[cost.Stranded]
    warnings: list[str]
    unseen: list[Unseen]

    @property
    def waves(self) -> list[list[Object]]:
        return self.order.waves

    @property
    def doomed(self) -> dict[str, Object]:
        """All that goes, by UID."""
        return self.reach.doomed

    @property
    def cleanups(self) -> list[tuple[Object, str]]:
        """Each finalizer whose cleanup will run."""
        return [(obj, name) for obj in self.doomed.values() for name in cleanups(obj)]

    def as_data(self) -> DeletePlan:
        return DeletePlan(
            tuple(tuple(obj.ref for obj in wave) for wave in self.waves),
            self.impact,
            tuple((obj.ref, name) for obj, name in self.cleanups),
            tuple(self.warnings),
            tuple(self.unseen),
        )


async def make_plan(
    api: Api,
    named: Sequence[Object],
    options: Options,
    *,
    kept: Mapping[str, tuple[Object, str]] | None = None,
    absent: Sequence[Ref] = (),
) -> Plan:
    """`kept` are objects to leave alone, with their marks, and `absent` those that have gone.

    Raises, with nothing changed, if an object is protected, or if the server would refuse to delete
    something whose contents finis would delete ahead of it.
    """
    named = list({obj.uid: obj for obj in named}.values())

    async def try_out(obj: Object) -> None:
        try:
            await rehearse(api, obj)
        except ApiError as error:
            if not await configurations_of(api, error, named):
                raise

    await each([obj for obj in named if obj in CONTAINERS], try_out)
    async with AsyncExitStack() as stack:
        resources, _ = await scannable(api, insist=True)
        survey = Survey(api, Finder(api, stack), resources)
        reach = await survey.reach(named, options.cascade, absent)
        await refuse_protected(api, named, [reach.doomed[uid] for uid in reach.links])
        await survey.read_needs(reach)
        found = await _controllers(api, reach, await survey.held_elsewhere(reach), options)
    found = found._replace(provisioners=await _provisioners(api, reach))
    steps = order(reach, found, options, await _own_rights(api, reach))
    owners = {list(reach.above(uid))[-1] for uid in steps.steps.keys() - reach.named}
    await each([obj for obj in named if obj.uid in owners and obj not in CONTAINERS], try_out)
    stranded = list(cost.stranded(reach, found))
    hooks = list(cost.unserved_hooks(reach))
    impact = (
        *cost.impact(reach, kept or {}),
        *(cost.unread_impact(reach, one) for one in survey.unread),
        *map(cost.stranded_impact, stranded),
        *hooks,
    )
    unseen = sorted({entry.resource: entry for entry in sorted(survey.unseen)}.values())
    warnings = [*_of_stranded(stranded, hooks), *_of_order(reach, found, steps), *_of_owners(reach)]
    return Plan(options, reach, steps, impact, stranded, warnings, unseen)


async def _controllers(
    api: Api, reach: Reach, staying: Sequence[Object], options: Options
) -> Controllers:
    doomed = reach.doomed.values()
    going = [obj for obj in doomed if cleanups(obj)]
    # One object and its dependents have no order that a controller could change.
    alone = len(reach.named) + len(reach.gone) == 1 and not any(obj in CONTAINERS for obj in doomed)
    if not (staying or (going and (options.explain or not alone))):
        return Controllers({}, {}, False)
    # Imported late: most deletes have no finalizer to ask about.
    from finis._diagnosis.fetch import settle

    crds = [obj for obj in doomed if obj in CRDS]
    return await settle(api, lambda evidence: controllers(Inquiry(evidence), going, staying, crds))


async def _provisioners(api: Api, reach: Reach) -> list[Object]:
    accounts = {
        uid: Account(obj.namespace or "", name)
        for uid, obj in reach.doomed.items()
        if (name := reach.graph.account(obj))
    }
    if not (accounts and reach.reclaimed()):
        return []
    from finis._diagnosis.fetch import settle

    uids = await settle(api, lambda evidence: provisioners(Inquiry(evidence), accounts))
    return [reach.doomed[uid] for uid in uids]


async def _own_rights(api: Api, reach: Reach) -> set[str]:
    """The named bindings, roles and account without which the user could not finish the delete."""
    graph = reach.graph
    bindings = [o for uid, o in graph.bodies.items() if o in BINDINGS and uid in reach.named]
    if not bindings:
        return set()
    user: dict[str, Any] = {}
    with suppress(ApiError, NotServed):
        review = {"apiVersion": _WHO_AM_I.api_version, "kind": _WHO_AM_I.kind}
        reply = await api.create(await api.resource(_WHO_AM_I), None, review, dry_run=True)
        user = dig(reply, "status", "userInfo") or {}
    name, groups = user.get("username", ""), set(user.get("groups") or ())
    if "system:masters" in groups:
        return set()
    selves = {("User", name), *(("Group", group) for group in groups - {"system:authenticated"})}
    found: list[Object | None] = []
    for binding in bindings:
        for subject in entries(binding, "subjects"):
            home = subject.get("namespace") or binding.namespace
            if (subject["kind"], subject["name"]) in selves:
                found += [binding, *graph.referred(binding)]
            elif name == f"system:serviceaccount:{home}:{subject['name']}":
                account = graph.find("", "ServiceAccount", home, subject["name"])
                found += [binding, *graph.referred(binding), account]
    return {obj.uid for obj in found if obj}


def _of_stranded(stranded: Sequence[cost.Stranded], hooks: Sequence[cost.Impact]) -> Iterator[str]:
    left: dict[tuple[str, str], list[Object]] = {}
    for obj, finalizer, workload in stranded:
        left.setdefault((str(workload), finalizer), []).append(obj)
    for (name, finalizer), objects in sorted(left.items()):
        yield (
            f"{name} appears to be the controller of {some_of(objects, 1)}, which this delete "
            f"leaves: without it, finalizer {finalizer} will not be released"
        )
    for hook in hooks:
        yield (
            f"{hook.object} is not deleted, but its {hook.via} is: the requests that it handles "
            "will fail, and that can block deletions"
        )


def _of_owners(reach: Reach) -> Iterator[str]:
    owned = (reach.graph.owned.get(UNRESOLVED + uid, ()) for uid in reach.doomed)
    if left := [obj for some in owned for obj in some if obj.uid not in reach.doomed]:
        yield (
            f"the garbage collector will leave {some_of(left, 3)}, whose owner reference has an "
            "apiVersion that is not served; `finis audit` says how to mend it"
        )


def _of_order(reach: Reach, found: Controllers, steps: Order) -> Iterator[str]:
    unknown: dict[tuple[str, str | None], list[Object]] = {}
    after = steps.precedence.after
    guessed = {uid for uid, edges in after.items() if Strength.GUESS in edges.values()}
    for (uid, finalizer), releaser in found.releasers.items():
        # A Lease shows a controller outside the cluster, which matters only if something waits.
        if (
            uid in reach.doomed
            and not releaser.workload
            and (uid in guessed or not releaser.leases)
        ):
            unknown.setdefault((finalizer, releaser.manager), []).append(reach.doomed[uid])
    why = "finis may not read all workloads and RBAC to see" if found.blind else "nothing shows"
    for (finalizer, manager), objects in unknown.items():
        who = f'which workload is "{manager}", and' if manager else "who"
        waits = "; the workloads, Secrets and RBAC that could be its controller's wait for it"
        waits *= any(obj.uid in guessed for obj in objects)
        yield f"{why} {who} releases {finalizer} on {some_of(objects, 1)}{waits}"
    for members in steps.cycles:
        yield (
            f"a cycle was broken: {some_of(members, 4)} need each other or go together, "
            "so a cleanup may miss what it needs"
        )
