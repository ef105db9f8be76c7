"""What `finis protect` has stored, and whose deletion would take an object along.

A protection is an entry in an annotation of one of the policy's bindings. Nothing is written on
the protected object, so no `kubectl replace` or GitOps sync can drop it. It goes by name, and so
holds for an object that is restored from a backup under a new UID.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from finis import kinds, names
from finis._base.errors import Error
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Unseen
from finis._graph import storage
from finis._graph.fields import is_a
from finis._graph.inquiry import Get, Inquiry, Listing, each
from finis._graph.owners import get_owner

POLICY = Kind("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy")
BINDING = Kind(POLICY.api_version, "ValidatingAdmissionPolicyBinding")

_BINDING_NAME = re.compile(rf"{names.PROTECT_POLICY}-(0|[1-9][0-9]*)")
_REFUSAL = re.compile(rf"'{names.PROTECT_POLICY}' with binding '[^']*' denied request")


@dataclass(frozen=True, slots=True)
class Protection:
    """An object that the API server refuses to delete, and why.

    `guards` are the other objects that it refuses to delete for its sake: its owners, namespace,
    CRD and volume. `type` is the object's TYPE on a command line.
    """

    object: Ref
    type: str
    reason: str
    guards: tuple[Ref, ...] = ()

    @property
    def command(self) -> str:
        """The shell command that lifts this protection."""
        scope = ["-n", self.object.namespace] if self.object.namespace else []
        return shlex.join(["finis", "unprotect", f"{self.type}/{self.object.name}", *scope])

    def to_json(self) -> dict[str, Any]:
        """The protection as `-o json` prints it."""
        return {
            "object": self.object.to_json(),
            "reason": self.reason,
            "guards": [ref.to_json() for ref in self.guards],
        }


def key(ref: Ref) -> str:
    """How the policy knows an object. No name holds a slash, so no key begins another."""
    return f"{ref.api_version.rpartition('/')[0]}/{ref.kind}/{ref.namespace or ''}/{ref.name}/"


def number(binding: Object) -> int | None:
    """Which of the policy's bindings this is, or None for any other."""
    match = _BINDING_NAME.fullmatch(binding.name)
    return int(match[1]) if match else None


def entries_of(binding: Object) -> list[Protection]:
    """The protections in one binding. Raises `Error` if they cannot be read."""
    try:
        text = binding.annotations.get(names.PROTECTIONS_ANNOTATION, "")
        return msgspec.json.decode(text, type=list[Protection])
    except msgspec.DecodeError as error:
        raise Error(
            f"the annotation {names.PROTECTIONS_ANNOTATION} of {binding} is damaged ({error}); "
            "mend it, or delete that binding and protect its objects again"
        ) from None


class Protections:
    """Every protection in a cluster, from a list of its ValidatingAdmissionPolicyBindings."""

    def __init__(self, bindings: Iterable[Object]) -> None:
        numbered = {n: binding for binding in bindings if (n := number(binding)) is not None}
        self.bindings = dict(sorted(numbered.items()))
        self.entries = {
            n: {key(entry.object): entry for entry in entries_of(binding)}
            for n, binding in self.bindings.items()
        }
        # An entry that outgrew its binding is in a later one too for a moment, and that one counts.
        self.by_key = {k: entry for some in self.entries.values() for k, entry in some.items()}
        self._guarding: dict[str, list[Protection]] = {k: [e] for k, e in self.by_key.items()}
        for entry in self.by_key.values():
            for ref in entry.guards:
                self._guarding.setdefault(key(ref), []).append(entry)

    def against(self, obj: Object | Ref) -> list[Protection]:
        """The protections for whose sake a delete of this is refused, its own first.

        Given a whole PersistentVolume, it also finds a claim that was protected before it was
        bound, as the policy does.
        """
        if isinstance(obj, Ref):
            return self._guarding.get(key(obj), [])
        if obj.deleting:
            return []
        claim = _claim_of(obj) if is_a(obj, kinds.PersistentVolume) else None
        return self.against(obj.ref) or (self.against(claim) if claim else [])


def refusal(ref: Ref, protections: Sequence[Protection]) -> str:
    """Why `ref` may not be deleted, and what lifts that. The API server says the same."""
    first, *others = protections
    why = f"is protected: {first.reason}. To lift that: {first.command}"
    if key(first.object) == key(ref):
        return f"it {why}"
    more = f" ({len(others):,} more: see `finis protect --list`)" if others else ""
    return f"it would take along {first.object}, which {why}{more}"


def is_refusal(message: str) -> bool:
    """Whether an error from the API server is the policy's."""
    return bool(_REFUSAL.search(message))


def protections(inquiry: Inquiry) -> Protections:
    """What is protected; nothing, as far as it may not be read. Call it through `inquiry.once`."""
    answer = inquiry.peek(Listing(BINDING))
    try:
        return Protections(answer.objects)
    except Error as error:
        inquiry.note_unseen([Unseen(inquiry.evidence.versions(BINDING)[0].name, str(error))])
        return Protections(())


class Taker(NamedTuple):
    """An object whose deletion takes another along; `role` is what it is to that one."""

    object: Object
    role: str


def takers(inquiry: Inquiry, obj: Object) -> list[Taker]:
    """Everything whose deletion would take `obj` along, at any depth, the nearest first.

    Each of several owners counts, though the garbage collector waits for the last of them.
    """
    found = {obj.uid: Taker(obj, "")}
    level = [obj]
    while level:
        above = each(lambda below: direct_takers(inquiry, below), level)
        new = {t.object.uid: t for some in above for t in some if t.object.uid not in found}
        found.update(new)
        level = [taker.object for taker in new.values()]
    return list(found.values())[1:]


def direct_takers(inquiry: Inquiry, obj: Object) -> list[Taker]:
    """Its owners, its namespace and its CRD; a claim's volume, and the claim that reclaims one."""
    evidence = inquiry.evidence
    wanted: list[tuple[Get, str | None, str]] = []
    for owner in obj.owners:
        group = owner.api_version.rpartition("/")[0]
        if question := get_owner(evidence, obj, owner):
            wanted.append((question, owner.uid, "owner"))
        else:
            inquiry.note_unseen(u for u in evidence.broken if u.resource.split("/")[0] == group)
    if obj.namespace:
        wanted.append((Get(kinds.Namespace, None, obj.namespace), None, "namespace"))
    if is_custom(obj.kind):
        name = evidence.versions(obj.kind)[0].name
        wanted.append((Get(kinds.CustomResourceDefinition, None, name), None, "CRD"))
    if storage.is_claim(obj) and (volume := storage.volume_of(obj)):
        wanted.append((_get(volume), None, "volume"))
    if claim := reclaimer(obj):
        wanted.append((_get(claim), claim.uid, "claim"))
    inquiry.need(*(question for question, _, _ in wanted))
    return [
        Taker(found, role)
        for question, uid, role in wanted
        if (found := inquiry.ask(question).one) and uid in (None, found.uid)
    ]


def reclaimer(obj: Object) -> Ref | None:
    """Unless it is retained, a volume's storage goes with this claim, before any DELETE of it."""
    return claim if (claim := _claim_of(obj)) and storage.policy(obj) != "Retain" else None


def _get(ref: Ref) -> Get:
    return Get(Kind(ref.api_version, ref.kind), ref.namespace, ref.name)


def _claim_of(obj: Object) -> Ref | None:
    """The claim of a volume, or the snapshot of a content, unless that has released it."""
    if not storage.is_volume(obj) or obj.status.get("phase") in ("Released", "Failed"):
        return None
    return storage.claim_of(obj)
