"""Everything that an uninstall reads and checks before it changes anything."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from finis import kinds
from finis._base.errors import Error
from finis._base.objects import Object, Ref
from finis._base.text import count, some_of
from finis._deletion.choose import Choice, choose
from finis._deletion.plan import Plan, make_plan
from finis._deletion.rules.cost import Impact
from finis._deletion.rules.options import Options
from finis._graph.graph import CONTAINERS, NAMESPACES, SERVICES, Kinds
from finis._graph.inventory import HELM_POLICY, keep_mark
from finis._kube.api import Api
from finis._kube.lookup import look_up, served
from finis._uninstall.helm import Release
from finis._uninstall.pending import Held, Pending
from finis._uninstall.rules.release import preceding, reason_to_keep

Objects: TypeAlias = Literal["delete", "release", "keep"]

_OPTIONS = Options(explain=True)
_WEBHOOKS = Kinds(kinds.MutatingWebhookConfiguration, kinds.ValidatingWebhookConfiguration)


@dataclass(frozen=True)
class UninstallPlan:
    """`cost` is the plan of all that goes, whether finis or helm deletes it.

    `own` are the objects of the manifest, of which those in `kept` stay. finis itself deletes
    `ahead` before helm does the rest, and `last` after the sweep. `stranded` would outlive the
    `controllers` that release their finalizers; `foreign` are those of them outside the release.
    """

    release: Release
    objects: Objects | None
    cost: Plan
    own: Sequence[Object]
    absent: Sequence[Ref]
    kept: Sequence[Object]
    ahead: Sequence[Object]
    last: Sequence[Object]
    stranded: Held
    foreign: Sequence[Object]
    controllers: Sequence[Object]

    @property
    def webhooks(self) -> list[Object]:
        """The release's configurations of webhooks whose Service goes with it."""
        graph, doomed = self.cost.reach.graph, self.cost.doomed
        later = self.cost.reach.named - {obj.uid for obj in self.ahead}
        return [
            obj
            for obj in self.own
            if obj in _WEBHOOKS
            and obj.uid in later
            and any(other in SERVICES and other.uid in doomed for other in graph.referred(obj))
        ]

    @property
    def undecided(self) -> str | None:
        """Why it cannot be carried out as it is."""
        if self.objects or not self.foreign:
            return None
        return (
            f"the controllers of release {self.release.name} have yet to clean up "
            f"{count(len(self.foreign), 'object')} outside it: {some_of(self.foreign, 20)}\n"
            "--objects delete   deletes them first, which runs their cleanups\n"
            "--objects release  takes their finalizers off afterwards, with a journal\n"
            "--objects keep     leaves them as they are"
        )


async def plan_uninstall(api: Api, release: Release, objects: Objects | None) -> UninstallPlan:
    """Raises `Refused` if the release holds or would take a protected object."""
    await _require_served(api, release)
    chosen = await choose(api, Choice((), release.manifest, "", None, False), release.namespace)
    own = list({obj.uid: obj for obj in chosen.objects}.values())
    marks = {
        obj.uid: reason_to_keep(obj, chosen.marked.get(obj.uid), release.name, release.namespace)
        for obj in own
    }
    passed = {obj.uid for obj in own if release.uninstalled and not obj.deleting}
    reasons = {
        uid: mark or ("helm has left it" if uid in passed else None) for uid, mark in marks.items()
    }
    # Without CRDs and namespaces, which would hide whose objects they take along.
    plain = [obj for obj in own if not reasons[obj.uid] and obj not in CONTAINERS]
    base = await make_plan(api, plain, _OPTIONS)
    stranded, holders = await _stranded(api, release, base)
    # helm itself makes and deletes these while it uninstalls. It never deletes any other hook.
    hooks = {
        (hook.kind.kind, hook.namespace or release.namespace, hook.name)
        for hook in release.hooks
        if "-delete" in hook.hook.lower()
    }
    outside = [obj for obj in holders if obj.uid not in reasons]
    foreign = [obj for obj in outside if (obj.kind.kind, obj.namespace, obj.name) not in hooks]
    added = []
    if objects == "delete":
        added = [o for o in foreign if o.deleting or not keep_mark(o.labels, o.annotations)]
    first = await make_plan(api, [*plain, *added], _OPTIONS) if added else base
    staying, last = [obj for obj in holders if obj.uid not in first.doomed], []
    for obj in own if objects or not foreign else ():
        if (
            obj in CONTAINERS
            and not (marks[obj.uid] or obj.deleting)
            and (inside := await _inside(api, obj, staying))
        ):
            if objects == "release":
                # With the rest, it would start their cleanups while the controller's Pod ends.
                reasons[obj.uid] = None
                last.append(obj)
            else:
                reasons[obj.uid] = f"it would take {some_of(inside, 1)}, whose cleanup cannot run"
    containers = [obj for obj in own if obj in CONTAINERS and not reasons[obj.uid]]
    cost = await make_plan(api, [*plain, *added, *containers], _OPTIONS) if containers else first
    kept = [obj for obj in own if reasons[obj.uid]]
    swept = stranded if objects == "release" else {}
    impact = [
        *(e for e in cost.impact if not (e.effect == "stranded" and e.object in swept)),
        *(_kept(cost, obj, str(reasons[obj.uid])) for obj in kept),
        *(Impact(obj.ref, "outside", None, "--objects delete deletes it", True) for obj in added),
        *(
            Impact(ref, "stranded", None, f"it loses {', '.join(names)}, and gets no cleanup")
            for ref, names in swept.items()
        ),
    ]
    return UninstallPlan(
        release,
        objects,
        replace(cost, impact=tuple(impact), warnings=[*chosen.warnings, *cost.warnings]),
        own,
        chosen.absent,
        kept,
        _ahead(first, added),
        last,
        stranded,
        foreign,
        list({one.workload.uid: one.workload for one in base.stranded}.values()),
    )


async def _require_served(api: Api, release: Release) -> None:
    """helm would fail, but only after the hooks and the cleanups have run."""
    helms = (one for one in release.manifest if not (one.mark or "").startswith(HELM_POLICY))
    for kind in () if release.uninstalled else dict.fromkeys(one.kind for one in helms):
        if all(resource.kind != kind for resource in await served(api, kind)):
            raise Error(
                f"nothing was changed: release {release.name} has a {kind}, which the cluster "
                "does not serve, so helm cannot uninstall it; install its CRD again, or mend "
                "the release with the plugin `helm mapkubeapis`"
            )


async def _stranded(api: Api, release: Release, base: Plan) -> tuple[Held, list[Object]]:
    """The finalizers that outlive their controller, with those that an earlier run knew of."""
    holders = {one.object.ref: one.object for one in base.stranded}
    held: Held = {}
    for obj, finalizer, _ in base.stranded:
        held[obj.ref] = (*held.get(obj.ref, ()), finalizer)
    earlier = await Pending(api, release).load()
    for ref, obj in (await look_up(api, earlier.keys() - held.keys())).items():
        if names := tuple(name for name in earlier[ref] if name in obj.finalizers):
            holders[obj.ref], held[obj.ref] = obj, names
    return held, sorted(holders.values(), key=str)


async def _inside(api: Api, container: Object, objects: Iterable[Object]) -> list[Object]:
    if container in NAMESPACES:
        return [obj for obj in objects if obj.namespace == container.name]
    return [obj for obj in objects if (await api.resource(obj.kind)).name == container.name]


def _kept(cost: Plan, obj: Object, reason: str) -> Impact:
    if link := cost.reach.links.get(obj.uid):
        taker = cost.doomed[link.by].ref if link.by in cost.doomed else None
        return Impact(obj.ref, "kept", taker, f"{reason}, but it is taken along", True)
    return Impact(obj.ref, "kept", None, f"left alone: {reason}")


def _ahead(plan: Plan, added: Iterable[Object]) -> list[Object]:
    """The steps that start a cleanup, and those that have to go before them."""
    steps = plan.order.steps
    starts = {obj.uid for obj in added}
    for obj, _ in plan.cleanups:
        starts.add(next((uid for uid in plan.reach.above(obj.uid) if uid in steps), obj.uid))
    found = preceding(plan.order.precedence.after, starts)
    return [obj for uid, obj in steps.items() if uid in found]
