"""What a third party's cleanup is visibly waiting for, other than the object's users."""

from __future__ import annotations

from finis import kinds, names
from finis._base.builtin import FOREGROUND
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.text import some_of
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import remedies
from finis._diagnosis.rules.step import Step
from finis._graph.fields import is_a
from finis._graph.inquiry import Inquiry, Listing, Question, Scan, Terminating, each
from finis._graph.inventory import Inventory, Tag, inventory, tags
from finis._graph.owners import by_owner, get_owner

_METACONTROLLER = "metacontroller.k8s.io"


class _Going:
    """The objects that are being deleted, by what may be waiting for them."""

    def __init__(self, objects: list[Object]) -> None:
        self.owned = by_owner(objects)
        self.named = {(o.kind.group, o.kind.kind, o.namespace, o.name): o for o in objects}
        self.tagged: dict[Tag, list[Object]] = {}
        for obj in objects:
            for tag in tags(obj):
                self.tagged.setdefault(tag, []).append(obj)


def _terminating(inquiry: Inquiry, namespace: str | None, among: tuple[Kind, ...] | None) -> _Going:
    questions: list[Question] = [Scan(namespace)]
    # A scan that has been made anyway is cheaper than even a few lists.
    scanned = not inquiry.evidence.answers.keys().isdisjoint({*questions, Scan(None)})
    if among is None and namespace and not scanned:
        questions = [Terminating(namespace)]
    elif among is not None and not scanned:
        questions = [
            Listing(kind, namespace, metadata_only=True)
            for kind in among
            if not namespace or inquiry.evidence.versions(kind)[0].namespaced
        ]
    found = (obj for answer in each(inquiry.peek, questions) for obj in answer.objects)
    return _Going([o for o in found if o.deleting and (among is None or o.kind in among)])


def unfinished(
    inquiry: Inquiry, obj: Object, whole: Object | None, among: tuple[Kind, ...] | None
) -> list[Object]:
    """Its dependents, and what it deployed, that have been deleted and are still there."""
    if is_a(obj, kinds.Pod) or is_a(obj, kinds.Secret):
        return []
    deployed = inventory(whole or obj)
    if deployed and (deployed.remote or not deployed.prunes):
        deployed = None
    items, marks = (deployed.items, deployed.tags) if deployed else ((), ())
    afar = deployed and deploys_afar(obj, deployed)
    places = dict.fromkeys((obj.namespace, None) if afar else (obj.namespace,))
    found: list[Object | None] = []
    for index in each(lambda place: inquiry.once(_terminating, place, among), places):
        # In the foreground it was the garbage collector that deleted them, not the cleanup.
        found += index.owned.get(obj.uid, ()) if FOREGROUND not in obj.finalizers else ()
        found += (index.named.get((i.group, i.kind, i.namespace, i.name)) for i in items)
        found += (other for tag in marks for other in index.tagged.get(tag, ()))
    return list({other.uid: other for other in found if other and other.uid != obj.uid}.values())


def deploys_afar(obj: Object, deployed: Inventory) -> bool:
    # Every custom object has the tags of its group, so only others show that it deploys afar.
    return any(item.namespace != obj.namespace for item in deployed.items) or any(
        tag.namespace != (obj.namespace or "") for tag in deployed.tags
    )


def owner_of_once(inquiry: Inquiry, child: Object) -> Object | None:
    """A child that is made once stays until its owner's cleanup has run."""
    owner = child.controller
    if not (owner and (question := get_owner(inquiry.evidence, child, owner))):
        return None
    found = inquiry.ask(question).one
    return found if found and found.uid == owner.uid else None


def parents(inquiry: Inquiry, controller: Object, finalizer: str) -> Step:
    """A Metacontroller controller stays while any parent has its finalizer."""
    if controller.kind.group != _METACONTROLLER or not finalizer.startswith(
        (names.METACONTROLLER_HOLD, names.METACONTROLLER_NAMESPACE_HOLD)
    ):
        return Step()
    namespace = finalizer.partition(names.METACONTROLLER_NAMESPACE_HOLD)[2] or None
    types = controller.annotations.get(finalizer, "").split(",")
    questions = [
        Listing(resource.kind, namespace if resource.namespaced else None, metadata_only=True)
        for resource, *_ in inquiry.evidence.served.values()
        if resource.name in types
    ]
    ours = f"metacontroller.io/{controller.kind.kind.lower()}-{controller.name}"
    held = [o for a in each(inquiry.ask, questions) for o in a.objects if ours in o.finalizers]
    links = tuple(parent for parent in held if parent.deleting)
    if not held:
        return Step()
    blocker = Blocker(
        controller.ref,
        "finalizer",
        finalizer,
        detail=f"it stays to finalize its parents: {some_of(held, 3)}",
        advice="Delete the parents, and it runs the finalize hook for each and then goes.",
        remedies=(remedies.remove_finalize_hook(inquiry.evidence, controller.ref),),
    )
    return Step((blocker,), links)
