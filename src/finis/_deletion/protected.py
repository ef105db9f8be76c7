"""Refuse a plan that holds a protected object, before anything is deleted."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from finis import kinds
from finis._base.errors import ApiError, Forbidden, NotServed, Refused
from finis._base.objects import Object
from finis._base.text import printable
from finis._graph.fields import is_a
from finis._graph.protection import BINDING, Protections, is_refusal, refusal
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.delete import delete_object
from finis._kube.lookup import look_up

_HEAD = "nothing was deleted: the plan holds a protected object"
_SHOWN = 5


async def refuse_protected(api: Api, named: Sequence[Object], along: Sequence[Object] = ()) -> None:
    """Raise `Refused` if `finis protect` guards one of the objects. Metadata is enough.

    `named` are the objects that were asked for, and `along` those that go with them. The second
    matter where an object got its owner after it was protected.
    """
    try:
        resource = await api.resource(BINDING)
        stored = Protections(await api.list(resource, None, metadata_only=True))
    except NotServed:
        return
    except Forbidden:
        # Few users may read policies, but whoever may delete can ask for a dry run. For one
        # object alone, the delete itself gets the same answer.
        asked = named if len(named) + len(along) > 1 else ()
        await each(asked, lambda obj: _ask_the_server(api, obj))
        return
    objects = {obj.ref: obj for obj in (*named, *along)} if stored.by_key else {}
    volumes = [ref for ref, obj in objects.items() if is_a(obj, kinds.PersistentVolume)]
    objects.update(await look_up(api, volumes, whole=True))
    lines = [
        f"cannot delete {ref}: {refusal(ref, found)}"
        for ref, obj in objects.items()
        if (found := stored.against(obj))
    ]
    if lines:
        more = [f"and {len(lines) - _SHOWN:,} more"] * (len(lines) > _SHOWN)
        raise Refused("\n".join([_HEAD, *map(printable, lines[:_SHOWN]), *more]))


async def rehearse(api: Api, obj: Object) -> None:
    """A dry run of the delete. Raises `Refused` for a protection, and any other error as it is."""
    try:
        await delete_object(api, obj, dry_run=True)
    except ApiError as error:
        if is_refusal(error.message):
            raise Refused(f"{_HEAD}\n{error}") from None
        raise


async def _ask_the_server(api: Api, obj: Object) -> None:
    # Whatever else stands in the way is for the delete itself to report.
    with suppress(ApiError):
        await rehearse(api, obj)
