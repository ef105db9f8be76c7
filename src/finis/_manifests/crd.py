"""A CustomResourceDefinition from the type of a Kind's spec."""

from __future__ import annotations

from typing import Any

import msgspec

from finis._base.errors import InputError
from finis._base.groups import is_custom
from finis._base.kind import Crd, Kind
from finis._base.text import plural

Schema = dict[str, Any]

_ANYTHING: Schema = {"x-kubernetes-preserve-unknown-fields": True}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = (
    {"name": "Ready", "type": "string", "jsonPath": f"{_READY}.status"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
)
_CONDITIONS: Schema = {
    "type": "array",
    "x-kubernetes-list-type": "map",
    "x-kubernetes-list-map-keys": ["type"],
    "items": {
        "type": "object",
        "required": ["type", "status"],
        "properties": {
            **{field: {"type": "string"} for field in ("type", "status", "reason", "message")},
            "lastTransitionTime": {"type": "string", "format": "date-time"},
        },
        **_ANYTHING,
    },
}


def plural_of(kind: Kind) -> str:
    """The plural that the kind declares, else the one that English suggests."""
    return (kind.crd and kind.crd.plural) or plural(kind.kind.lower())


def crd_for(kind: Kind) -> Schema:
    """The CRD of a custom kind. Without a spec type, any spec is kept."""
    if not is_custom(kind):
        raise InputError(f"{kind} is Kubernetes' own; a custom kind's group is a domain of yours")
    crd, resource = kind.crd or Crd(), plural_of(kind)
    spec = _schema_of(kind, kind.spec)
    status = _schema_of(kind, crd.status)
    # What the runtime itself writes.
    status["properties"] = {
        "conditions": _CONDITIONS,
        "observedGeneration": {"type": "integer", "format": "int64"},
        **status.get("properties", {}),
    }
    root: Schema = {"type": "object", "properties": {"spec": spec, "status": status}}
    if spec.get("required"):
        root["required"] = ["spec"]
    elif kind.spec:
        # Defaults inside a spec apply only where there is one.
        spec["default"] = {}
    names: Schema = {"kind": kind.kind, "plural": resource, "singular": kind.kind.lower()}
    for field, values in (("shortNames", crd.short_names), ("categories", crd.categories)):
        if values:
            names[field] = list(values)
    version = {
        "name": kind.version,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [dict(column) for column in crd.columns or _COLUMNS],
        "schema": {"openAPIV3Schema": root},
    }
    manifest = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource}.{kind.group}"},
        "spec": {
            "group": kind.group,
            "names": names,
            "scope": "Namespaced" if crd.namespaced else "Cluster",
            "versions": [version],
        },
    }
    # A copy with nothing shared, which YAML would print as an alias.
    copied: Schema = msgspec.json.decode(msgspec.json.encode(manifest))
    return copied


def _schema_of(kind: Kind, python_type: type | None) -> Schema:
    if python_type is None:
        return {"type": "object", **_ANYTHING}
    try:
        (root,), definitions = msgspec.json.schema_components([python_type], ref_template="{name}")
        return _structural(root, definitions, ())
    except (TypeError, NameError) as error:
        raise InputError(f"cannot make a CRD for {kind}: {error}") from None


def _structural(node: Schema, definitions: Schema, inside: tuple[str, ...]) -> Schema:
    """JSON Schema as Kubernetes takes it: no references, no unions, and a type on every node."""
    node = dict(node)
    if name := node.pop("$ref", None):
        if name in inside:
            # A CRD cannot refer to itself, so from here down only the operator checks.
            return {"type": "object", **_ANYTHING}
        return _structural({**definitions[name], **node}, definitions, (*inside, name))
    if options := node.pop("anyOf", None):
        real = [option for option in options if option.get("type") != "null"]
        node.pop("discriminator", None)
        if len(real) < len(options):
            node["nullable"] = True
        if len(real) == 1:
            return _structural({**real[0], **node}, definitions, inside)
        if sorted(str(option.get("type")) for option in real) == ["integer", "string"]:
            node["x-kubernetes-int-or-string"] = True
    node.pop("title", None)
    if node.get("default", ...) is None:
        del node["default"]
    if "enum" in node:
        # The server matches no null against an enum. Where it is not nullable, it drops the null.
        node.pop("nullable", None)
        values = node["enum"] = [value for value in node["enum"] if value is not None]
        types = {_JSON_TYPES[type(value)] for value in values}
        if len(types) == 1:
            node.setdefault("type", types.pop())
    for bound in ("Minimum", "Maximum"):
        if not isinstance(node.get(f"exclusive{bound}", True), bool):
            node[bound.lower()], node[f"exclusive{bound}"] = node[f"exclusive{bound}"], True
    if node.pop("contentEncoding", None):
        node["format"] = "byte"
    for unsupported in ("uniqueItems", "propertyNames", "prefixItems", "examples"):
        node.pop(unsupported, None)
    return _with_inner(node, definitions, inside)


def _with_inner(node: Schema, definitions: Schema, inside: tuple[str, ...]) -> Schema:
    if node.get("type") == "array":
        node["items"] = _structural(node.get("items") or {}, definitions, inside)
    elif "properties" in node:
        node.pop("additionalProperties", None)
        node["properties"] = {
            field: _structural(inner, definitions, inside)
            for field, inner in node["properties"].items()
        }
        if not node.get("required"):
            node.pop("required", None)
    elif values := node.get("additionalProperties"):
        node["additionalProperties"] = _structural(values, definitions, inside)
    elif node.get("type") in (None, "object") and "x-kubernetes-int-or-string" not in node:
        node |= _ANYTHING
    return node
