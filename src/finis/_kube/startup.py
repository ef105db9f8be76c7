"""Whether the API server has finished starting. Until then it answers, but not truly.

It leaves out the CRDs that it has yet to read, and refuses everyone until it has read the RBAC
rules. Callers take the one for absence and the other for a right that they lack, and act on it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from finis._base.errors import ApiError

# Only the checks of start-up matter here.
_READY = "/readyz?" + "&".join(
    f"exclude={check}" for check in ("etcd", "etcd-readiness", "kms-providers", "shutdown")
)


async def has_started(get: Callable[[str], Awaitable[object]]) -> bool:
    async def status(path: str) -> int:
        try:
            await get(path)
        except ApiError as error:
            if error.code not in (400, 403, 404, 500):
                raise
            return error.code
        return 200

    ready = await status(_READY)
    if ready != 403:
        return ready != 500
    # A gateway may refuse that path for good. So does a starting server for a moment, but then it
    # refuses discovery too.
    return await status("/api") != 403 and await status(_READY) == 403


def as_outage(refusal: ApiError, what: str) -> ApiError:
    message = f"the API server seems to be starting, and said: {refusal.message}"
    return ApiError(what, code=503, reason="ServiceUnavailable", message=message)
