"""Which of several replicas an object belongs to."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

from finis._base.kind import Kind
from finis._base.objects import Object
from finis._loop.key import Key

_log = logging.getLogger("finis")


class Shard(NamedTuple):
    number: int
    total: int

    def has(self, namespace: str | None, name: str) -> bool:
        # Never change this hash: in a rolling update, two versions would both claim an object.
        digest = blake2b(f"{namespace or ''}/{name}".encode(), digest_size=8).digest()
        return int.from_bytes(digest) % self.total == self.number

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


@dataclass(frozen=True, slots=True)
class Keep:
    """A cache's filter. It is a value, so that equal watches still share one informer."""

    shard: Shard
    belongs_to: Callable[[Object], Key | None]
    is_namespaced: Callable[[Kind], bool | None]

    def __call__(self, obj: Object) -> bool:
        try:
            key = self.belongs_to(obj)
        except Exception:
            # The watch must go on, and to cache too much costs only memory.
            _log.exception("cannot tell which shard %s belongs to, so it is kept", obj)
            return True
        if key is None:
            return True
        namespaced = key.namespace is not None and self.is_namespaced(key.kind)
        if namespaced is None:
            # Either shard could be the right one.
            return self.shard.has(key.namespace, key.name) or self.shard.has(None, key.name)
        return self.shard.has(key.namespace if namespaced else None, key.name)
