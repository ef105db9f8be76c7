"""`ctx.job`. The real Job controller runs; the tests stand in for the kubelet."""

import pytest

import finis
from finis._controller.rules import jobs
from finis.kinds import Job, Namespace, Pod
from tests.controller.rig import controller
from tests.support import until


def job(*args):
    container = {"name": "job", "image": "example.com/job", "args": list(args)}
    template = {"spec": {"restartPolicy": "Never", "containers": [container]}}
    return {"spec": {"backoffLimit": 0, "template": template}}


async def migrating(obj, ctx):
    ctx.job("migrate", job(obj.spec["version"]), every=obj.spec.get("every"))
    ctx.status["version"] = obj.spec["version"]


async def next_pod(rig):
    async def pending():
        pods = await rig.kube.list(Pod)
        return [p for p in pods if p.status["phase"] == "Pending" and not p.deleting]

    (pod,) = await until(pending)
    return pod


async def end(rig, pod, message=None):
    state = {"terminated": {"exitCode": 1 if message else 0, "message": message}}
    container = {"name": "job", "image": "x", "imageID": "", "ready": False, "restartCount": 0}
    status = {
        "phase": "Failed" if message else "Succeeded",
        "containerStatuses": [{**container, "state": state}],
    }
    await rig.kube.patch(Pod, pod.name, {"status": status}, subresource="status")


async def no_jobs(rig):
    async def none():
        return not await rig.kube.list(Job)

    await until(none)


async def test_a_job_runs_once_for_each_input_and_is_removed(rig):
    operator = controller(migrating, owns=[Job])
    async with rig.running(operator):
        widget = await rig.says(await rig.make(spec={"version": "1"}), "Waiting", "is running")
        await end(rig, await next_pod(rig))
        await rig.when(widget, lambda o: o.status.get("version") == "1")
        await no_jobs(rig)
    async with rig.running(operator):
        await rig.settled()
        assert not await rig.kube.list(Job)
        await rig.kube.patch(widget, {"spec": {"version": "2"}})
        pod = await rig.kube.add_finalizer(await next_pod(rig), "example.com/slow")
        await rig.kube.patch(widget, {"spec": {"version": "3"}})
        await rig.says(widget, "Waiting", "to go")
        assert [j.name for j in await rig.kube.list(Job)] == [pod.controller.name]
        await rig.kube.remove_finalizer(pod, "example.com/slow")
        assert (await next_pod(rig)).spec["containers"][0]["args"] == ["3"]


async def test_a_job_cannot_expire_before_its_success_is_recorded(rig):
    def reconcile(obj, ctx):
        ctx.job("migrate", {"spec": job()["spec"] | {"ttlSecondsAfterFinished": 0}})
        ctx.status["migrated"] = True

    async with rig.running(controller(reconcile, owns=[Job])):
        widget = await rig.make()
        pod = await next_pod(rig)
    (started,) = await rig.kube.list(Job)
    assert "ttlSecondsAfterFinished" not in started.spec
    await end(rig, pod)
    async with rig.running(controller(reconcile, owns=[Job])):
        await rig.when(widget, lambda o: o.status.get("migrated"))


async def test_a_failed_job_says_why_and_is_retried(rig, monkeypatch):
    monkeypatch.setattr(jobs, "_FIRST_RETRY", 600)
    async with rig.running(controller(migrating, owns=[Job])):
        widget = await rig.make(spec={"version": "1"})
        first = await next_pod(rig)
        await end(rig, first, "no such table")
        await rig.says(widget, "JobFailed", "[BackoffLimitExceeded]")
        await rig.says(widget, "JobFailed", "no such table")
        monkeypatch.setattr(jobs, "_FIRST_RETRY", 0)
        await rig.poke(widget)
        second = await next_pod(rig)
        assert second.controller.name == first.controller.name
        await rig.says(widget, "Waiting", "no such table")
        await end(rig, second)
        await rig.when(widget, lambda o: o.status == {"version": "1", "observedGeneration": 1})


async def test_every_runs_it_again(rig):
    async with rig.running(controller(migrating, owns=[Job])):
        await rig.make(spec={"version": "1", "every": 0.5})
        first = await next_pod(rig)
        await end(rig, first)
        assert (await next_pod(rig)).controller.uid != first.controller.uid


async def backing_up(obj, ctx):
    ctx.drain(Job)
    try:
        ctx.job("backup", job("backup"))
    except finis.JobFailed:
        ctx.event("GaveUp", "no backup")
    return finis.DONE


@pytest.mark.parametrize("message", [None, "failed, and the cleanup gives up"])
async def test_a_cleanups_job_survives_foreground_deletion(rig, collector, message):
    async with rig.running(controller(migrating, backing_up, owns=[Job])):
        widget = await rig.make(spec={"version": "1"})
        migration = await next_pod(rig)
        await rig.kube.delete(widget, cascade="foreground")
        await rig.gone(migration)
        await rig.when(widget, lambda o: "foregroundDeletion" not in o.finalizers)
        backup = await next_pod(rig)
        (started,) = await rig.kube.list(Job)
        assert not started.owners and backup.spec["containers"][0]["args"] == ["backup"]
        await end(rig, backup, message)
        await rig.gone(widget)
        assert not await rig.kube.list(Job)


async def test_a_job_in_a_terminating_namespace_says_so(rig):
    async with rig.running(controller(None, backing_up, owns=[Job])):
        widget = await rig.held(await rig.make())
        await rig.kube.delete(Namespace, rig.namespace)
        await rig.kube.delete(widget)
        await rig.says(widget, "NamespaceTerminating", rig.namespace)
    await rig.kube.remove_finalizer(await rig.kube.refresh(widget), *widget.finalizers)


async def test_under_the_orphan_finalizer_a_finished_job_stays(rig):
    async with rig.running(controller(migrating, owns=[Job])):
        widget = await rig.make(spec={"version": "1"}, finalizers=["orphan"])
        await end(rig, await next_pod(rig))
        await rig.when(widget, lambda o: o.status.get("observedGeneration"))
        await rig.kube.patch(widget, {"spec": {"version": "2"}})
        await rig.says(widget, "Waiting", "orphan")
    assert not rig.sent(verb="delete")
