"""Reading and saving a parent's ControllerRevisions."""

from __future__ import annotations

import time
from collections.abc import Sequence

import msgspec

import finis
from finis.controllers.metacontroller._gojson import encode, same
from finis.controllers.metacontroller._ownership import owner_reference
from finis.controllers.metacontroller._record import with_metadata
from finis.controllers.metacontroller._rollout import (
    ChildId,
    Revision,
    StoredRevision,
    covered,
    make_patch,
    overlaid,
    revision_name,
    stored_claims,
    with_patch,
)
from finis.controllers.metacontroller._spec import GROUP, REVISION, LabelSelector
from finis.names import FIELD_PATHS_ANNOTATION

#: By UID, the `fieldPaths` under which revisions that do not name theirs were first seen, and when.
#: The Go program's do not, and a switch-over rewrites nothing, so they are noted at a later pass.
KnownPaths = dict[str, tuple[list[str], float]]
_NOTED_AFTER_SECONDS = 600


def revision_selector(children: LabelSelector, resource: finis.Resource) -> LabelSelector:
    of_type = {f"{GROUP}/apiGroup": resource.kind.group, f"{GROUP}/resource": resource.plural}
    return LabelSelector({**children.match_labels, **of_type}, children.match_expressions)


def load(
    stored: Sequence[finis.Object],
    parent: finis.Object,
    resource: finis.Resource,
    paths: Sequence[str],
    known: KnownPaths,
) -> list[Revision]:
    """The latest, which may be new, and then the older ones, each with its patch at `paths`.

    A patch means something only at the paths that it was made from. So each revision's parent is
    rebuilt at those, and its patch is taken from that anew.
    """
    body = parent.to_dict()
    patch = make_patch(body, paths)
    # If none looks like the parent, it has changed or the paths have, and nothing tells which.
    unmatched = not any(same(obj["parentPatch"], patch) for obj in stored)
    revisions = []
    for obj in stored:
        then, old = _paths_of(obj, known), obj["parentPatch"]
        if then is None and unmatched:
            # What a patch lacks may never have been part of it, so nothing is taken away.
            version = overlaid(body, old)
        else:
            # A path that the patch lacks may have been added since; then its value stands.
            version = with_patch(body, old, covered(old, paths) if then is None else then)
        now = make_patch(version, paths)
        rebased = not same(now, old) or then not in (None, list(paths))
        revisions.append(Revision(obj.name, now, _claims(obj), obj, rebased))
    latest = next((revision for revision in revisions if same(revision.patch, patch)), None)
    if latest is None:
        name = revision_name(resource, parent.uid, patch)
        # A revision keeps its name when its patch is taken anew.
        while any(obj.name == name for obj in stored):
            name = revision_name(resource, parent.uid + name, patch)
        latest = Revision(name, patch, [])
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
    kube: finis.Client,
    parent: finis.Object,
    revisions: Sequence[Revision],
    labels: dict[str, str],
    paths: Sequence[str],
    known: KnownPaths,
) -> bool:
    """Returns whether anything was written.

    The latest goes first: if we stop half-way a child is claimed twice, and the latest wins.
    """
    wrote, noted = False, {FIELD_PATHS_ANNOTATION: encode(list(paths))}
    for revision in revisions:
        stored, children = revision.stored, stored_claims(revision.claims)
        fields = {"parentPatch": revision.patch, **({"children": children} if children else {})}
        if stored is None and parent.deleting:
            # An orphaning delete may have left one of this name. And it needs none: a child that
            # no revision claims is the latest's.
            continue
        if stored is None:
            metadata = {
                "name": revision.name,
                "namespace": parent.namespace,
                "labels": labels,
                "annotations": noted,
                "ownerReferences": [owner_reference(parent)],
            }
            head = {"apiVersion": REVISION.api_version, "kind": REVISION.kind, "metadata": metadata}
            try:
                await kube.create({**head, **fields})
            except finis.NamespaceTerminating:
                # No rollout is left to keep track of, and the parent still has to be finalized.
                return wrote
        elif not children and revision is not revisions[0]:
            await kube.delete(stored, if_unchanged=True)
            known.pop(stored.uid, None)
        elif (
            revision.rebased
            or _is_due(stored, known)
            or set(revision.claims) != set(_claims(stored))
        ):
            rest = {field: v for field, v in stored.to_dict().items() if field != "children"}
            annotations = {**stored.annotations, **noted}
            await kube.replace(with_metadata(rest | fields, annotations=annotations))
            known.pop(stored.uid, None)
        else:
            if FIELD_PATHS_ANNOTATION not in stored.annotations:
                known.setdefault(stored.uid, (list(paths), time.monotonic()))
            continue
        wrote = True
    return wrote


def _paths_of(stored: finis.Object, known: KnownPaths) -> list[str] | None:
    try:
        text = stored.annotations.get(FIELD_PATHS_ANNOTATION, "")
        return msgspec.json.decode(text, type=list[str])
    except msgspec.DecodeError:
        return known[stored.uid][0] if stored.uid in known else None


def _is_due(stored: finis.Object, known: KnownPaths) -> bool:
    return stored.uid in known and time.monotonic() - known[stored.uid][1] > _NOTED_AFTER_SECONDS


def _claims(stored: finis.Object) -> list[ChildId]:
    return [
        ChildId(claims.api_group, claims.kind, stored.namespace, name)
        for claims in msgspec.convert(stored.to_dict(), StoredRevision).children
        for name in claims.names
    ]
