"""Slowing down a key whose own writes keep waking it.

A timestamp in a status, or a rival that undoes each write, makes every pass cause the next. A
*round* is a pass that was woken by a reaction to the last one's writes, and wrote again. After a
few rounds in a row, each reaction waits a little longer. Any other change is served at once and
ends the count, so an object that really changes often is not slowed down.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from finis._base.objects import Change, Object
from finis._loop.key import Key

# Who writes: a Loop's name, and the key of its pass.
Writer = tuple[str, Key]
Path = tuple[str, ...]

_FREE_ROUNDS = 8
_REPORTED_ROUND = 14
# The delay grows by steps and not by doubling: a status that counts its way to an end looks like
# a storm until it gets there.
_STEP = 0.25
_LONGEST = 30.0
# For a change that may be a reaction or not, such as another controller's condition.
_LONGEST_IN_DOUBT = 1.0
# What comes later than this after a write is no reaction to it.
_REACTION_SECONDS = 2.0
# So many changes to a key's own object without a write of ours show that it changes by itself.
_UNPROMPTED = 5
# A rollout writes one new object after another and then ends. Past this many, it is taken not to.
_MOST_OBJECTS = 5000
_BOOKKEEPING = ("resourceVersion", "generation", "managedFields")


class Wrote(NamedTuple):
    """One object that a pass changed."""

    uid: str
    deleted: bool


@dataclass(slots=True)
class _Streak:
    rounds: int = 0
    wrote_at: float = 0
    # What the last pass that wrote changed, the one before it, and all of them.
    last: Mapping[Key, Wrote] = field(default_factory=dict)
    before: Mapping[Key, Wrote] = field(default_factory=dict)
    ever: set[Key] = field(default_factory=set)
    # Whether the last pass replaced an object with one of another name, as a chain of Jobs does.
    churns: bool = False
    # Which round the next pass is; 0 unless a reaction has asked for it.
    next_round: int = 0
    unprompted: int = 0
    # How the last pass changed the key's own object, and the latest reaction.
    own_changes: list[Change] = field(default_factory=list)
    reaction: Change | None = None

    def delay(self, now: float, *, in_doubt: bool) -> float:
        longest = _LONGEST_IN_DOUBT if in_doubt or self.churns else _LONGEST
        return max(self.wrote_at + min((self.rounds - _FREE_ROUNDS) * _STEP, longest) - now, 0)


class Storms:
    """The recent writers of one process. Times are passed in, from a monotonic clock."""

    def __init__(self) -> None:
        self._streaks: dict[Writer, _Streak] = {}
        # Those that may yet expire, oldest first, with the time from which that is counted.
        self._expiring: OrderedDict[Writer, float] = OrderedDict()
        # Only from their first round on. It shows two keys that wake each other.
        self._by_object: dict[Key, _Streak] = {}

    def passed(self, writer: Writer, wrote: Mapping[Key, Wrote], now: float) -> str | None:
        """Note what a pass changed. Returns what to report, if this makes it a storm."""
        self._expire(now)
        streak = self._streaks.get(writer)
        if not wrote:
            if streak:
                streak.next_round = 0
                self._expiring.setdefault(writer, now)
            return None
        streak = streak or _Streak()
        self._unfile(streak)
        new = wrote.keys() - streak.ever if len(streak.ever) < _MOST_OBJECTS else set()
        churns = bool(new) and any(w.deleted and key in streak.ever for key, w in wrote.items())
        earlier = streak.rounds
        streak.rounds = 0 if new and not churns else max(earlier, streak.next_round)
        streak.churns = churns
        streak.ever |= new
        streak.before, streak.last, streak.wrote_at = streak.last, wrote, now
        streak.next_round = streak.unprompted = 0
        streak.own_changes = []
        self._streaks[writer], self._expiring[writer] = streak, now
        self._expiring.move_to_end(writer)
        if streak.rounds:
            self._by_object.update(dict.fromkeys(wrote, streak))
        return _describe(streak) if earlier < _REPORTED_ROUND <= streak.rounds else None

    def delay(self, writer: Writer, change: Change, now: float, *, own_write: bool) -> float:
        """The seconds for which the pass that `change` asks for should wait."""
        streak = self._streaks.get(writer)
        if streak is None:
            return 0
        changed = Key.of(change.object)
        rounds, in_doubt = streak.rounds, False
        if own_write:
            self.echoed(writer, change)
        elif now - streak.wrote_at > _REACTION_SECONDS and not streak.next_round:
            return self._end(writer)
        elif changed == writer[1]:
            if _is_news(change, streak):
                return self._end(writer)
            in_doubt = not _fields(change) & _own_fields(streak) if rounds > 1 else True
            streak.unprompted += in_doubt
            if streak.unprompted >= _UNPROMPTED:
                return self._end(writer)
        elif changed not in streak.last and changed not in streak.before:
            in_doubt = True
            other = self._by_object.get(changed)
            if other or not _follows_from(change.object, streak, writer[1]):
                # The count goes on from that of the key which made the change, if one of ours did.
                rounds = other.rounds if other else 0
                streak.rounds, streak.next_round = min(streak.rounds, rounds), 0
        streak.next_round = max(streak.next_round, rounds + 1)
        if rounds:
            streak.reaction = change
        return streak.delay(now, in_doubt=in_doubt)

    def echoed(self, writer: Writer, change: Change) -> None:
        """Note a change that the writer's own pass made."""
        streak = self._streaks.get(writer)
        if streak and streak.rounds and Key.of(change.object) == writer[1]:
            streak.own_changes.append(change)

    def delay_of_repeat(self, writer: Writer, now: float) -> float:
        """The same for a pass that has written, and asks for the next one at once."""
        streak = self._streaks.get(writer)
        if streak is None:
            return 0
        streak.next_round = max(streak.next_round, streak.rounds + 1)
        return streak.delay(now, in_doubt=True)

    def is_slowed(self, writer: Writer) -> bool:
        streak = self._streaks.get(writer)
        return streak is not None and streak.rounds > _FREE_ROUNDS

    def _end(self, writer: Writer) -> float:
        self._unfile(self._streaks.pop(writer))
        self._expiring.pop(writer, None)
        return 0

    def _unfile(self, streak: _Streak) -> None:
        for key in streak.last if self._by_object else ():
            if self._by_object.get(key) is streak:
                del self._by_object[key]

    def _expire(self, now: float) -> None:
        while self._expiring:
            writer, since = next(iter(self._expiring.items()))
            if now - since <= _REACTION_SECONDS:
                return
            del self._expiring[writer]
            # Otherwise its pass is still to come, after its delay or behind a long queue.
            if not self._streaks[writer].next_round:
                self._end(writer)


def _is_news(change: Change, streak: _Streak) -> bool:
    """Whether someone has changed what the key's own object asks for."""
    old, new = change.old, change.object
    if old is None or change.type == "DELETED":
        # Unless it is an object that we delete and another makes again, or the reverse.
        last, before = streak.last.get(Key.of(new)), streak.before.get(Key.of(new))
        made_again = old is not None and (before is None or before != last)
        return not (last and (last.deleted or made_again))
    if new.deleting and not old.deleting:
        return True
    # Comparing fields costs too much to do it for every object, and the first rounds are free.
    return streak.rounds > 1 and any(map(_is_intent, _fields(change) - _own_fields(streak)))


def _is_intent(path: Path) -> bool:
    return path[0] not in ("status", "metadata") or path[:2] == ("metadata", "labels")


def _own_fields(streak: _Streak) -> set[Path]:
    return {path for change in streak.own_changes for path in _fields(change)}


def _follows_from(obj: Object, streak: _Streak, own: Key) -> bool:
    """Whether it belongs to a child that was just written, as a ReplicaSet to its Deployment."""
    children = {wrote.uid for key, wrote in streak.last.items() if key != own}
    return any(owner.uid in children for owner in obj.owners)


def _fields(change: Change) -> set[Path]:
    """The fields that differ. A list counts as one field."""
    if change.old is None or change.type == "DELETED":
        return set()
    old, new = change.old.to_dict(), change.object.to_dict()
    for name in _BOOKKEEPING:
        old["metadata"].pop(name, None)
        new["metadata"].pop(name, None)
    # A watch of metadata does not show what else changed.
    return set(_differences(old, new, ())) or {("body",)}


def _differences(old: Any, new: Any, path: Path) -> Iterator[Path]:
    if old == new:
        return
    if isinstance(old, dict | None) and isinstance(new, dict | None) and (old or new):
        old, new = old or {}, new or {}
        for name in old.keys() | new.keys():
            yield from _differences(old.get(name), new.get(name), (*path, name))
    else:
        yield path


def _describe(streak: _Streak) -> str:
    what = "what it writes"
    if change := streak.reaction:
        fields = sorted(".".join(path) for path in _fields(change))
        what = f"{change.object} ({', '.join(fields[:3])})" if fields else str(change.object)
    return (
        f"slowing down: {what} has changed right after each of its last {streak.rounds} writes. "
        "Either another controller undoes or answers them, or each pass writes a new value, "
        "such as the time"
    )
