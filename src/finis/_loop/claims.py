"""What a process acts on, as its Lease says it, and whether another process is a copy of it."""

from __future__ import annotations

from contextlib import suppress

import msgspec

from finis._base.objects import Object
from finis._loop.fingerprint import digest, fingerprint
from finis._loop.loop import Loop
from finis.names import CLAIMS_ANNOTATION


class Claim(msgspec.Struct, frozen=True):
    """The objects that one Loop acts on. No `namespaces` stands for all of them."""

    name: str
    kinds: tuple[str, ...] = ()
    when: str = ""
    namespaces: tuple[str, ...] = ()

    def meets(self, other: Claim) -> bool:
        """Whether the two could act on one object, leaving `when` aside."""
        return (
            self.name == other.name
            and _overlap(self.kinds, other.kinds)
            and _overlap(self.namespaces, other.namespaces)
        )


class Claims(msgspec.Struct, frozen=True):
    """The annotation of a Lease."""

    loops: tuple[Claim, ...]
    # Whether its holder chose the Lease itself. Two installations that were each given a Lease of
    # their own have been told apart on purpose, and do not wait for each other.
    unasked: bool = False
    shard: tuple[int, int] | None = None

    def excludes(self, other: Claims) -> bool:
        """Whether only one of the two may act."""
        ours, theirs = self.shard, other.shard
        if ours and theirs and ours != theirs and ours[1] == theirs[1]:
            return False
        return (self.unasked or other.unasked) and any(
            a.meets(b) and a.when == b.when for a in self.loops for b in other.loops
        )


def claim_of(loop: Loop, namespaces: tuple[str, ...]) -> Claim:
    kinds = tuple(sorted({f"{kind.group}/{kind.kind}" for kind in loop.kinds}))
    identity = fingerprint(loop.wakes) if loop.identity is None else loop.identity
    when = " ".join(filter(None, (fingerprint(loop.selector), identity)))
    return Claim(loop.name, kinds, when if len(when) < 500 else digest(when), namespaces)


def claims_on(lease: Object) -> Claims | None:
    with suppress(KeyError, msgspec.MsgspecError):
        return msgspec.json.decode(lease.annotations[CLAIMS_ANNOTATION], type=Claims)
    return None


def _overlap(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
    return not (ours and theirs) or not set(ours).isdisjoint(theirs)
