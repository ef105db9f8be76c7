"""The least asyncio program that does the life-cycle job. It has no cache and no guarantee."""

import asyncio
import json
import os
import ssl
from pathlib import Path

import aiohttp

STORE, SERVER, NAMESPACE = Path(os.environ["STORE"]), os.environ["SERVER"], os.environ["NAMESPACE"]
THINGS = f"{SERVER}/apis/bench.finis.test/v1/namespaces/{NAMESPACE}/things"
MERGE = {"Content-Type": "application/merge-patch+json"}


async def send(http, method, url, body, headers=None):
    async with http.request(method, url, json=body, headers=headers) as reply:
        await reply.read()
        return reply.ok


async def make(http, name, uid):
    held = {"metadata": {"finalizers": ["bench.finis.test/file"]}}
    if not await send(http, "PATCH", f"{THINGS}/{name}", held, MERGE):
        return
    (STORE / uid).write_text(name)
    owner = {"apiVersion": "bench.finis.test/v1", "kind": "Thing", "name": name, "uid": uid}
    child = {"metadata": {"name": name, "ownerReferences": [owner]}, "data": {"file": uid}}
    await send(http, "POST", f"{SERVER}/api/v1/namespaces/{NAMESPACE}/configmaps", child)
    await send(http, "PATCH", f"{THINGS}/{name}/status", {"status": {"file": uid}}, MERGE)


async def remove(http, name, uid):
    (STORE / uid).unlink(missing_ok=True)
    await send(http, "PATCH", f"{THINGS}/{name}", {"metadata": {"finalizers": None}}, MERGE)


async def work(http, queue):
    while True:
        step, name, uid = await queue.get()
        await step(http, name, uid)


async def main():
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=os.environ["CA"]))
    token = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
    queue, since = asyncio.Queue(), "0"
    async with (
        aiohttp.ClientSession(connector=connector, headers=token) as http,
        asyncio.TaskGroup() as tasks,
    ):
        for _ in range(16):
            tasks.create_task(work(http, queue))
        while True:
            query = {"watch": "true", "resourceVersion": since, "timeoutSeconds": "240"}
            async with http.get(THINGS, params=query) as events:
                async for line in events.content:
                    event = json.loads(line)
                    meta = event["object"]["metadata"]
                    since = meta["resourceVersion"]
                    if event["type"] == "ADDED":
                        queue.put_nowait((make, meta["name"], meta["uid"]))
                    elif event["type"] == "MODIFIED" and "deletionTimestamp" in meta:
                        queue.put_nowait((remove, meta["name"], meta["uid"]))


asyncio.run(main())
