"""The least asyncio program that does the life-cycle job. It has no cache and no guarantee.

With the argument `watching`, it also watches its children and repairs them, as finis must.
"""

import asyncio
import json
import os
import ssl
import sys
from pathlib import Path

import aiohttp
from wanted import COLLECTIONS, KINDS, children

STORE, SERVER, NAMESPACE = Path(os.environ["STORE"]), os.environ["SERVER"], os.environ["NAMESPACE"]
THINGS = f"{SERVER}/apis/bench.finis.test/v1/namespaces/{NAMESPACE}/things"
MERGE = {"Content-Type": "application/merge-patch+json"}
WATCHING = sys.argv[1:] == ["watching"]
# By kind and name, while their Thing lives.
WANTED = {}


async def send(http, method, url, body, headers=None):
    async with http.request(method, url, json=body, headers=headers) as reply:
        await reply.read()
        return reply.ok


def collection(kind):
    return f"{SERVER}/{COLLECTIONS[kind].format(NAMESPACE)}"


async def make(http, name, uid, spec):
    held = {"metadata": {"finalizers": ["bench.finis.test/file"]}}
    if not await send(http, "PATCH", f"{THINGS}/{name}", held, MERGE):
        return
    (STORE / uid).write_text(name)
    owner = {"apiVersion": "bench.finis.test/v1", "kind": "Thing", "name": name, "uid": uid}
    for child in children(name, uid, spec):
        child["metadata"]["ownerReferences"] = [owner]
        if WATCHING:
            child["metadata"]["labels"] = {"made-by": "floor"}
            WANTED[child["kind"], name] = child
        await send(http, "POST", collection(child["kind"]), child)
    await send(http, "PATCH", f"{THINGS}/{name}/status", {"status": {"file": uid}}, MERGE)


async def remove(http, name, uid):
    (STORE / uid).unlink(missing_ok=True)
    for kind in KINDS if WATCHING else ():
        WANTED.pop((kind, name), None)
    await send(http, "PATCH", f"{THINGS}/{name}", {"metadata": {"finalizers": None}}, MERGE)


async def work(http, queue):
    while True:
        step, *arguments = await queue.get()
        await step(http, *arguments)


async def watch(http, url, **narrowed):
    since = "0"
    while True:
        query = {"watch": "true", "resourceVersion": since, "timeoutSeconds": "240", **narrowed}
        async with http.get(url, params=query) as events:
            async for line in events.content:
                event = json.loads(line)
                since = event["object"]["metadata"]["resourceVersion"]
                yield event["type"], event["object"]


def within(wanted, live):
    if isinstance(wanted, dict):
        return isinstance(live, dict) and all(within(wanted[k], live.get(k)) for k in wanted)
    if isinstance(wanted, list):
        return len(wanted) == len(live or ()) and all(map(within, wanted, live))
    return wanted == live


async def repair(http, queue, kind):
    async for happened, child in watch(http, collection(kind), labelSelector="made-by=floor"):
        name = child["metadata"]["name"]
        wanted = WANTED.get((kind, name))
        if wanted and happened == "DELETED":
            queue.put_nowait((send, "POST", collection(kind), wanted))
        elif wanted and not within(wanted, child):
            queue.put_nowait((send, "PATCH", f"{collection(kind)}/{name}", wanted, MERGE))


async def main():
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=os.environ["CA"]))
    token = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
    queue = asyncio.Queue()
    async with (
        aiohttp.ClientSession(connector=connector, headers=token) as http,
        asyncio.TaskGroup() as tasks,
    ):
        for _ in range(16):
            tasks.create_task(work(http, queue))
        for kind in KINDS if WATCHING else ():
            tasks.create_task(repair(http, queue, kind))
        async for happened, thing in watch(http, THINGS):
            meta = thing["metadata"]
            if happened == "ADDED":
                queue.put_nowait((make, meta["name"], meta["uid"], thing["spec"]))
            elif happened == "MODIFIED" and "deletionTimestamp" in meta:
                queue.put_nowait((remove, meta["name"], meta["uid"]))


asyncio.run(main())
