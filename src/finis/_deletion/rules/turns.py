"""Which steps of a teardown may start, as the objects that they wait for go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from finis._deletion.rules.order import Order


class Turns:
    """Counts what each step still waits for."""

    def __init__(self, order: Order) -> None:
        self._after = {node: list(edges) for node, edges in order.precedence.after.items()}
        self._junctions, self._timed = order.precedence.junctions, order.precedence.timed
        self._waits = Counter(other for others in self._after.values() for other in others)
        self._finished: set[str] = set()
        #: The steps that have not started.
        self.pending = set(order.steps)
        # One that is being deleted already has nothing left to wait for.
        self._begun = {uid for uid, obj in order.steps.items() if obj.deleting}
        self._ready = [uid for uid in order.steps if uid in self._begun or not self._waits[uid]]
        for junction in self._junctions:
            if not self._waits[junction]:
                self.finish(junction)

    @property
    def any_ready(self) -> bool:
        return bool(self._ready)

    @property
    def any_timed(self) -> bool:
        return not (self._timed & self._after.keys()) <= self._finished

    def is_waited_for(self, uid: str) -> bool:
        return uid in self._after and uid not in self._finished

    def take(self) -> list[str]:
        """The steps whose turn has come. Each is given once."""
        ready, self._ready = dict.fromkeys(self._ready), []
        taken = [u for u in ready if u in self.pending and (u in self._begun or not self._waits[u])]
        self.pending.difference_update(taken)
        return taken

    def hasten(self, uid: str) -> None:
        """This step is to wait no longer."""
        self._begun.add(uid)
        self._ready.append(uid)

    def finish(self, node: str) -> None:
        """Nothing has to wait for this any more: it has gone, or it is to stay."""
        todo = [node]
        for done in todo:
            if done in self._finished:
                continue
            self._finished.add(done)
            for other in self._after.get(done, ()):
                self._waits[other] -= 1
                if not self._waits[other] and other in self._junctions:
                    todo.append(other)
                elif not self._waits[other] and other in self.pending:
                    self._ready.append(other)

    def end_head_starts(self) -> None:
        for junction in self._timed:
            self.finish(junction)

    def finish_all_but_steps(self) -> None:
        for node in self._after.keys() - self.pending - self._junctions:
            self.finish(node)

    def inherit(self, uid: str, parent: str) -> None:
        """The steps that waited for `parent` now wait for this object too, which no plan held."""
        self._after[uid] = list(self._steps_after(parent))
        self._waits.update(self._after[uid])

    def _steps_after(self, node: str) -> Iterator[str]:
        for other in self._after.get(node, ()):
            if other in self.pending:
                yield other
            elif other in self._junctions and other not in self._timed:
                yield from self._steps_after(other)
