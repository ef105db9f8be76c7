"""The ValidatingAdmissionPolicy and its bindings, as manifests.

Each binding is its own parameter, and carries the protections in its annotations. A ConfigMap or a
custom resource would not do. The API server stops watching ConfigMaps for good once no binding
names them (kubernetes/kubernetes#130887), and after a restart it refuses every matching request
until it has found a custom kind (kubernetes/kubernetes#141367). It always watches bindings.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from finis import names
from finis._base.objects import Object, Ref
from finis._base.text import printable
from finis._graph.fields import dig
from finis._graph.protection import BINDING, POLICY, Protection, key, refusal

# The keys that a request is looked up by; `protection.key` makes the same. A delete of a collection
# names no object, so the name comes from the stored one. An eviction carries no Pod, and its delete
# passes no admission. A volume also goes by its claim, which may have been protected while unbound.
# What is terminating cannot be saved, and its kubelet still has to delete it.
_KEYS = """(
  request.operation == 'CREATE' ? ['/Pod/' + request.namespace + '/' + request.name + '/'] :
  oldObject == null || has(oldObject.metadata.deletionTimestamp) ? [] :
  [request.kind.group + '/' + request.kind.kind + '/' +
    string(oldObject.metadata.?namespace.orValue('')) + '/' +
    string(oldObject.metadata.name) + '/'] + (
    request.kind.group == '' && request.kind.kind == 'PersistentVolume' &&
    !(oldObject.?status.?phase.orValue('') in ['Released', 'Failed']) ?
    ['/PersistentVolumeClaim/' + string(oldObject.spec.?claimRef.?namespace.orValue('')) + '/' +
      string(oldObject.spec.?claimRef.?name.orValue('')) + '/'] : [])
)"""


def _annotation(name: str) -> str:
    return f"params.metadata.?annotations[?'{name}'].orValue('')"


_GUARDED = f"{_annotation(names.GUARDED_ANNOTATION)}.contains('\\n' + key)"


def _rule(group: str, resource: str, operation: str) -> dict[str, Any]:
    rule = {"apiGroups": [group], "apiVersions": ["*"], "resources": [resource], "scope": "*"}
    return {**rule, "operations": [operation]}


# The server's defaults are spelled out, so that what it stores equals this.
POLICY_SPEC: dict[str, Any] = {
    "failurePolicy": "Fail",
    "paramKind": {"apiVersion": BINDING.api_version, "kind": BINDING.kind},
    "matchConstraints": {
        "matchPolicy": "Exact",
        "namespaceSelector": {},
        "objectSelector": {},
        "resourceRules": [_rule("*", "*", "DELETE"), _rule("", "pods/eviction", "CREATE")],
    },
    # The test is a match condition, since that is all that an unprotected delete then pays for.
    "matchConditions": [{"name": "guarded", "expression": f"{_KEYS}.exists(key, {_GUARDED})"}],
    "variables": [{"name": "key", "expression": f"{_KEYS}.filter(key, {_GUARDED})[0]"}],
    "validations": [
        {
            "expression": "false",
            "reason": "Forbidden",
            "message": "it is protected: see `finis protect --list`",
            "messageExpression": (
                f"string({_annotation(names.REFUSALS_ANNOTATION)}).split('\\n')"
                ".filter(line, line.startsWith(variables.key))[0].substring(size(variables.key))"
            ),
        }
    ],
}


def binding_name(number: int) -> str:
    return f"{names.PROTECT_POLICY}-{number}"


def binding_spec(name: str) -> dict[str, Any]:
    return {
        "policyName": names.PROTECT_POLICY,
        "validationActions": ["Deny"],
        # The server goes on using a deleted binding for up to a second, without its parameter.
        "paramRef": {"name": name, "parameterNotFoundAction": "Allow"},
    }


def binding_annotations(entries: Iterable[Protection]) -> dict[str, str]:
    ordered = sorted(entries, key=lambda entry: key(entry.object))
    guarding = {key(entry.object): (entry.object, [entry]) for entry in ordered}
    for entry in ordered:
        for ref in entry.guards:
            guarding.setdefault(key(ref), (ref, []))[1].append(entry)
    return {
        names.PROTECTIONS_ANNOTATION: msgspec.json.encode(ordered).decode(),
        names.GUARDED_ANNOTATION: "".join(f"\n{k}" for k in guarding),
        names.REFUSALS_ANNOTATION: "\n".join(refusal_line(*pair) for pair in guarding.values()),
    }


def refusal_line(ref: Ref, entries: Sequence[Protection]) -> str:
    # The server drops a message that has a line break.
    return printable(key(ref) + refusal(ref, entries))


def binding(number: int, entries: Iterable[Protection], old: Object | None) -> dict[str, Any]:
    name = binding_name(number)
    head = {"apiVersion": BINDING.api_version, "kind": BINDING.kind, "spec": binding_spec(name)}
    return {**head, "metadata": _metadata(name, binding_annotations(entries), old)}


def policy(bindings: Iterable[Object], old: Object | None) -> dict[str, Any]:
    """The policy names its bindings, so that making one changes it, and losing one shows."""
    made = msgspec.json.encode({binding.name: binding.uid for binding in bindings}).decode()
    metadata = _metadata(names.PROTECT_POLICY, {names.BINDINGS_ANNOTATION: made}, old)
    head = {"apiVersion": POLICY.api_version, "kind": POLICY.kind}
    return {**head, "metadata": metadata, "spec": POLICY_SPEC}


def _metadata(name: str, annotations: dict[str, str], old: Object | None) -> dict[str, Any]:
    """With the old resourceVersion, so that a write never undoes another command's."""
    metadata = dig(old, "metadata") or {"name": name}
    metadata.pop("managedFields", None)
    return {**metadata, "annotations": {**metadata.get("annotations", {}), **annotations}}


def is_stored(manifest: dict[str, Any], old: Object | None) -> bool:
    """Whether writing the manifest would change nothing."""
    stored = old and (old.get("spec"), dict(old.annotations))
    return stored == (manifest["spec"], manifest["metadata"]["annotations"])


def fault(stored: Object | None, bindings: Iterable[Object]) -> str:
    """Why the API server may not be enforcing the bindings; empty if all is as it was installed."""
    if stored is None:
        return f"the {POLICY.kind} {names.PROTECT_POLICY} is not installed"
    if stored.get("spec") != POLICY_SPEC:
        return f"{stored} has been changed"
    changed = (b for b in bindings if b.get("spec") != binding_spec(b.name))
    return next((f"{binding} has been changed" for binding in changed), "")
