"""What `ctx.job` does next, from the Job and from the record of how the last one ended.

The record lives on the object, because a finished Job is removed and must still not run again.
"""

from __future__ import annotations

from enum import Enum, auto

import msgspec

from finis._base.objects import Object
from finis._controller.rules.conditions import find_condition
from finis.names import CLEANUP_ANNOTATION, OWNER_ANNOTATION

_FIRST_RETRY = 5
_SLOWEST_RETRY = 300


class Run(msgspec.Struct, frozen=True, omit_defaults=True):
    """The latest Job for one input."""

    input: str
    # The UID of the Job that ended last, and when, in seconds since 1970.
    job: str = ""
    ended: float = 0
    # Failures in a row, and what the last one said.
    failures: int = 0
    message: str = ""
    # A reconcile's Job as `namespace/name`, by which its Pods are found after it has gone.
    place: str = ""


class Next(Enum):
    START = auto()
    RUNNING = auto()
    RECORD = auto()
    FAILED = auto()
    # It succeeded and that is recorded: remove it.
    TIDY = auto()
    DONE = auto()
    # The next one is due, and needs this one's name.
    REPLACE = auto()


def next_for(run: Run, job: Object | None, every: float | None, now: float) -> Next:
    if job and job.uid != run.job:
        return Next.RUNNING if ending(job) is None else Next.RECORD
    due = due_at(run, every)
    if due is not None and now >= due:
        return Next.REPLACE if job else Next.START
    if run.failures:
        # The failed Job stays until its retry, for whoever wants its logs.
        return Next.FAILED
    return Next.TIDY if job and not job.deleting else Next.DONE


def due_at(run: Run, every: float | None) -> float | None:
    """When the next Job should start; None for never."""
    if not run.job:
        return 0
    if run.failures:
        return run.ended + min(_SLOWEST_RETRY, _FIRST_RETRY * 2.0 ** min(run.failures - 1, 16))
    return None if every is None else run.ended + every


def ending(job: Object) -> str | None:
    """None while it runs, "" for success, else what the failure says."""
    complete, failed = (find_condition(job.status, t) or {} for t in ("Complete", "Failed"))
    if complete.get("status") == "True":
        return ""
    if failed.get("status") == "True":
        return f"[{failed.get('reason') or 'Failed'}] {failed.get('message', '')}".rstrip()
    return None


def has_no_pod(job: Object) -> bool:
    counts = ("active", "succeeded", "failed", "terminating")
    return not (job.spec.get("suspend") or any(job.status.get(count) for count in counts))


def is_cleanups(job: Object, parent: Object) -> bool:
    """Whether a cleanup started it, and not a reconcile."""
    if CLEANUP_ANNOTATION in job.annotations:
        return True
    # The first release left no mark but this: no owner, and no older than the deletion.
    late = job.created and parent.deleting and job.created >= parent.deleting
    return bool(late and not job.owners and OWNER_ANNOTATION in job.annotations)


def job_name(prefix: str, input_digest: str) -> str:
    """At most 63 characters, since the Job's Pods carry it in a label."""
    return f"{prefix[:52].rstrip('-.')}-{input_digest[:10]}"
