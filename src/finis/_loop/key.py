"""The name of what one pass is about."""

from __future__ import annotations

from typing import NamedTuple

from finis._base.kind import Kind
from finis._base.objects import Object, describe


class Key(NamedTuple):
    """What one pass is about. It has no UID, so a namesake's pass waits for its predecessor's."""

    kind: Kind
    namespace: str | None
    name: str

    @classmethod
    def of(cls, obj: Object) -> Key:
        """The key of that object."""
        return cls(obj.kind, obj.namespace, obj.name)

    def __str__(self) -> str:
        return describe(self.kind.kind, self.namespace, self.name)
