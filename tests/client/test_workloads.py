"""Logs, commands, evictions and scaling, through the real API server."""

import asyncio
import dataclasses
import io
import json
import os
import re
import unittest.mock

import pytest

import finis
import finis.sync
from finis.kinds import ConfigMap, Deployment, Pod, PodDisruptionBudget
from tests.client import kubelet
from tests.support import ROOT, rule, until, user_with_role

PAGE = (ROOT / "docs/pods.md").read_text()
SPEC = {"containers": [{"name": name, "image": "example.com/db"} for name in ("proxy", "db")]}


@pytest.fixture
async def start(kube, control_plane):
    async with kubelet.node(control_plane) as node:

        async def start(name="db-0", node=node):
            annotations = {"kubectl.kubernetes.io/default-container": "db"}
            metadata = {"name": name, "annotations": annotations, "labels": {"app": "db"}}
            spec = {**SPEC, "nodeName": node}
            await until(lambda: kube.list(finis.kinds.ServiceAccount))
            await kube.create(
                {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
            )
            ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            return await kube.patch(Pod, name, {"status": ready}, subresource="status")

        yield start


async def test_logs(kube, start):
    pod = await start()
    assert await kube.logs(pod) == '{"container": "db"}\n\ufffd'
    text = await kube.logs(
        "db-0", container="proxy", tail_lines=0, since_seconds=5, previous=True, timestamps=True
    )
    asked = {"tailLines": "0", "sinceSeconds": "5", "previous": "true", "timestamps": "true"}
    assert json.loads(text[:-1]) == {"container": "proxy", **asked}
    with pytest.raises(finis.ApiError, match="container nope is not valid"):
        await kube.logs(pod, container="nope")


async def test_a_command_gets_its_words_and_input(kube, start, kubeconfig):
    pod, words = await start(), ["a b", "", "é&command=x", "+%"]
    done = await kube.exec(pod, ["echo", *words])
    assert (done.returncode, json.loads(done.stdout), done.stderr) == (0, ["db", *words], b"")
    data, file = os.urandom(1 << 20), io.BytesIO()
    assert (await kube.exec(pod, ["cat"], stdin=data, stdout=file)).stdout == b""
    assert file.getvalue() == data

    def blocking():
        with finis.sync.connect(kubeconfig, namespace=kube.namespace) as twin:
            return twin.exec("db-0", ["cat"], stdin="é").stdout.decode()

    assert await asyncio.to_thread(blocking) == "é"


@pytest.mark.parametrize("stdin", ["", "input"])
async def test_a_command_that_fails_never_passes_for_done(kube, start, stdin):
    pod = await start()
    with pytest.raises(finis.ExecFailed, match=r"fail in Pod .*exit code 7") as caught:
        await kube.exec(pod, ["fail", "hunter2"], stdin=stdin)
    assert "hunter2" not in str(caught.value)
    assert (caught.value.returncode, caught.value.stderr) == (7, b"hunter2 is wrong")
    assert (await kube.exec(pod, ["fail"], stdin=stdin, check=False)).returncode == 7
    with pytest.raises(finis.ApiError, match="executable file not found"):
        await kube.exec(pod, ["nope"], stdin=stdin)


async def test_a_command_without_an_end_or_a_start(kube, start, control_plane):
    pod = await start()
    with pytest.raises(finis.Unreachable, match="ended before the command did"):
        await kube.exec(pod, ["vanish"])
    with pytest.raises(finis.Unreachable, match=r"did not end in 0\.3 s"):
        await kube.exec(pod, ["sleep"], timeout=0.3)
    with pytest.raises(finis.ApiError, match="does not have a host"):
        await kube.exec(await start("pending", node=None), ["echo"])
    with pytest.raises(finis.InputError, match="list of words"):
        await kube.exec(pod, "echo hello")
    reader = user_with_role(control_plane, kube.namespace, rule("get", "pods"))
    async with finis.connect(reader) as other:
        with pytest.raises(finis.Forbidden, match="pods/exec"):
            await other.exec(pod, ["echo"])


async def test_a_namesake_is_spared(kube, start):
    old = await start()
    await kube.delete(old, grace_period=0)
    new = await start()
    for call in (kube.logs(old), kube.exec(old, ["echo"])):
        with pytest.raises(finis.NotFound, match="has taken its name"):
            await call
    await kube.evict(old)
    await kube.evict("absent")
    assert not (await kube.refresh(new)).deleting


async def test_without_the_lease_nothing_is_run_or_evicted(kube, start):
    pod = await start()
    fence = unittest.mock.Mock(**{"before_write.side_effect": finis.Refused("too late")})
    fenced = finis.Client(dataclasses.replace(kube._api, observer=fence), kube.namespace)
    for call in (fenced.exec(pod, ["echo"]), fenced.evict(pod)):
        with pytest.raises(finis.Refused):
            await call


async def test_an_eviction_waits_for_its_budget(kube, start):
    pod = await start()
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}}
    head = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "db"}}
    await kube.create({**head, "spec": spec})

    async def has_healthy(number):
        return (await kube.get(PodDisruptionBudget, "db")).status["currentHealthy"] == number

    await until(lambda: has_healthy(1))
    with pytest.raises(finis.Wait, match="db needs 1 healthy pods"):
        await kube.evict(pod)
    await start("db-1")
    await until(lambda: has_healthy(2))
    await kube.evict(pod, dry_run=True)
    assert not (await kube.refresh(pod)).deleting
    await kube.evict(pod, grace_period=70)
    assert (await kube.refresh(pod))["metadata"]["deletionGracePeriodSeconds"] == 70


async def test_scale_and_the_example(kube, start):
    template = {"metadata": {"labels": {"app": "web"}}, "spec": SPEC}
    spec = {"replicas": 0, "selector": {"matchLabels": {"app": "web"}}, "template": template}
    head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}}
    old = await kube.create({**head, "spec": spec})
    await kube.delete(old)
    new = await kube.create({**head, "spec": spec})
    with pytest.raises(finis.Conflict):
        await kube.scale(old, replicas=5)
    await kube.scale(new, replicas=1)
    assert (await kube.refresh(new)).spec["replicas"] == 1
    with pytest.raises(finis.InputError, match="no scale subresource"):
        await kube.scale(ConfigMap, "a", replicas=1)
    with pytest.raises(finis.NotFound):
        await kube.scale(Deployment, "absent", replicas=1)

    pod, scope = await start(), {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], scope)
    await scope["drain"](kube, backup := io.BytesIO())
    assert backup.getvalue() == b"-- shop"
    assert (await kube.refresh(new)).spec["replicas"] == 0
    assert (await kube.refresh(pod)).deleting
