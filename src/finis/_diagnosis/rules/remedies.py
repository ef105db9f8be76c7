"""The commands that a diagnosis offers, each with what it risks."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from finis import kinds
from finis._base.builtin import is_builtin_finalizer
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._diagnosis.command import Command
from finis._diagnosis.result import Remedy
from finis._diagnosis.rules.step import Refusal
from finis._graph.fields import is_a
from finis._graph.inquiry import Evidence

# More objects than this are exempted from a webhook by their namespace rather than their UIDs.
_FEW = 5
_LEAK = "Whatever it would have removed is left behind."
_NEEDLESS_LEAK = "Whatever it would have removed is left behind, and its controller may yet run."


def sweep(evidence: Evidence, obj: Object, finalizer: str, *, orphaned: bool = True) -> Remedy:
    unsafe = ("--unsafe",) if is_builtin_finalizer(finalizer) else ()
    options = ("--finalizer", finalizer, "--terminating", *unsafe)
    command = _on(evidence, ("finis", "sweep"), obj.ref, *options)._replace(takes_type=True)
    return Remedy("Abandon the cleanup", command, _LEAK if orphaned else _NEEDLESS_LEAK)


def scale_up(evidence: Evidence, workload: Ref) -> Remedy:
    return Remedy(
        "Start the controller again",
        _on(evidence, ("kubectl", "scale"), workload, "--replicas=1"),
        "It acts on all of its objects, and someone may have stopped it on purpose.",
    )


def delete(evidence: Evidence, ref: Ref, purpose: str, risk: str) -> Remedy:
    return Remedy(purpose, _on(evidence, ("kubectl", "delete"), ref, "--wait=false"), risk)


def delete_and_wait(evidence: Evidence, ref: Ref) -> Remedy:
    command = _on(evidence, ("finis", "delete"), ref)
    return Remedy("Delete it", command, "It goes for good, and so does all that it owns or holds.")


def create_namespace(evidence: Evidence, name: str) -> Remedy:
    return Remedy(
        "Bring the namespace back",
        Command(("kubectl", "create", "namespace", name), options=evidence.flags),
        "Whatever else was left in it can be used again, until you delete the namespace once more.",
    )


def force_delete(evidence: Evidence, pod: Object) -> Remedy:
    options = ("--force", "--grace-period=0", "--wait=false")
    return Remedy(
        "Stop waiting for the kubelet",
        _on(evidence, ("kubectl", "delete"), pod.ref, *options),
        "Containers that still run go on running, beside a replacement that uses the same data.",
    )


def out_of_service(evidence: Evidence, node: Object) -> Remedy:
    taint = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
    return Remedy(
        "Declare the machine shut down",
        _on(evidence, ("kubectl", "taint"), node.ref, taint, "--overwrite"),
        "All of its Pods are deleted and their volumes detached, which corrupts data if it runs.",
    )


def stop_converting(evidence: Evidence, crd: Ref) -> Remedy:
    patch = {"spec": {"conversion": {"strategy": "None", "webhook": None}}}
    return Remedy(
        "Serve the kind without conversion",
        _patch(evidence, crd, "merge", patch),
        "In every namespace, objects are served unconverted, and lose fields if written back.",
    )


def unblock(evidence: Evidence, dependent: Object, owner_uid: str) -> Remedy:
    patch: list[dict[str, Any]] = []
    for index, owner in enumerate(dependent.owners):
        if owner.uid == owner_uid:
            path = f"/metadata/ownerReferences/{index}"
            patch += [{"op": "test", "path": f"{path}/uid", "value": owner_uid}]
            patch += [{"op": "add", "path": f"{path}/blockOwnerDeletion", "value": False}]
    return Remedy(
        "Let the owner go first",
        _patch(evidence, dependent.ref, "json", patch),
        "The owner is removed while this dependent still exists. No cleanup is skipped.",
    )


def finalize_namespace(evidence: Evidence, namespace: Object, finalizer: str) -> Remedy:
    # The subresource takes no patch. The resourceVersion keeps this copy from undoing a change.
    body = namespace.to_dict()
    body.pop("status", None)
    body["metadata"].pop("managedFields", None)
    body["spec"]["finalizers"].remove(finalizer)
    path = f"/api/v1/namespaces/{namespace.name}/finalize"
    options = ("--raw", path, "-f", "-", *evidence.flags)
    return Remedy(
        "Abandon the cleanup",
        Command(("kubectl", "replace"), options=options, stdin=_json(body)),
        _NEEDLESS_LEAK,
    )


def get_past(evidence: Evidence, refusals: Sequence[Refusal]) -> tuple[Remedy, ...]:
    """Ways past one webhook configuration or policy, for all the writes that it rejects."""
    gate = refusals[0].blocker.object
    if gate.uid is None:
        return ()
    expression = f"!({_writes(refusals)})"
    digest = hashlib.sha256(expression.encode()).hexdigest()[:8]
    exemption = {
        "matchConditions": [{"name": f"let-deletion-finish-{digest}", "expression": expression}]
    }
    hooks = sorted({refusal.hook for refusal in refusals if refusal.hook})
    patch = (
        {"webhooks": [{"name": h, **exemption} for h in hooks]} if hooks else {"spec": exemption}
    )
    exempt = Remedy(
        "Exempt this deletion",
        _patch(evidence, gate, "strategic", patch),
        "These writes go unchecked until the match condition is taken out again.",
    )
    if not all(refusal.dead for refusal in refusals):
        return (exempt,)
    ignore = {"webhooks": [{"name": hook, "failurePolicy": "Ignore"} for hook in hooks]}
    return exempt, Remedy(
        "Ignore the webhook while it is down",
        _patch(evidence, gate, "strategic", ignore),
        "Every write that it should check goes unchecked while it is down.",
    )


def _writes(refusals: Sequence[Refusal]) -> str:
    """A CEL expression that matches these writes, and little else."""
    operations = sorted({refusal.operation for refusal in refusals})
    subjects = {refusal.subject.uid: refusal.subject for refusal in refusals}
    if len(subjects) <= _FEW:
        which = f"oldObject.metadata.uid in {_json(sorted(subjects))}"
    else:
        places = {
            # A request about a Namespace counts as being in it.
            f"{s.kind.kind}/{s.name if is_a(s, kinds.Namespace) else s.namespace or ''}"
            for s in subjects.values()
        }
        namespace = '(has(request.namespace) ? request.namespace : "")'
        which = f'request.kind.kind + "/" + {namespace} in {_json(sorted(places))}'
        if all(subject.deleting for subject in subjects.values()):
            which += " && has(oldObject.metadata.deletionTimestamp)"
    return f"request.operation in {_json(operations)} && {which}"


def _patch(evidence: Evidence, ref: Ref, style: str, patch: object) -> Command:
    return _on(evidence, ("kubectl", "patch"), ref, f"--type={style}", "-p", _json(patch))


def _on(evidence: Evidence, verb: tuple[str, ...], ref: Ref, *options: str) -> Command:
    kind = Kind(ref.api_version, ref.kind)
    preferred = evidence.versions(kind)[0]
    # An object is read in another version only where the preferred one fails.
    type_ = preferred.name
    if preferred.kind != kind:
        type_ = f"{preferred.plural}.{kind.version}.{kind.group}"
    return Command(verb, type_, (ref.name,), ref.namespace, (*options, *evidence.flags))


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
