"""Whether a child has to be deleted to become what its hook wants.

A live child rarely looks like its manifest: the server drops `[]` and rewrites `1000m`, and
admission adds tolerations and redirects images. So the server is asked what a new child would look
like, and the old one goes only if that differs where the hook has a say.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import finis
from finis.controllers.metacontroller import _record
from finis.controllers.metacontroller._gojson import Json, same
from finis.controllers.metacontroller._merge import by_key

_ABSENT = object()


async def must_replace(
    kube: finis.Client,
    live: finis.Object,
    merged: Json,
    creation: Json,
    *,
    hook_changed: bool | None,
    update_differs: Callable[[], Awaitable[bool]],
) -> bool:
    """`merged` is the child as an update would send it, and `creation` its successor's manifest.

    `hook_changed` is None where nothing tells what the hook wanted before. Raises if no successor
    could be created, or if the server will not say whether one would differ.
    """
    have, want = _record.content(live.to_dict()), _record.content(merged)
    settled_pod = hook_changed is False and _record.is_pod(have)
    if settled_pod and _images(have) == _images(want):
        # Nobody can have edited the rest of its spec. Admission may have changed its mind since.
        want["spec"] = have["spec"]
    if same(have, want):
        return False
    try:
        # Unlike a dry run of an update, this needs no right that replacing a child does not.
        fresh = await kube.create(_under_another_name(creation), dry_run=True)
    except finis.ApiError as error:
        if _blames_manifest(error):
            raise _kept(live, error) from None
        if error.code >= 500 or isinstance(error, finis.NamespaceTerminating):
            raise
        if _record.is_pod(have) and not settled_pod:
            await _check_admission(kube, live, creation)
    else:
        return not would_stay(have, want, _record.content(fresh.to_dict()))
    # There is no room for a second one, as under a full quota or with a fixed port.
    if hook_changed or settled_pod:
        return bool(hook_changed)
    try:
        return await update_differs()
    except (finis.Invalid, finis.Forbidden) as error:
        if hook_changed is False:
            return False
        doubt = "is kept, since the server will not say whether a new one would differ"
        raise finis.Error(f"{live} {doubt}: {error.redacted}") from None


def would_stay(live: Any, wanted: Any, fresh: Any) -> bool:
    """Whether `fresh` agrees with `live` wherever `wanted` does not."""
    if same(live, wanted):
        return True
    states = live, wanted, fresh
    if all(isinstance(state, list) for state in states) and (keyed := by_key(*states)):
        live, wanted, fresh = states = keyed[0], keyed[1], keyed[2]
        if _reordered(live, wanted) and _reordered(live, fresh):
            return False
    if all(isinstance(state, dict) for state in states):
        return all(would_stay(*(s.get(key, _ABSENT) for s in states)) for key in live | wanted)
    return same(live, fresh)


async def _check_admission(kube: finis.Client, live: finis.Object, pod: Json) -> None:
    """Only a quota minds a second Pod. Under its own name, one that is admitted conflicts."""
    try:
        await kube.create(pod, dry_run=True)
    except finis.ApiError as error:
        if not (isinstance(error, finis.Conflict) or "exceeded quota" in error.message):
            raise _kept(live, error) from None


def _kept(live: finis.Object, error: finis.ApiError) -> finis.Error:
    return finis.Error(f"{live} is kept, since it could not be made anew: {error.redacted}")


def _reordered(one: Json, other: Json) -> bool:
    return [key for key in one if key in other] != [key for key in other if key in one]


def _images(pod: Json) -> object:
    spec = pod.get("spec")
    lists = [spec.get(f) for f in ("containers", "initContainers")] if type(spec) is dict else []
    return [[c.get("image") for c in items or () if isinstance(c, dict)] for items in lists]


def _under_another_name(manifest: Json) -> Json:
    metadata = dict(manifest["metadata"])
    # Short enough for a CronJob, which allows the fewest characters.
    metadata["generateName"] = metadata.pop("name")[:40].rstrip(".-") + "-"
    return {**manifest, "metadata": metadata}


def _blames_manifest(error: finis.ApiError) -> bool:
    """Rather than the stand-in's name, or an address or a port that the live child holds."""
    causes = error.details.get("causes") or () if isinstance(error, finis.Invalid) else ()
    return "cannot be handled as" in error.message or any(
        cause.get("field") not in (None, "metadata.name", "metadata.generateName")
        and "already allocated" not in cause.get("message", "")
        for cause in causes
    )
