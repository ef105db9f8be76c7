"""The finalizers that outlive a release's controllers, in a Secret until the uninstall is over.

Once a controller has gone, nothing else shows that they were its own. A second run, which may be
on another machine, would then neither sweep them nor spare their objects' CRD. A Secret beside
Helm's own record takes no right that helm does not need.
"""

from __future__ import annotations

import base64
import gzip
import hashlib
import zlib
from contextlib import suppress

import msgspec

from finis._base.errors import ApiError, Error, Forbidden, NotFound
from finis._base.objects import Object, Ref
from finis._kube.api import Api
from finis._uninstall.helm import Release
from finis.kinds import Secret
from finis.names import UNINSTALL_KEY, UNINSTALL_SECRET

Held = dict[Ref, tuple[str, ...]]


class Pending:
    def __init__(self, api: Api, release: Release) -> None:
        self._api, self._namespace = api, release.namespace
        key = hashlib.sha256(f"{release.name}/{release.deployed}".encode())
        self._name = UNINSTALL_SECRET + key.hexdigest()[:16]

    async def load(self) -> Held:
        if not (secret := await self._find()):
            return {}
        try:
            data = gzip.decompress(base64.b64decode(secret["data"][UNINSTALL_KEY]))
            return dict(msgspec.json.decode(data, type=list[tuple[Ref, tuple[str, ...]]]))
        except (ValueError, KeyError, OSError, EOFError, zlib.error):
            raise Error(f"{secret}, from an earlier run, is damaged; delete it") from None

    async def save(self, held: Held) -> None:
        packed = gzip.compress(msgspec.json.encode(list(held.items())))
        manifest = {
            "apiVersion": Secret.api_version,
            "kind": Secret.kind,
            "metadata": {"name": self._name},
            "data": {UNINSTALL_KEY: base64.b64encode(packed).decode()},
        }
        api, resource = self._api, await self._api.resource(Secret)
        try:
            if await self._find():
                await api.replace(resource, self._namespace, self._name, manifest)
            else:
                await api.create(resource, self._namespace, manifest)
        except ApiError as error:
            said = "nothing was changed, since the objects that outlive the release cannot be noted"
            raise Error(f"{said}: {error}") from None

    async def clear(self) -> None:
        if secret := await self._find():
            with suppress(NotFound):
                await self._api.delete(await self._api.resource(Secret), secret)

    async def _find(self) -> Object | None:
        # Helm can keep its record elsewhere, and most uninstalls note nothing.
        with suppress(Forbidden):
            resource = await self._api.resource(Secret)
            return await self._api.find(resource, self._namespace, self._name)
        return None
