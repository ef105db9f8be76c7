"""An owner waits for its dependents, a namespace for its contents, and a CRD for its objects."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

from finis import kinds
from finis._base import builtin
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.text import duration, some_of
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import admission, conversion, ownership, remedies, volumes
from finis._diagnosis.rules.admission_config import matching
from finis._diagnosis.rules.step import Step, combine
from finis._graph.fields import condition, deleted_at, dig, entries, is_a, moment
from finis._graph.inquiry import Get, Inquiry, Listing, Scan, each
from finis._graph.owners import by_owner

# Kubernetes' controllers act within this time, unless failures have made them back off.
PATIENCE = timedelta(minutes=2)
# Before this, an owner with no dependent in its namespace is just about to go.
_MOMENT = timedelta(seconds=5)
# etcd takes requests of 1.5 MiB by default, and a key and a timestamp must fit beside the object.
_NEARLY_FULL = 1_570_000


def age(inquiry: Inquiry, obj: Object) -> timedelta:
    return inquiry.now - (deleted_at(obj) or inquiry.now)


def dependents(inquiry: Inquiry, owner: Object) -> Step:
    """What an owner that is deleted in the foreground waits for."""
    found = _blocking(inquiry, owner, owner.namespace)
    if not found and owner.namespace and age(inquiry, owner) > _MOMENT:
        # Such references are invalid, and yet the garbage collector waits for them.
        found = _blocking(inquiry, owner, None)
    steps = each(lambda dependent: _dependent(inquiry, owner, dependent), found)
    return combine(*steps, _recreated(inquiry, owner, found))


def _recreated(inquiry: Inquiry, owner: Object, found: list[Object]) -> Step:
    """A controller that ignores the deletion replaces each dependent that the collector deletes."""
    began = deleted_at(owner) or inquiry.now
    late = [
        (obj.created, obj)
        for obj in found
        # One that has stayed for long was not replaced, and has a cause of its own.
        if obj.created and obj.created > max(began + _MOMENT, inquiry.now - PATIENCE)
    ]
    if not late:
        return Step()
    created, newest = max(late, key=lambda pair: pair[0])
    written = [e for e in entries(newest, "metadata", "managedFields") if not e.get("subresource")]
    first = min(written, key=lambda entry: moment(entry.get("time")) or inquiry.now, default={})
    maker = first.get("manager") or "a controller"
    blocker = Blocker(
        owner.ref,
        "recreated",
        builtin.FOREGROUND,
        detail=f"{maker} still makes dependents for it, such as {newest} "
        f"{duration(created - began)} after the delete, and it waits for each",
        remedies=(remedies.stop_waiting_for_dependents(inquiry.evidence, owner.ref),),
    )
    return Step((blocker,))


def _too_large(inquiry: Inquiry, obj: Object, reported: str = "") -> Step:
    """An object with a finalizer is deleted by an update, for which it may have no room."""
    if not obj.finalizers or is_a(obj, kinds.Secret) or is_a(obj, kinds.ConfigMap):
        return Step()
    size = dig(inquiry.peek(Get(obj.kind, obj.namespace, obj.name)).one, "size") or 0
    if size < _NEARLY_FULL and not (
        size and ("too large" in reported or "larger than" in reported)
    ):
        return Step()
    detail = f"at {size:,} bytes it is too large for etcd to store with a deletion timestamp"
    advice = "Make it smaller: remove an annotation, or some of its spec or status."
    return Step((Blocker(obj.ref, "too-large", detail=detail, advice=advice),))


def content_failure(inquiry: Inquiry, name: str) -> str:
    """The error that the namespace controller last met in this namespace."""
    namespace = inquiry.peek(Get(kinds.Namespace, None, name)).one
    failed = condition(namespace, "NamespaceDeletionContentFailure") if namespace else {}
    return str(failed.get("message", "")) if failed.get("status") == "True" else ""


def _blocking(inquiry: Inquiry, owner: Object, namespace: str | None) -> list[Object]:
    return [
        obj
        for obj in inquiry.once(_index, namespace).get(owner.uid, ())
        if any(ref.uid == owner.uid and ref.block_owner_deletion for ref in obj.owners)
    ]


def _index(inquiry: Inquiry, namespace: str | None) -> dict[str, list[Object]]:
    return by_owner(inquiry.ask(Scan(namespace)).objects)


def _dependent(inquiry: Inquiry, owner: Object, obj: Object) -> Step:
    # The collector leaves alone what is already deleting, even if it has another owner.
    if obj.deleting:
        return Step(links=(obj,))
    if ignored := ownership.unfollowed(inquiry, obj):
        unblock = (remedies.unblock(inquiry.evidence, obj, owner.uid),)
        why, advice = ignored
        return Step(
            (Blocker(obj.ref, "not-deleting", detail=why, remedies=unblock, advice=advice),)
        )
    preferred = inquiry.evidence.versions(obj.kind)[0].kind
    unread = conversion.failing(
        inquiry, Get(obj.kind, obj.namespace, obj.name), preferred.api_version
    )
    if unread.waits:
        return unread
    if _has_living_owner(inquiry, obj, owner):
        # It stays, and only loses its reference to this owner.
        return admission.refusals(inquiry, obj, "disown")
    if (refused := admission.refusals(inquiry, obj, "delete")).waits:
        return refused
    if (full := _too_large(inquiry, obj)).waits:
        return full
    if min(age(inquiry, owner), inquiry.now - (obj.created or inquiry.now)) < PATIENCE:
        return Step(notes=(f"The garbage collector has yet to delete {obj}.",))
    detail = "the garbage collector should have deleted it, and may have backed off after errors"
    if gates := list(dict.fromkeys(g.config for g in matching(inquiry, obj, "DELETE"))):
        detail += f"; {some_of(gates, 2)} may refuse the collector, though not you"
    blocker = Blocker(
        obj.ref,
        "not-deleting",
        detail=detail,
        remedies=(
            remedies.delete(
                inquiry.evidence, obj.ref, "Delete it", "It goes for good, as its owner asked."
            ),
        ),
    )
    return Step((blocker,))


def _has_living_owner(inquiry: Inquiry, obj: Object, besides: Object) -> bool:
    for ref in obj.owners:
        versions = inquiry.evidence.served.get((ref.api_version.rpartition("/")[0], ref.kind))
        if ref.uid != besides.uid and versions:
            place = obj.namespace if versions[0].namespaced else None
            answer = inquiry.ask(Get(versions[0].kind, place, ref.name))
            other = answer.one
            if answer.unseen or (
                other
                and other.uid == ref.uid
                and not (other.deleting and builtin.FOREGROUND in other.finalizers)
            ):
                return True
    return False


def orphans(inquiry: Inquiry, owner: Object) -> Step:
    """An owner that is deleted with `orphan` waits for an update of each dependent."""
    found = inquiry.once(_index, owner.namespace).get(owner.uid, ())
    return combine(*each(lambda obj: admission.refusals(inquiry, obj, "disown"), found))


def namespace_contents(inquiry: Inquiry, name: str, namespace: Object | None) -> Step:
    inquiry.need(Scan(name), Listing(kinds.APIService))
    scan = inquiry.ask(Scan(name))
    steps = [inquiry.once(unavailable_apis)]
    served = {versions[0].name: versions[0] for versions in inquiry.evidence.served.values()}
    for resource, reason in scan.unseen:
        if conversion.is_conversion_failure(reason):
            steps.append(conversion.blocked(inquiry, served[resource].kind, reason))
    failed = condition(namespace, "NamespaceDeletionContentFailure") if namespace else {}
    if "storage is (re)initializing" in failed.get("message", ""):
        steps.append(inquiry.once(_uncached_kinds))

    waiting = [obj for obj in scan.objects if not obj.deleting and not is_a(obj, kinds.Pod)]
    if waiting and any(is_a(obj, kinds.Pod) for obj in scan.objects) and not _is_refusal(failed):
        # Since Kubernetes 1.33, nothing else is deleted, or even tried, while a Pod remains.
        links = [obj for obj in scan.objects if obj.deleting or is_a(obj, kinds.Pod)]
        notes = [
            f"Once its Pods are gone, it will wait for {text}." for text in finalizer_texts(waiting)
        ]
        steps += each(lambda obj: volumes.at_stake(inquiry, obj), waiting)
        return combine(*steps, Step(links=tuple(links), notes=tuple(notes)))
    return combine(*steps, Step(links=tuple(scan.objects)))


def _is_refusal(failed: dict[str, str]) -> bool:
    return failed.get("status") == "True" and bool(admission.refused_by(failed.get("message", "")))


def _remaining_pods(inquiry: Inquiry, namespace: str) -> tuple[Object, ...]:
    return tuple(obj for obj in inquiry.ask(Scan(namespace)).objects if is_a(obj, kinds.Pod))


def not_reached(inquiry: Inquiry, obj: Object) -> Step:
    """What keeps the controller of a terminating namespace from deleting this object in it."""
    if obj.namespace is None:
        return Step()
    if (refused := admission.refusals(inquiry, obj, "delete")).waits:
        return refused
    if (full := _too_large(inquiry, obj, inquiry.once(content_failure, obj.namespace))).waits:
        return full
    if is_a(obj, kinds.Pod):
        return Step()
    return Step(links=inquiry.once(_remaining_pods, obj.namespace))


def _uncached_kinds(inquiry: Inquiry) -> Step:
    """A kind whose cache cannot start fails the namespace controller's lists in every namespace."""

    def check(crd: Object) -> Step:
        versions = inquiry.evidence.served.get(_defined(crd))
        if not (versions and versions[0].namespaced):
            return Step()
        kind = versions[0].kind
        if dig(crd, "spec", "conversion", "strategy") != "Webhook":
            return conversion.dropped(inquiry, kind)
        return conversion.failing(inquiry, Listing(kind, metadata_only=True), kind.api_version)

    crds = inquiry.ask(Listing(kinds.CustomResourceDefinition)).objects
    return combine(*each(check, crds))


def unavailable_apis(inquiry: Inquiry, group: str | None = None) -> Step:
    """The APIServices that fail discovery. Any one of them holds up every namespace."""
    services = {obj.name: obj for obj in inquiry.ask(Listing(kinds.APIService)).objects}
    down = {
        ".".join(reversed(version.split("/"))): reason
        for version, reason in inquiry.evidence.broken
    }
    for name, service in services.items():
        available = condition(service, "Available")
        if dig(service, "spec", "service") and available.get("status") == "False":
            down[name] = f"{available.get('reason')}: {available.get('message')}"
    blockers = []
    for name, reason in sorted(down.items()):
        # Discovery may lag behind an APIService's removal.
        if (services and name not in services) or group not in (None, name.partition(".")[2]):
            continue
        known = services.get(name)
        ref = known.ref if known else Ref(kinds.APIService.api_version, "APIService", None, name)
        backend = dig(known, "spec", "service")
        where = f"the Service {backend['namespace']}/{backend['name']}" if backend else "it"
        risk = "The API is no longer served, and objects that it keeps are not cleaned up."
        blockers.append(
            Blocker(
                ref,
                "api-unavailable",
                detail=f"Kubernetes cannot tell what this API holds ({reason})",
                advice=f"Bring back the server behind {where}.",
                remedies=(remedies.delete(inquiry.evidence, ref, "Unregister the API", risk),),
            )
        )
    return Step(tuple(blockers))


def instances(inquiry: Inquiry, crd: Object) -> tuple[Sequence[Object], Step]:
    """A CRD's objects, and the blocker if the API server cannot read them to delete them."""
    whole = inquiry.ask(Get(crd.kind, None, crd.name)).one
    versions = inquiry.evidence.served.get(_defined(whole)) if whole else None
    if not versions:
        return (), Step()
    kind: Kind = versions[0].kind
    question = Listing(kind, metadata_only=True)
    answer = conversion.read(inquiry, question)
    inquiry.note_unseen(answer.unseen)
    if conversion.is_conversion_failure(answer.failure):
        return (), conversion.blocked(inquiry, kind, answer.failure)
    return answer.objects, conversion.failing(inquiry, question)


def definition_instances(inquiry: Inquiry, crd: Object) -> Step:
    objects, unread = instances(inquiry, crd)
    # The API server deletes the others itself, past any webhook.
    return combine(unread, Step(links=tuple(obj for obj in objects if obj.deleting)))


def _defined(crd: Object) -> tuple[str, str]:
    return dig(crd, "spec", "group"), dig(crd, "spec", "names", "kind")


def finalizer_texts(objects: Sequence[Object], most: int = 3) -> list[str]:
    """`finalizer F on Bucket shop/logs and 2 more`, for the commonest foreign finalizers."""
    holders: dict[str, list[Object]] = {}
    for obj in objects:
        for finalizer in obj.finalizers:
            if finalizer not in builtin.BUILTIN:
                holders.setdefault(finalizer, []).append(obj)
    ranked = sorted(holders.items(), key=lambda item: -len(item[1]))
    texts = [f"finalizer {finalizer} on {some_of(held, 1)}" for finalizer, held in ranked[:most]]
    return texts + [f"{len(ranked) - most} other finalizers"] * (len(ranked) > most)
