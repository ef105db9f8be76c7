"""Reading and saving a parent's ControllerRevisions."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

import finis
from finis.controllers.metacontroller._gojson import Json, same
from finis.controllers.metacontroller._ownership import owner_reference
from finis.controllers.metacontroller._rollout import (
    ChildId,
    Revision,
    StoredRevision,
    revision_name,
    stored_claims,
)
from finis.controllers.metacontroller._spec import GROUP, REVISION, LabelSelector


def revision_selector(children: LabelSelector, resource: finis.Resource) -> LabelSelector:
    of_type = {f"{GROUP}/apiGroup": resource.kind.group, f"{GROUP}/resource": resource.plural}
    return LabelSelector({**children.match_labels, **of_type}, children.match_expressions)


def load(
    stored: Sequence[finis.Object], parent: finis.Object, resource: finis.Resource, patch: Json
) -> list[Revision]:
    """The latest, which has this patch and may be new, and then the older ones."""
    revisions = [Revision(obj.name, obj["parentPatch"], _claims(obj), obj) for obj in stored]
    latest = next((revision for revision in revisions if same(revision.patch, patch)), None)
    latest = latest or Revision(revision_name(resource, parent.uid, patch), patch, [])
    return [latest, *(revision for revision in revisions if revision is not latest)]


def labels_for(parent: finis.Object, selector: LabelSelector, *, generated: bool) -> dict[str, str]:
    """The labels of a new revision, which `revision_selector` has to find again."""
    try:
        template = {} if generated else parent.spec["template"]["metadata"]["labels"]
        labels = msgspec.convert(template, dict[str, str])
    except (KeyError, TypeError, msgspec.ValidationError):
        labels = {}
    labels |= selector.match_labels
    if not selector.compiled().matches(labels):
        raise finis.InputError(
            "spec.selector must match spec.template.metadata.labels, which ControllerRevisions get"
        )
    return labels


async def save(
    kube: finis.Client, parent: finis.Object, revisions: Sequence[Revision], labels: dict[str, str]
) -> bool:
    """Returns whether anything was written.

    The latest goes first: if we stop half-way a child is claimed twice, and the latest wins.
    """
    wrote = False
    for revision in revisions:
        stored, children = revision.stored, stored_claims(revision.claims)
        if stored is None:
            metadata = {
                "name": revision.name,
                "namespace": parent.namespace,
                "labels": labels,
                "ownerReferences": [owner_reference(parent)],
            }
            head = {"apiVersion": REVISION.api_version, "kind": REVISION.kind, "metadata": metadata}
            claims = {"children": children} if children else {}
            await kube.create({**head, "parentPatch": revision.patch, **claims})
        elif not children and revision is not revisions[0]:
            await kube.delete(stored, if_unchanged=True)
        elif set(revision.claims) != set(_claims(stored)):
            guard = {"resourceVersion": stored.resource_version}
            await kube.patch(stored, {"metadata": guard, "children": children or None})
        else:
            continue
        wrote = True
    return wrote


def _claims(stored: finis.Object) -> list[ChildId]:
    return [
        ChildId(claims.api_group, claims.kind, stored.namespace, name)
        for claims in msgspec.convert(stored.to_dict(), StoredRevision).children
        for name in claims.names
    ]
