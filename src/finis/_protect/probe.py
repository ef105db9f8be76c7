"""Whether the API server refuses a delete yet. Only asking it shows that, so a dry run does."""

from __future__ import annotations

from finis._base.errors import ApiError, Unauthorized
from finis._base.objects import Object
from finis._graph.protection import is_refusal
from finis._kube.api import Api
from finis._kube.delete import delete_object

# Each API server of a cluster looks for new policies and bindings once a second.
RELOAD_SECONDS = 1.5
PATIENCE_SECONDS = 30


async def is_refused(api: Api, obj: Object) -> bool | None:
    """Whether the policy refuses to delete it; None if something else answered first."""
    try:
        await delete_object(api, obj, dry_run=True)
    except Unauthorized:
        raise
    except ApiError as error:
        return is_refusal(error.message) or None
    return False
