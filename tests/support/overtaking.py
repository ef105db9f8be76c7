"""Making a DELETE overtake a finalizer, every time."""

import asyncio
import base64
import ssl
import threading
from contextlib import asynccontextmanager, contextmanager

from tests.metacontroller.hooks import Hooks
from tests.support import path_of, until

_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


class Gate:
    """Admission runs after a DELETE has looked for finalizers, so a slow one forces the race."""

    def __init__(self, plane, namespace):
        self._plane, self._namespace = plane, namespace
        self._opened, self._waiting, self._probed = {}, set(), False

    def review(self, call):
        request = call.json["request"]
        self._probed = True
        uid = request["oldObject"]["metadata"]["uid"]
        if not request["dryRun"] and uid in self._opened:
            self._waiting.add(uid)
            self._opened[uid].wait(30)
        return {**call.json, "response": {"uid": request["uid"], "allowed": True}}

    @asynccontextmanager
    async def deleting(self, obj):
        """A DELETE reads the object, which has no finalizer yet, and lands as the block ends."""
        path = path_of(self._plane, obj.to_dict(), self._namespace)

        def in_force():
            return self._probed or not self._plane.request("DELETE", path, {"dryRun": ["All"]})

        await until(in_force)
        opened = self._opened[obj.uid] = threading.Event()
        request = asyncio.create_task(asyncio.to_thread(self._plane.request, "DELETE", path))
        try:
            await until(lambda: obj.uid in self._waiting)
            yield
        finally:
            opened.set()
            await request


@contextmanager
def gate(plane, namespace):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*(plane.directory / f"server.{end}" for end in ("crt", "key")))
    made = Gate(plane, namespace)
    with Hooks(tls) as admission:
        bundle = base64.b64encode(plane.ca_file.read_bytes()).decode()
        anything = {"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"]}
        webhook = {
            "name": "slow.example.com",
            "clientConfig": {**admission.hook("x", made.review)["webhook"], "caBundle": bundle},
            "rules": [{**anything, "operations": ["DELETE"], "scope": "Namespaced"}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Ignore",
            "timeoutSeconds": 30,
        }
        plane.request("POST", _WEBHOOKS, {"metadata": {"name": namespace}, "webhooks": [webhook]})
        try:
            yield made
        finally:
            plane.request("DELETE", f"{_WEBHOOKS}/{namespace}")
