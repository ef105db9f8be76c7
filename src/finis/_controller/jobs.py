"""`ctx.job`: one Job at a time for each name, and one success for each input."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from finis._base.builtin import ORPHAN
from finis._base.errors import ApiError, Blocked, Forbidden, InputError
from finis._base.objects import Object
from finis._controller.commit import Commit
from finis._controller.declare import plain_manifest
from finis._controller.errors import JobFailed, Pause
from finis._controller.reasons import not_owned, waiting_for
from finis._controller.rules.children import (
    NAME,
    Child,
    Standing,
    digest,
    made_by,
    may_reference,
    standing,
)
from finis._controller.rules.jobs import (
    Next,
    Run,
    due_at,
    ending,
    has_no_pod,
    is_cleanups,
    job_name,
    next_for,
)
from finis._controller.staged import Place, Staged
from finis._controller.state import State
from finis._controller.subject import Subject
from finis._controller.world import World
from finis.kinds import Event, Job, Pod
from finis.names import JOB_LABEL, JOBS_ANNOTATION

# A cleanup's Job has no owner, so this is all that removes it if its object is deleted by force.
_CLEANUP_JOB_TTL = 7 * 24 * 3600
# Pods and Events are not watched.
_POLL_SECONDS = 2
_PATIENCE_SECONDS = 30


class Jobs:
    def __init__(self, state: State, subject: Subject, world: World, commit: Commit) -> None:
        self._state = state
        self._subject = subject
        self._world = world
        self._commit = commit

    async def run(
        self, name: str, manifest: Mapping[str, Any], every: float | None, staged: Staged
    ) -> None:
        """Return once the Job has succeeded. Raises `Pause` while it runs, and `JobFailed`."""
        obj, world, commit = self._subject.obj, self._world, self._commit
        child, identity = self._declare(name, manifest)
        place = Place.of(child)
        staged.jobs.add(place)
        named = [job for job in world.made(Job) if job.labels.get(JOB_LABEL) == name]
        if outdated := [job for job in named if job.name != child.name]:
            # With their Pods, so that two never run side by side.
            await commit.remove(outdated, foreground=True)
        run = self._runs().get(name)
        if run is None or run.input != identity:
            # Before the Job: the record is what tells a later pass that one may exist.
            where = "" if obj.deleting else f"{child.namespace}/{child.name}"
            await self._record(name, run := Run(identity, place=where))
        job = await world.child(place)
        whose = job and standing(job, obj.uid)
        if job and whose in (Standing.UNOWNED, Standing.FOREIGN):
            raise not_owned(job, obj)
        if job and next_for(run, job, every, time.time()) is Next.RECORD:
            await self._record(name, run := await self._ended(run, job))
        step = next_for(run, job, every, time.time())
        if job and step is Next.REPLACE:
            if whose is Standing.ORPHANED and not job.deleting:
                raise Blocked(f"{job} was orphaned and the next run needs its name: delete it")
            await commit.remove([job], foreground=True)
        if step in (Next.START, Next.REPLACE):
            job, step = await commit.declare(child, staged), Next.RUNNING
            del staged.children[place], staged.unchecked[place]
        if job and step is Next.RUNNING:
            raise await self._waiting(job, run)
        spared = whose is Standing.ORPHANED or ORPHAN in obj.finalizers
        if job and step is Next.TIDY and not spared:
            await commit.delete([job])
        if (due := due_at(run, every)) is not None:
            staged.recheck_within(due - time.time())
        if step is Next.FAILED:
            raise JobFailed(run.message, job)

    async def end_reconciles(self) -> None:
        """Before a cleanup: a Job that still creates could finish after the cleanup has looked."""
        state, obj = self._state, self._subject.obj
        if not (state.controller.reconcile and Job in state.controller.owns):
            return
        if (notes := state.note(obj.uid)).jobs_ended or not (resource := await state.served(Job)):
            return
        labelled = await self._world.labelled(resource, whole=True)
        jobs = [job for job in labelled if not is_cleanups(job, obj)]
        running = [job for job in jobs if ending(job) is None]
        if ours := [job for job in running if made_by(job, state.name, obj.uid)]:
            await self._commit.remove(ours, foreground=True)
        if orphaned := [job for job in running if standing(job, obj.uid) is Standing.ORPHANED]:
            raise Pause(waiting_for(orphaned, "to end, since it was orphaned"), _POLL_SECONDS)
        # A Job can have failed, or have been deleted in the background, while its Pods run on.
        places = {f"{job.namespace}/{job.name}" for job in jobs}
        places |= {run.place for run in self._runs().values() if run.place}
        if pods := await self._running_pods(places):
            raise Pause(waiting_for(pods, "to end"), _POLL_SECONDS)
        notes.jobs_ended = True

    async def _running_pods(self, places: set[str]) -> list[Object]:
        api, pods = self._state.api, []
        for place in sorted(places):
            namespace, _, name = place.partition("/")
            # With RBAC that lacks this, foreground deletion is all that waits for them.
            with suppress(Forbidden):
                resource = await api.resource(Pod)
                pods += await api.list(resource, namespace, selector=f"job-name={name}")
        return [pod for pod in pods if pod.status.get("phase") not in ("Succeeded", "Failed")]

    def _runs(self) -> dict[str, Run]:
        stored = self._state.memos.of(self._subject.obj.uid, JOBS_ANNOTATION)
        return msgspec.convert(stored, dict[str, Run])

    async def _record(self, name: str, run: Run) -> None:
        memos = self._state.memos
        runs = {**memos.of(self._subject.obj.uid, JOBS_ANNOTATION), name: msgspec.to_builtins(run)}
        seen = self._subject.obj
        await memos.change(self._subject, JOBS_ANNOTATION, runs)
        self._subject.require_unchanged(seen)
        await self._state.record(self._subject.obj)

    async def _waiting(self, job: Object, run: Run) -> Pause:
        retry = f", after {run.failures} failed: {run.message}" if run.failures else ""
        if not has_no_pod(job):
            return Pause(f"{job} is running{retry}")
        age = time.time() - job.created.timestamp() if job.created else 0
        why = await self._why_no_pod(job) if age > _POLL_SECONDS else ""
        if why or age > _PATIENCE_SECONDS:
            said = f"{job} has no Pod: {why or 'see its Events'}"
        else:
            said = f"{job} is running{retry}"
        return Pause(said, min(max(age / 2, _POLL_SECONDS), 60))

    async def _why_no_pod(self, job: Object) -> str:
        api, events = self._state.api, []
        with suppress(ApiError):
            fields = f"involvedObject.uid={job.uid},reason=FailedCreate"
            events = await api.list(await api.resource(Event), job.namespace, field_selector=fields)
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        message = latest.get("message", "") if latest else ""
        # Each try names another Pod, which would make a new reason to write every time.
        return re.sub(r'^.*?Error creating: (pods "[^"]*" is forbidden: )?', "", message)

    async def _ended(self, run: Run, job: Object) -> Run:
        failure = ending(job)
        if failure and (last_words := await self._last_words(job)):
            failure += f": {last_words}"
        return msgspec.structs.replace(
            run,
            job=job.uid,
            ended=round(time.time(), 3),
            failures=run.failures + 1 if failure else 0,
            message=(failure or "")[:1000],
        )

    async def _last_words(self, job: Object) -> str:
        """The termination message of the Job's latest Pod that left one."""
        api, selector = self._state.api, f"batch.kubernetes.io/controller-uid={job.uid}"
        pods = []
        with suppress(ApiError):
            pods = await api.list(await api.resource(Pod), job.namespace, selector=selector)
        messages = (
            ((container.get("state") or {}).get("terminated") or {}).get("message", "").strip()
            for pod in sorted(pods, key=lambda pod: str(pod.created), reverse=True)
            for container in pod.status.get("containerStatuses") or ()
        )
        return next(filter(None, messages), "")

    def _declare(self, name: str, given: Mapping[str, Any]) -> tuple[Child, str]:
        obj = self._subject.obj
        cleanup = obj.deleting is not None
        if not NAME.fullmatch(name):
            raise InputError(f"{name!r} is no name for a job: use up to 63 letters, digits and '-'")
        manifest = plain_manifest({"apiVersion": "batch/v1", "kind": "Job", **given})
        if manifest["kind"] != "Job" or not isinstance(manifest.get("spec"), dict):
            raise InputError(f"the job {name!r} needs the manifest of a Job, with a spec")
        identity = digest(obj.uid, self._state.name, name, cleanup, manifest)
        metadata, stated = manifest["metadata"], given.get("metadata") or {}
        namespace = metadata.pop("namespace", None) or obj.namespace
        if namespace is None:
            raise InputError(f"the job {name!r} needs a namespace, since {obj} has none")
        prefix = stated.get("generateName") or stated.get("name") or f"{obj.name[:32]}-{name}"
        metadata["name"] = job_name(re.sub(r"[^a-z0-9]", "-", prefix.lower()), identity)
        metadata["labels"] = {**(metadata.get("labels") or {}), JOB_LABEL: name}
        # A Job that expired before its end was recorded would run again.
        manifest["spec"].pop("ttlSecondsAfterFinished", None)
        if cleanup:
            manifest["spec"]["ttlSecondsAfterFinished"] = _CLEANUP_JOB_TTL
        # Under foreground deletion the garbage collector removes any dependent at once.
        referenced = not cleanup and may_reference(obj, namespace)
        return Child(Job, namespace, metadata["name"], manifest, referenced, once=True), identity
