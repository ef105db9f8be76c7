"""The CustomResourceDefinitions, generated from the types that read their objects."""

from __future__ import annotations

from typing import Any

import msgspec

import finis
from finis.controllers.metacontroller import _spec
from finis.controllers.metacontroller._gojson import Json
from finis.controllers.metacontroller._rollout import StoredRevision


def crds() -> list[dict[str, Any]]:
    """The definitions of CompositeController, DecoratorController and ControllerRevision."""

    def controller(spec: type) -> Json:
        properties = {"spec": _schema(spec), "status": {"type": "object"}}
        return {"type": "object", "required": ["spec"], "properties": properties}

    return [
        _crd(_spec.COMPOSITE, "Cluster", controller(_spec.CompositeSpec), "cc", "cctl"),
        _crd(_spec.DECORATOR, "Cluster", controller(_spec.DecoratorSpec), "dec", "decorators"),
        _crd(_spec.REVISION, "Namespaced", _schema(StoredRevision)),
    ]


def _crd(kind: finis.Kind, scope: str, schema: Json, *short_names: str) -> Json:
    singular = kind.kind.lower()
    names: Json = {"kind": kind.kind, "singular": singular, "plural": f"{singular}s"}
    if short_names:
        names["shortNames"] = list(short_names)
    version = {
        "name": kind.version,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{singular}s.{kind.group}",
            # The server refuses a group under k8s.io without this.
            "annotations": {"api-approved.kubernetes.io": "unapproved, for compatibility"},
        },
        "spec": {"group": kind.group, "scope": scope, "names": names, "versions": [version]},
    }


def _schema(shape: type) -> Json:
    # Not `finis manifests`' generator: it adds defaults and `nullable`, which hooks would see.
    (root,), definitions = msgspec.json.schema_components([shape], ref_template="{name}")

    def structural(node: Json) -> Json:
        if "anyOf" in node:
            node = {**next(n for n in node["anyOf"] if n.get("type") != "null"), **node}
        node = {**definitions.get(node.get("$ref", ""), {}), **node}
        out = {k: node[k] for k in ("description", "type", "enum", "required") if node.get(k)}
        # Only the defaults that hooks are used to seeing in the controller object.
        if isinstance(node.get("default"), str):
            out["default"] = node["default"]
        if "enum" in node:
            out["type"] = "string"
        elif "properties" in node:
            out["properties"] = {k: structural(v) for k, v in node["properties"].items()}
        elif node["type"] == "object" and "additionalProperties" not in node:
            out["x-kubernetes-preserve-unknown-fields"] = True
        nested = (key for key in ("items", "additionalProperties") if key in node)
        return out | {key: structural(node[key]) for key in nested}

    return structural(root)
