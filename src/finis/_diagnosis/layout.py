"""A diagnosis laid out for people, as lines that a terminal can colour.

The answer comes first. Objects that share a cause share one paragraph, so that a thousand of them
take no more room than five.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from finis._base.objects import Ref
from finis._base.resource import Unseen
from finis._base.text import count, duration, printable, some_of
from finis._diagnosis.command import merge
from finis._diagnosis.result import Blocker, Diagnosis, Remedy, Said, awaits_release

Role: TypeAlias = Literal["", "headline", "cause", "good", "bad", "quiet", "command"]

_NAMES = 5
_IN_A_ROW = 3
_CAUSES_IN_TREE = 8
_PARAGRAPHS = 4
_LINKS = 4
_MESSAGE = 300
_LABELS = {
    "in-use": "is still using it",
    "grace-period": "is shutting down",
    "api-unavailable": "is unavailable",
    "conversion-webhook": "its conversion webhook fails",
    "admission-webhook": "rejects the write",
    "ownership-cycle": "is in an ownership cycle",
    "namespace-gone": "no longer exists",
    "not-deleting": "has not been deleted",
    "disruption-budget": "allows no eviction",
    "recreated": "its dependents are made again",
    "too-large": "is too large to be deleted",
    "stored-version": "has dropped a stored version",
    "invalid": "is no longer valid",
    "unexplained": "stays, and no rule explains it",
}
_STATES: dict[str, tuple[str, Role]] = {
    "alive": ("is running", "good"),
    "gone": ("appears to be gone", "bad"),
    "unknown": ("may or may not be running", "cause"),
}


class Span(NamedTuple):
    text: str
    role: Role = ""


Line: TypeAlias = list[Span]


def plain(lines: Iterable[Line]) -> str:
    return "\n".join("".join(printable(span.text) for span in line) for line in lines)


def label(blocker: Blocker) -> str:
    """A few words that follow the name of the blocker's object."""
    if blocker.cause == "finalizer":
        return f"finalizer {blocker.finalizer}"
    if blocker.cause == "node-unreachable":
        return "is not ready" if blocker.object.kind == "Node" else "its Node is gone"
    return _LABELS[blocker.cause]


def explain(diagnosis: Diagnosis) -> list[Line]:
    """One object: the verdict, a tree down to the root causes, and a paragraph for each cause."""
    groups = _by_cause(diagnosis.blockers)
    lines = [[Span(_headline(diagnosis), "headline")]]
    notes = [[Span(note)] for note in diagnosis.notes]
    if [(b.cause, b.object) for b in diagnosis.blockers] == [("not-deleting", diagnosis.object)]:
        return [*lines, *notes, [], *_remedies(groups[0]), *unseen_lines(diagnosis.unseen)]
    lines += _tree(diagnosis.object, groups)
    if diagnosis.deleting and diagnosis.exists and not groups:
        lines.append([Span("Kubernetes' own controllers can take a minute to notice.")])
    for group in groups[:_PARAGRAPHS]:
        lines += [[], *_paragraph(group, titled=len(groups) > 1)]
    if more := len(groups[_PARAGRAPHS:]):
        lines += [
            [],
            [Span(f"`finis why -o json` explains {count(more, 'more cause')}.", "quiet")],
        ]
    return lines + [[]] * bool(notes and groups) + notes + unseen_lines(diagnosis.unseen)


def summarize(diagnoses: Sequence[Diagnosis], unseen: Iterable[Unseen] = ()) -> list[Line]:
    """Many objects: an entry for each root cause, the one that holds up most first."""
    roots: dict[Hashable, dict[Hashable, Blocker]] = {}
    held: dict[Hashable, dict[Ref, Diagnosis]] = {}
    for diagnosis in diagnoses:
        for blocker in diagnosis.blockers:
            cause = cause_of(blocker)
            roots.setdefault(cause, {}).setdefault((blocker.object, blocker.remedies), blocker)
            held.setdefault(cause, {})[diagnosis.object] = diagnosis
    verdict = f"{count(len(diagnoses), 'object')} stuck, with {count(len(roots), 'root cause')}."
    unseen = list(unseen)
    nothing = "Nothing that could be read is stuck." if unseen else "Nothing is stuck."
    lines = [[Span(verdict if diagnoses else nothing, "headline")]]
    for cause in sorted(roots, key=lambda cause: -len(held[cause])):
        group = list(roots[cause].values())
        objects = list(dict.fromkeys(blocker.object for blocker in group))
        lines += [[], [Span(counted(objects), "headline"), Span(f"  {label(group[0])}", "cause")]]
        if len(objects) > 1:
            lines.append(row("which", some_of(objects, _IN_A_ROW)))
        own = set(objects)
        if others := [ref for ref in held[cause] if ref not in own]:
            lines.append(row("holds up", some_of(others, _IN_A_ROW)))
        if ages := [d.age for d in held[cause].values() if d.age is not None]:
            lines.append(row("stuck for", f"{'up to ' * (len(ages) > 1)}{duration(max(ages))}"))
        lines += ([Span("  "), *line] for line in _paragraph(group, titled=False) if line)
    if free := [diagnosis.object for diagnosis in diagnoses if not diagnosis.blockers]:
        lines += [[], [Span("No blocker found for: ", "headline"), Span(some_of(free, _IN_A_ROW))]]
        lines.append([Span("  Kubernetes' own controllers can take a minute to notice a fix.")])
    return lines + unseen_lines([*unseen, *{entry: None for d in diagnoses for entry in d.unseen}])


def _headline(diagnosis: Diagnosis) -> str:
    name, blockers = diagnosis.object, diagnosis.blockers
    if diagnosis.exists is False:
        return f"{name} does not exist."
    if diagnosis.exists is None:
        return f"{name} cannot be read.{' This would hold up its deletion:' * bool(blockers)}"
    if not diagnosis.deleting:
        # An ordered teardown holds a namespace back, and gives it the blockers of its contents.
        others = [b for b in blockers if (b.cause, b.object) != ("not-deleting", name)]
        refused = all(
            b.cause == "admission-webhook" and not (b.path or b.finalizer) for b in others
        )
        outlook = " A delete would be refused." if refused else " This has to go first:"
        return f"{name} is not being deleted.{outlook * bool(others)}"
    states = {_state(blocker) for blocker in blockers if not blocker.passing}
    if not blockers:
        outlook = f"No blocker was found{' in what could be read' * bool(diagnosis.unseen)}."
    elif all(blocker.cause == "unexplained" for blocker in blockers):
        outlook = "That is overdue, and finis cannot tell why."
    elif "gone" in states:
        outlook = "It will not finish by itself."
    elif "unknown" in states:
        outlook = "It waits for a controller that may not be running."
    else:
        outlook = "It waits for a running controller." if states else "It should finish by itself."
    since = "is terminating"
    if diagnosis.age is not None:
        since = f"has been terminating for {duration(diagnosis.age)}"
    return f"{name} {since}. {outlook}"


def _state(blocker: Blocker) -> str:
    """A controller that runs is offered a remedy only if it cannot go on without one."""
    if blocker.owner and not (blocker.owner.state == "alive" and blocker.remedies):
        return blocker.owner.state
    return "gone"


def cause_of(blocker: Blocker) -> Hashable:
    if owner := blocker.owner:
        purposes = tuple(r.purpose for r in blocker.remedies if not r.precaution)
        return blocker.finalizer, owner.manager, owner.state, owner.workload, purposes
    if blocker.object.namespace or blocker.cause in ("in-use", "not-deleting"):
        kind = None if blocker.cause == "ownership-cycle" else blocker.object.kind
        return blocker.cause, kind, blocker.passing
    return blocker.cause, None if blocker.cause == "ownership-cycle" else blocker.object, False


def _by_cause(blockers: Iterable[Blocker]) -> list[list[Blocker]]:
    groups: dict[Hashable, list[Blocker]] = {}
    for blocker in blockers:
        groups.setdefault(cause_of(blocker), []).append(blocker)
    return sorted(groups.values(), key=lambda group: (group[0].passing, -len(group)))


class _Branch(msgspec.Struct):
    labels: list[str] = []
    below: dict[Ref | str, _Branch] = {}

    def reach(self, path: Sequence[Ref | str]) -> _Branch:
        branch = self
        for link in path:
            branch = branch.below.setdefault(link, _Branch())
        return branch

    def rows(self, indent: str = "") -> list[tuple[str, Ref | str, str]]:
        rows = []
        for index, (name, branch) in enumerate(self.below.items(), start=1):
            last = index == len(self.below)
            rows.append((indent + ("└─ " if last else "├─ "), name, ", ".join(branch.labels)))
            rows += branch.rows(indent + ("   " if last else "│  "))
        return rows


def _tree(target: Ref, groups: list[list[Blocker]]) -> list[Line]:
    root = _Branch()
    share = _NAMES if len(groups) < 2 else 3 if len(groups) < 4 else 1
    for group in groups[:_CAUSES_IN_TREE]:
        shown = share if len(group) > share + 1 else len(group)
        for blocker in group[:shown]:
            root.reach([*_links(blocker), blocker.object]).labels.append(label(blocker))
        if hidden := group[shown:]:
            paths = {blocker.path for blocker in hidden}
            above = _links(hidden[0]) if len(paths) == 1 else []
            rest = f"… and {counted([blocker.object for blocker in hidden], 'more ')}"
            root.reach([*above, rest]).labels.append(label(hidden[0]))
    if more := len(groups[_CAUSES_IN_TREE:]):
        root.reach([f"… and {count(more, 'more cause')}"])
    rows = [(stem, printable(str(name)), text, name) for stem, name, text in root.rows()]
    width = min(max((len(stem + name) for stem, name, text, _ in rows if text), default=0), 56)
    lines = []
    for stem, name, text, ref in rows:
        if ref == target and len(rows) == 1:
            lines.append([Span(stem, "quiet"), Span(text, "cause")])
        elif text:
            gap = " " * max(width - len(stem + name) + 3, 3)
            lines.append([Span(stem, "quiet"), Span(name + gap), Span(text, "cause")])
        else:
            lines.append([Span(stem, "quiet"), Span(name)])
    return lines


def _links(blocker: Blocker) -> list[Ref | str]:
    path = blocker.path
    if len(path) <= _LINKS:
        return list(path)
    return [path[0], f"… through {len(path) - 2:,} more", path[-1]]


def _paragraph(group: list[Blocker], *, titled: bool) -> list[Line]:
    first = group[0]
    lines: list[Line] = []
    if owner := first.owner:
        whose = f"The owner of {first.finalizer}" if titled else "The finalizer's owner"
        if owner.manager is None and owner.state == "unknown":
            lines.append([Span(f"{whose} is "), Span("unknown", "cause"), Span(":")])
        else:
            named = f"{whose}, {owner.manager}, " if owner.manager else f"{whose} "
            lines.append([Span(named), Span(*_STATES[owner.state]), Span(":")])
        lines += (row(*fact.split(": ", 1)) for fact in owner.evidence)
        if first.detail != awaits_release(first.finalizer):
            lines.append(row("note", first.detail))
    else:
        details = {blocker.detail: blocker for blocker in group[:2]}
        for text, blocker in details.items():
            lines.append([Span(f"{blocker.object}: ", "headline"), Span(_clipped(text))])
    heard: dict[Said, Ref] = {}
    for blocker in group:
        for said in blocker.said:
            heard.setdefault(said, blocker.object)
    for said, about in list(heard.items())[:3]:
        words = ": ".join(filter(None, (said.reason, _clipped(said.message))))
        source = f"{said.source}, on {about.name}" if group[1:] else said.source
        lines.append([*row("said", words), Span(f" ({source})", "quiet")])
    if first.advice or first.remedies:
        lines += [[]] * bool(owner and not titled) + _remedies(group)
    return lines


def _remedies(group: list[Blocker]) -> list[Line]:
    return remedy_lines(group[0].advice, (r for blocker in group for r in blocker.remedies))


def remedy_lines(advice: str, remedies: Iterable[Remedy]) -> list[Line]:
    lines: list[Line] = []
    alike: dict[tuple[str, str], list[Remedy]] = {}
    for remedy in remedies:
        alike.setdefault((remedy.purpose, remedy.risk), []).append(remedy)
    word = "Fix: "
    for (purpose, risk), offered in sorted(alike.items(), key=lambda it: not it[1][0].precaution):
        if offered[0].precaution:
            lead = Span("First ", "headline")
        else:
            if advice:
                lines.append([Span(word, "headline"), Span(_lower(advice))])
                advice, word = "", "Or "
            lead, word = Span(word, "headline"), "Or "
        lines.append([lead, Span(f"{_lower(purpose)}. "), Span(f"Risk: {_lower(risk)}", "quiet")])
        commands = merge((remedy._command for remedy in offered), _NAMES)
        left = sum(len(c.names[_NAMES:]) for c in commands[:_NAMES])
        left += sum(len(command.names) or 1 for command in commands[_NAMES:])
        for command in commands[:_NAMES]:
            text = command._replace(names=command.names[:_NAMES]).text(for_terminal=True)
            lines.append([Span("  "), Span(text, "command")])
        if left:
            lines.append([Span(f"  # and {left:,} more, which -o json lists", "quiet")])
    return lines + ([[Span(word, "headline"), Span(_lower(advice))]] if advice else [])


def unseen_lines(unseen: Iterable[Unseen]) -> list[Line]:
    reasons = dict(reversed(list(unseen)))
    if not reasons:
        return []
    first = min(reasons)
    return [
        [],
        [Span("Not seen: ", "cause"), Span(some_of(sorted(reasons), _IN_A_ROW))],
        [Span(f"  {first}: {_clipped(reasons[first])}", "quiet")],
    ]


def row(name: str, text: str) -> Line:
    return [Span(f"  {name:<10} ", "quiet"), Span(text)]


def counted(refs: Sequence[Ref], more: str = "") -> str:
    """`Bucket shop/logs`, `400 Buckets`, or `400 objects` of several kinds."""
    if len(refs) == 1:
        return str(refs[0])
    kinds = {ref.kind for ref in refs}
    return count(len(refs), f"{more}{refs[0].kind if len(kinds) == 1 else 'object'}")


def _lower(sentence: str) -> str:
    proper = sentence.startswith(("Kubernetes", "Pod"))
    return sentence if proper else sentence[0].lower() + sentence[1:]


def _clipped(text: str) -> str:
    return text if len(text) <= _MESSAGE else f"{text[:_MESSAGE]}…"
