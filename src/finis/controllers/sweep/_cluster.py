"""Which cluster a journal's entry is from."""

from __future__ import annotations

from contextlib import suppress

import msgspec

import finis
from finis.kinds import Namespace


class Cluster(msgspec.Struct, frozen=True):
    """`uid` is that of the namespace kube-system, which many users may not read."""

    server: str
    uid: str | None = None

    def is_not(self, other: Cluster) -> bool:
        """Whether they differ for certain. One cluster can have many addresses."""
        return bool(self.uid and other.uid and self.uid != other.uid)

    def may_not_be(self, other: Cluster) -> bool:
        return self.is_not(other) if self.uid and other.uid else self.server != other.server


async def identify(kube: finis.Client) -> Cluster:
    with suppress(finis.Forbidden, finis.NotFound):
        system = await kube.get(Namespace, "kube-system", metadata_only=True)
        return Cluster(kube.server, system.uid)
    return Cluster(kube.server)
