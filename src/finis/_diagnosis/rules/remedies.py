"""The commands that a diagnosis offers, each with what it risks."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from finis import kinds, names
from finis._base.builtin import is_builtin_finalizer
from finis._base.kind import Kind
from finis._base.known_finalizers import known_finalizer
from finis._base.objects import Object, Ref
from finis._diagnosis.command import Command, merge
from finis._diagnosis.result import Remedy
from finis._diagnosis.rules.step import Refusal
from finis._graph.fields import is_a
from finis._graph.inquiry import Evidence
from finis._graph.protection import Protection
from finis._graph.rbac import Account

# More objects than this are exempted from a webhook by their namespace rather than their UIDs.
_FEW = 5
_RBAC = "rbac.authorization.k8s.io"
EXEMPTION = "let-deletion-finish-"


def sweep(evidence: Evidence, obj: Object, finalizer: str, *, orphaned: bool = True) -> Remedy:
    unsafe = ("--unsafe",) if is_builtin_finalizer(finalizer) else ()
    options = ("--finalizer", finalizer, "--terminating", *unsafe)
    command = _on(evidence, ("finis", "sweep"), obj.ref, *options)._replace(takes_type=True)
    return Remedy("Abandon the cleanup", command, _leak(obj, finalizer, orphaned))


def _leak(obj: Object, finalizer: str, orphaned: bool) -> str:
    known = known_finalizer(finalizer, obj.kind.kind)
    leak = "Whatever it would have removed is left behind."
    if known:
        leak = f"{known.leaks[0].upper()}{known.leaks[1:]}."
    return leak if orphaned else f"{leak} Its controller may yet run."


def keep_volume(evidence: Evidence, volume: Ref) -> Remedy:
    return Remedy(
        "Keep the volume's data, which going on would destroy",
        _patch(evidence, volume, "merge", {"spec": {"persistentVolumeReclaimPolicy": "Retain"}}),
        "The disk stays, and is billed, until you delete it yourself.",
        precaution=True,
    )


def retry(evidence: Evidence, ref: Ref) -> Remedy:
    """Any change queues an object again, past the delay that earlier failures have built up."""
    mark = f"retry-requested={evidence.now:%Y-%m-%dT%H:%M:%SZ}"
    return Remedy(
        "Have its controller try again now",
        _on(evidence, ("kubectl", "annotate"), ref, mark, "--overwrite"),
        "None: it only adds an annotation.",
    )


def resume(evidence: Evidence, ref: Ref, patch: object) -> Remedy:
    return Remedy(
        "Lift the pause",
        _patch(evidence, ref, "merge", patch),
        "Its controller acts again and runs the cleanup, which someone may have meant to prevent.",
    )


def allow(evidence: Evidence, account: Account, obj: Object, *, cluster_wide: bool) -> Remedy:
    """`cluster_wide` is for a namespace that is terminating, and so takes no new RoleBinding."""
    resource = evidence.versions(obj.kind)[0]
    scope, place = ("Cluster", {}) if cluster_wide else ("", {"namespace": obj.namespace})
    name = f"{EXEMPTION}{account.namespace}:{account.name}:{resource.name}"
    head = {"apiVersion": f"{_RBAC}/v1", "metadata": {"name": name, **place}}
    rule = {
        "apiGroups": [obj.kind.group],
        "resources": [resource.plural, f"{resource.plural}/status"],
        "verbs": ["get", "list", "watch", "update", "patch"],
    }
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": f"{scope}Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", **account._asdict()}],
    }
    items = [
        {**head, "kind": f"{scope}Role", "rules": [rule]},
        {**head, "kind": f"{scope}RoleBinding", **binding},
    ]
    body = _json({"apiVersion": "v1", "kind": "List", "items": items})
    where = "every namespace" if cluster_wide else "this namespace"
    return Remedy(
        "Give it the right back",
        Command(("kubectl", "apply"), options=("-f", "-", *evidence.flags), stdin=body),
        f"It may change that kind in {where} until you delete the role. A cleanup may need more.",
    )


def stop_waiting_for_dependents(evidence: Evidence, owner: Ref) -> Remedy:
    return Remedy(
        "Let the owner go first",
        _on(evidence, ("kubectl", "delete"), owner, "--cascade=background", "--wait=false"),
        "It is removed before its dependents, which are still deleted. No cleanup is skipped.",
    )


def remove_finalize_hook(evidence: Evidence, controller: Ref) -> Remedy:
    return Remedy(
        "Remove the finalize hook",
        _patch(evidence, controller, "merge", {"spec": {"hooks": {"finalize": None}}}),
        "Every parent is released without its cleanup. `finis metacontroller` must be running.",
    )


def restore_version(evidence: Evidence, crd: Ref, version: str) -> Remedy:
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    entry = {"name": version, "served": False, "storage": False, "schema": schema}
    return Remedy(
        "Declare the version again",
        _patch(evidence, crd, "json", [{"op": "add", "path": "/spec/versions/-", "value": entry}]),
        "If the versions differ and nothing converts them, objects lose fields if written back.",
    )


def unprotect(evidence: Evidence, protection: Protection) -> Remedy:
    ref = protection.object
    return Remedy(
        "Lift the protection",
        Command(
            ("finis", "unprotect"), protection.type, (ref.name,), ref.namespace, evidence.flags
        ),
        "Someone protected it on purpose, and it can then be deleted for good.",
    )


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
        _leak(namespace, finalizer, orphaned=False),
    )


def get_past(evidence: Evidence, refusals: Sequence[Refusal]) -> tuple[Remedy, ...]:
    """Ways past one webhook configuration or policy, for all the writes that it rejects."""
    gate = refusals[0].blocker.object
    # An exemption would weaken every protection, and `finis protect` would take it out again.
    if gate.uid is None or gate.name == names.PROTECT_POLICY:
        return tuple(dict.fromkeys(r for refusal in refusals for r in refusal.blocker.remedies))
    expression = f"!({_writes(refusals)})"
    digest = hashlib.sha256(expression.encode()).hexdigest()[:8]
    exemption = {"matchConditions": [{"name": f"{EXEMPTION}{digest}", "expression": expression}]}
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


def merged(offered: Iterable[Remedy]) -> tuple[Remedy, ...]:
    """The same remedies in fewer commands."""
    alike: dict[tuple[str, str], list[Remedy]] = {}
    for remedy in offered:
        alike.setdefault((remedy.purpose, remedy.risk), []).append(remedy)
    return tuple(
        replace(found[0], _command=command)
        for found in sorted(alike.values(), key=lambda found: not found[0].precaution)
        for command in merge((remedy._command for remedy in found), most=len(found))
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
