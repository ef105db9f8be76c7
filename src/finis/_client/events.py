"""Events on objects. They are best effort: a terminating namespace, for one, refuses them."""

from __future__ import annotations

import logging
import time
from datetime import UTC, datetime

from finis import kinds
from finis._base.errors import Error
from finis._base.objects import Object
from finis._kube.api import Api

_log = logging.getLogger("finis")
_QUIET_SECONDS = 600
_REMEMBERED = 4096
_MESSAGE_LIMIT = 1024


class Events:
    """Sends Events, dropping repeats so that a failing object does not flood the server."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._sent: dict[int, float] = {}

    async def send(self, obj: Object, reason: str, message: str, *, warning: bool) -> bool:
        identity, now = hash((obj.uid, reason, message, warning)), time.monotonic()
        if identity in self._sent and now - self._sent[identity] < _QUIET_SECONDS:
            return False
        self._sent.pop(identity, None)
        self._sent[identity] = now
        if len(self._sent) > _REMEMBERED:
            del self._sent[next(iter(self._sent))]
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        manifest = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": f"{obj.uid}.{time.time_ns():x}"},
            "involvedObject": obj.ref.to_json(),
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:_MESSAGE_LIMIT],
            "source": {"component": self._api.field_manager},
            "reportingComponent": self._api.field_manager,
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }
        try:
            # The server keeps Events of cluster-scoped objects in `default`.
            namespace = obj.namespace or "default"
            await self._api.create(await self._api.resource(kinds.Event), namespace, manifest)
        except Error as error:
            _log.debug("%s: the Event %s was not stored: %s", obj, reason, error)
        return True
