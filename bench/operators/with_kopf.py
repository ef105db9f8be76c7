"""The life-cycle job on kopf, tuned: async handlers, no Events, no peering, no log lines."""

import os
import ssl
from pathlib import Path

import aiohttp
import kopf
from wanted import COLLECTIONS, children

STORE, SERVER, TOKEN = Path(os.environ["STORE"]), os.environ["SERVER"], os.environ["TOKEN"]


@kopf.on.login()
def login(**_):
    return kopf.ConnectionInfo(server=SERVER, token=TOKEN, ca_path=os.environ["CA"])


@kopf.on.startup()
async def start(settings, memo, **_):
    settings.posting.enabled = False
    settings.scanning.disabled = True
    # kopf has no client for children. This one costs less than any Kubernetes library would.
    tls = ssl.create_default_context(cafile=os.environ["CA"])
    memo.http = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=tls, limit=16),
        headers={"Authorization": f"Bearer {TOKEN}"},
    )


@kopf.on.create("bench.finis.test", "v1", "things")
async def make(name, namespace, uid, spec, patch, memo, **_):
    (STORE / uid).write_text(name)
    for child in children(name, uid, spec):
        kopf.append_owner_reference(child)
        url = f"{SERVER}/{COLLECTIONS[child['kind']].format(namespace)}"
        async with memo.http.post(url, json=child) as reply:
            await reply.read()
    patch.status["file"] = uid


@kopf.on.delete("bench.finis.test", "v1", "things")
async def remove(uid, **_):
    (STORE / uid).unlink(missing_ok=True)


kopf.configure(quiet=True)
kopf.run(standalone=True, namespaces=[os.environ["NAMESPACE"]])
