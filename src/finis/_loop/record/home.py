"""Telling a controller's own record from one that a tenant has put into a namespace of theirs.

The roles `edit` and `admin` may write Secrets, but no ControllerRevisions. So one of those with
the controller's label shows that it has kept its state there: its pins, or a mark made for this.
"""

from __future__ import annotations

import re
from contextlib import suppress

from finis._base.errors import Conflict, Forbidden, NotFound
from finis._base.kind import Kind
from finis._base.resource import Resource
from finis._kube.api import Api
from finis._loop.record.entries import record_name
from finis.names import RECORDS_LABEL

Revision = Kind("apps/v1", "ControllerRevision")
_REVISIONS = Resource(Revision, "controllerrevisions", namespaced=True)
# A tenant's StatefulSet is given revisions with any label. Their names end in a hash that has no
# vowel and at most 10 characters.
_OURS = re.compile(r"finis-.*-(home|[0-9a-f]{12})")


async def mark_home(api: Api, namespace: str, record: str) -> None:
    manifest = {
        "apiVersion": Revision.api_version,
        "kind": Revision.kind,
        "metadata": {"name": _mark(record), "labels": {RECORDS_LABEL: record}},
        "data": {},
        "revision": 1,
    }
    with suppress(Conflict):
        await api.create(_REVISIONS, namespace, manifest)


async def unmark_home(api: Api, namespace: str, record: str) -> None:
    with suppress(Forbidden, NotFound):
        if mark := await api.find(_REVISIONS, namespace, _mark(record)):
            await api.delete(_REVISIONS, mark)


async def is_home(api: Api, namespace: str, record: str) -> bool:
    try:
        found = await api.list(_REVISIONS, namespace, selector=RECORDS_LABEL, metadata_only=True)
    except Forbidden:
        return False
    return any(
        _OURS.fullmatch(each.name) and record_name(each.labels[RECORDS_LABEL]) == record
        for each in found
    )


def _mark(record: str) -> str:
    return f"finis-{record}-home"
