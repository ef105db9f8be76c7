"""What one object waits for: causes that end there, and other objects to follow."""

from __future__ import annotations

from typing import NamedTuple

from finis._base.objects import Object
from finis._diagnosis.result import Blocker


class Refusal(NamedTuple):
    """A write to `subject` that a webhook or a policy rejects.

    `hook` is the webhook within the blocker's configuration, or empty for a policy. The remedy is
    left for later, when all that the same configuration holds up is known.
    """

    blocker: Blocker
    subject: Object
    operation: str
    hook: str
    dead: bool
    # Whether it fails the write whoever makes it, as one that is down does.
    binds_all: bool = False


class Step(NamedTuple):
    """A blocker's `path` starts after the object whose step this is.

    It is known to wait for its `links`, and appears to wait for its `leads`. `volumes` are
    destroyed once it goes on.
    """

    blockers: tuple[Blocker, ...] = ()
    links: tuple[Object, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    notes: tuple[str, ...] = ()
    leads: tuple[Object, ...] = ()
    volumes: tuple[Object, ...] = ()

    @property
    def waits(self) -> bool:
        return bool(self.blockers or self.links or self.refusals or self.leads)


def combine(*steps: Step) -> Step:
    if len(steps) == 1:
        return steps[0]
    return Step(
        tuple(blocker for step in steps for blocker in step.blockers),
        tuple(link for step in steps for link in step.links),
        tuple(refusal for step in steps for refusal in step.refusals),
        tuple(note for step in steps for note in step.notes),
        tuple(lead for step in steps for lead in step.leads),
        tuple(volume for step in steps for volume in step.volumes),
    )
