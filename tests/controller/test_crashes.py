"""The README's operator, as a process that is killed while objects come and go."""

import asyncio
import random
from collections import Counter

import finis
from finis.kinds import ConfigMap
from finis.names import OWNER_LABEL
from tests.support import install_crd, start_python, until
from tests.support.pages import blocks

STORAGE = """
import asyncio, os, pathlib

class storage:
    root = pathlib.Path(os.environ["STORAGE"])

    async def ensure(uid, region):
        (storage.root / uid).write_text(region)
        await asyncio.sleep(0.01)
        return f"file://{uid}"

    async def is_emptying(uid):
        await asyncio.sleep(0.01)

    async def remove(uid):
        (storage.root / uid).unlink(missing_ok=True)
"""


async def test_ten_kills_among_300_lives_leak_nothing(own_plane, tmp_path):
    bucket = install_crd(own_plane, "example.com/v1", "Bucket", collected=True)
    root, script = tmp_path / "storage", tmp_path / "operator_file.py"
    root.mkdir()
    script.write_text(STORAGE + blocks("README.md", "python")[0])
    chance, children, lives, held = random.Random(2), Counter(), [], set()

    def start():
        return start_python(script, kubeconfig=own_plane.kubeconfig, env={"STORAGE": root})

    async def life(name, seconds):
        head = {"apiVersion": bucket.api_version, "kind": "Bucket", "metadata": {"name": name}}
        obj = await kube.create({**head, "spec": {"region": "north"}})
        await asyncio.sleep(seconds)

        def note(state):
            if state.finalizers:
                held.add(state.uid)

        await kube.delete_and_wait(obj, timeout=240, on_change=note)

    async def count_children():
        async for change in kube.watch(ConfigMap, selector=OWNER_LABEL):
            if change.type == "ADDED":
                children[change.object.labels[OWNER_LABEL]] += 1

    async with finis.connect(own_plane.kubeconfig) as kube:
        counting = asyncio.create_task(count_children())
        for _ in range(10):
            with start() as operator:
                await until(lambda: "started" in operator.output)
                for _ in range(30):
                    # Some deletes race the finalizer, and some find the operator dead.
                    seconds = chance.choice([0, 0.01, 0.05, 0.3, 1, 2]) * chance.random()
                    lives.append(asyncio.create_task(life(f"b{len(lives)}", seconds)))
                    await asyncio.sleep(chance.random() * 0.02)
                await asyncio.sleep(chance.random() * 0.5)
                operator.kill()
        with start():
            await asyncio.gather(*lives)
        counting.cancel()
        assert not await kube.list(bucket)
        assert not await kube.list(ConfigMap, selector=OWNER_LABEL)
    assert not list(root.iterdir())
    assert len(held) > 30 and set(children.values()) == {1}
