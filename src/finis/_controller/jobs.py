"""`ctx.job`: one Job at a time for each name, and one success for each input."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from finis._base.builtin import ORPHAN
from finis._base.errors import Blocked, InputError
from finis._base.objects import Object
from finis._controller.declare import plain_manifest
from finis._controller.errors import JobFailed
from finis._controller.needs import Create, Delete, Pause, Place, Record, RecordJob, Staged, World
from finis._controller.reasons import not_owned, waiting_for
from finis._controller.rules.children import NAME, Child, Standing, digest, may_reference, standing
from finis._controller.rules.jobs import Next, Run, due_at, job_name, next_for
from finis._controller.rules.records import read_record
from finis.kinds import Job
from finis.names import JOB_LABEL, JOBS_ANNOTATION

# A cleanup's Job has no owner, so this is all that removes it if its object is deleted by force.
_CLEANUP_JOB_TTL = 7 * 24 * 3600


@dataclass(frozen=True, slots=True)
class Jobs:
    controller: str
    obj: Object
    world: World
    staged: Staged
    recheck: Callable[[float], None]

    def run(
        self, name: str, manifest: Mapping[str, Any], every: float | None, *, cleanup: bool
    ) -> None:
        child, identity = self._declare(name, manifest, cleanup)
        place = Place(Job, child.namespace, child.name)
        self.staged.jobs.add(place)
        named = [job for job in self.world.made(Job) if job.labels.get(JOB_LABEL) == name]
        if outdated := [job for job in named if job.name != child.name]:
            _make_way(outdated)
        stored = read_record(self.obj, JOBS_ANNOTATION + self.controller).get(name)
        run = msgspec.convert(stored, Run | None)
        if run is None or run.input != identity:
            # Before the Job: the record is what tells a later pass that one may exist.
            raise record_run(self.controller, name, Run(identity))
        job = self.world.child(place)
        whose = job and standing(job, self.obj.uid)
        if job and whose in (Standing.UNOWNED, Standing.FOREIGN):
            raise not_owned(job, self.obj)
        now = time.time()
        step = next_for(run, job, every, now)
        if step is Next.START:
            raise Create(child)
        if step is Next.RUNNING:
            retry = f", after {run.failures} failed: {run.message}" if run.failures else ""
            raise Pause(f"{job} is running{retry}")
        if job and step is Next.RECORD:
            raise RecordJob(name, run, job)
        if job and step is Next.REPLACE:
            if whose is Standing.ORPHANED and not job.deleting:
                raise Blocked(f"{job} was orphaned and the next run needs its name: delete it")
            _make_way([job])
        spared = whose is Standing.ORPHANED or ORPHAN in self.obj.finalizers
        if job and step is Next.TIDY and not spared:
            raise Delete([job], foreground=False)
        if (due := due_at(run, every)) is not None:
            self.recheck(due - now)
        if step is Next.FAILED:
            raise JobFailed(run.message, job)

    def _declare(self, name: str, given: Mapping[str, Any], cleanup: bool) -> tuple[Child, str]:
        if not NAME.fullmatch(name):
            raise InputError(f"{name!r} is no name for a job: use up to 63 letters, digits and '-'")
        manifest = plain_manifest({"apiVersion": "batch/v1", "kind": "Job", **given})
        if manifest["kind"] != "Job" or not isinstance(manifest.get("spec"), dict):
            raise InputError(f"the job {name!r} needs the manifest of a Job, with a spec")
        identity = digest(self.obj.uid, self.controller, name, cleanup, manifest)
        metadata, stated = manifest["metadata"], given.get("metadata") or {}
        namespace = metadata.pop("namespace", None) or self.obj.namespace
        if namespace is None:
            raise InputError(f"the job {name!r} needs a namespace, since {self.obj} has none")
        prefix = stated.get("generateName") or stated.get("name") or f"{self.obj.name[:32]}-{name}"
        metadata["name"] = job_name(re.sub(r"[^a-z0-9]", "-", prefix.lower()), identity)
        metadata["labels"] = {**(metadata.get("labels") or {}), JOB_LABEL: name}
        if cleanup:
            manifest["spec"].setdefault("ttlSecondsAfterFinished", _CLEANUP_JOB_TTL)
        # Under foreground deletion the garbage collector removes any dependent at once.
        referenced = not cleanup and may_reference(self.obj, namespace)
        return Child(Job, namespace, metadata["name"], manifest, referenced, once=True), identity


def record_run(controller: str, name: str, run: Run) -> Record:
    entry = msgspec.to_builtins(run)
    return Record(JOBS_ANNOTATION + controller, lambda stored: {**stored, name: entry})


def _make_way(jobs: list[Object]) -> NoReturn:
    """End these Jobs and their Pods, so that two never run side by side."""
    if alive := [job for job in jobs if not job.deleting]:
        raise Delete(alive, foreground=True)
    raise Pause(waiting_for(jobs))
