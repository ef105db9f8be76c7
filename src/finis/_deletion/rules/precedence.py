"""Who goes before whom: a directed graph whose cycles are broken at their weakest edges.

A node is an object's UID, or a junction. A junction stands between many that go first and many
that wait for them, so that edges grow with the sum of the two and not with their product.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from enum import IntEnum
from graphlib import TopologicalSorter

from finis._graph.cycles import cycles


class Strength(IntEnum):
    HEAD_START = 0  # nothing shows a need, but a little time does no harm
    GUESS = 1  # nothing shows who releases a finalizer, and this could be its controller's
    REFERENCE = 2  # an object without a cleanup uses it
    CLEANUP = 3  # a cleanup uses it, or a webhook is served by it
    CONTROLLER = 4  # it runs the cleanup, or what runs the cleanup needs it
    STORAGE = 5  # Kubernetes itself keeps a claim for its Pods, and a volume for its claim
    FIXED = 6  # one is deleted by way of the other


class Precedence:
    """`after[a][b]` says that `b` waits until `a` has gone. `timed` junctions open in time."""

    def __init__(self) -> None:
        self.after: dict[str, dict[str, Strength]] = {}
        self.junctions: set[str] = set()
        self.timed: set[str] = set()

    def add(self, first: str, then: Iterable[str], strength: Strength) -> None:
        for other in then:
            if other != first:
                edges = self.after.setdefault(first, {})
                edges[other] = max(strength, edges.get(other, strength))

    def junction(self, then: Collection[str], *, timed: bool = False) -> list[str]:
        """A new junction before these nodes, as a list that is empty if they are."""
        if not then:
            return []
        name = f"junction {len(self.junctions)}"
        self.junctions.add(name)
        if timed:
            self.timed.add(name)
        self.add(name, then, Strength.FIXED)
        return [name]

    def break_cycles(self) -> list[tuple[Strength, list[str]]]:
        """Returns the objects of each cycle, and the strength of the edges that gave way."""
        broken = []
        found = cycles(self.after)
        for strength in Strength:
            cut = [members for members in found if self._cut(set(members), strength)]
            broken += [(strength, [m for m in ms if m not in self.junctions]) for ms in cut]
            if cut:
                found = cycles({m: self.after.get(m, ()) for members in found for m in members})
        return broken

    def drop(self, *strengths: Strength) -> None:
        for node, edges in self.after.items():
            self.after[node] = {other: s for other, s in edges.items() if s not in strengths}

    def trim(self, steps: Collection[str]) -> None:
        """Forget the nodes for which none of `steps` waits, since each would need a watch."""
        useful = set(steps)
        for node in self._last_first():
            edges = {o: s for o, s in self.after.pop(node, {}).items() if o in useful}
            if edges:
                self.after[node] = edges
                useful.add(node)

    def levels(self, steps: Collection[str]) -> dict[str, int]:
        """For each of `steps`, how many others of them have to go one after another before it."""
        level = dict.fromkeys(steps, 0)
        for node in reversed(self._last_first()):
            depth = level.get(node, 0) + (node in steps)
            for other in self.after.get(node, ()):
                level[other] = max(level.get(other, 0), depth)
        return {uid: level[uid] for uid in steps}

    def waiting_for(self, sources: Iterable[str], most: int) -> dict[str, list[str]]:
        """For each node, up to `most` of the sources for which it waits, directly or not."""
        found: dict[str, list[str]] = {}
        for source in sources:
            todo = [source]
            for node in todo:
                for other in self.after.get(node, ()):
                    known = found.setdefault(other, [])
                    if len(known) < most and source not in known:
                        known.append(source)
                        todo.append(other)
        return found

    def _last_first(self) -> list[str]:
        return list(TopologicalSorter(self.after).static_order())

    def _cut(self, members: set[str], strength: Strength) -> bool:
        cut = False
        # What a junction guards beyond the cycle goes on waiting for the cycle's members.
        beyond: dict[str, list[str]] = {}
        for node in members - self.junctions:
            edges = self.after[node]
            for other in [o for o, s in edges.items() if s == strength and o in members]:
                del edges[other]
                cut = True
                if other in self.junctions:
                    if other not in beyond:
                        rest = [o for o in self.after[other] if o not in members]
                        beyond[other] = self.junction(rest, timed=other in self.timed)
                    self.add(node, beyond[other], strength)
        return cut
