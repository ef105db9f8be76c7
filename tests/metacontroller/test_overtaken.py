"""A DELETE that removes a parent although the server has just confirmed our finalizer."""

import base64
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.metacontroller.hooks import Hooks, Raw
from tests.metacontroller.rig import GROUP, config_map, rule, uid
from tests.support import eventually

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


@pytest.fixture
def overtake(rig, control_plane):
    """Admission runs after a DELETE has looked for finalizers, so a slow one forces the race."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*(control_plane.directory / f"server.{end}" for end in ("crt", "key")))
    admit = threading.Event()

    def review(call):
        admit.wait(30)
        return {**call.json, "response": {"uid": call.json["request"]["uid"], "allowed": True}}

    def in_force(parent):
        rig.delete(parent, "Background&dryRun=All")
        return admission._calls

    def play():
        admit.set()
        with rig.proxy.pause(verb="patch", resource="widgets") as adding:
            parent = rig.parent()
            eventually(lambda: adding.hits and in_force(parent))
            admit.clear()
            admission._calls.clear()
            deleting = pool.submit(rig.delete, parent)
            eventually(lambda: admission._calls)
        eventually(lambda: rig.hooks.calls("sync"))
        admit.set()
        deleting.result()
        assert rig.read(parent) is None
        return parent

    with Hooks(tls) as admission, ThreadPoolExecutor(1) as pool:
        bundle = base64.b64encode(control_plane.ca_file.read_bytes()).decode()
        deletes = {"apiGroups": [GROUP], "apiVersions": ["v1"], "resources": ["widgets"]}
        webhook = {
            "name": f"slow.{GROUP}",
            "clientConfig": {**admission.hook("review", review)["webhook"], "caBundle": bundle},
            "rules": [{**deletes, "operations": ["DELETE"]}],
            "objectSelector": {"matchLabels": rig.mine},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Ignore",
            "timeoutSeconds": 30,
        }
        body = {"metadata": {"name": rig.namespace}, "webhooks": [webhook]}
        control_plane.request("POST", WEBHOOKS, body)
        yield play
        control_plane.request("DELETE", f"{WEBHOOKS}/{rig.namespace}")


@pytest.mark.parametrize("make", ["decorator", "composite"])
def test_it_is_finalized_all_the_same_and_a_namesake_waits(rig, overtake, make):
    getattr(rig, make)(rule("ConfigMap"), sync={}, finalize=Raw(500))
    parent = overtake()
    call = eventually(lambda: rig.hooks.calls("finalize"))[0]
    assert (uid(call.parent), call.json["finalizing"]) == (uid(parent), True)
    assert call.parent["metadata"]["deletionTimestamp"]

    namesake = rig.parent()
    rig.hooks.replies["finalize"], asked = {"finalized": False}, len(rig.hooks.calls("finalize"))
    eventually(lambda: len(rig.hooks.calls("finalize")) > asked + 1)
    assert rig.finalizers(namesake) == []
    rig.hooks.replies["finalize"] = {"finalized": True}
    eventually(lambda: uid(rig.hooks.last("sync").parent) == uid(namesake))


def test_the_children_that_its_cleanup_needs_are_made_and_then_removed(rig, overtake):
    def finalize(call):
        job = call.children["ConfigMap.v1"].get("job", {})
        return {"children": [config_map("job")], "finalized": "done" in job.get("data", {})}

    rig.composite(rule("ConfigMap"), sync={}, finalize=finalize)
    overtake()
    namesake = rig.parent()
    job = rig.wait("ConfigMap", "job")
    assert "ownerReferences" not in job["metadata"]
    rig.patch(job, {"data": {"done": "yes"}})
    eventually(lambda: uid(rig.hooks.last("sync").parent) == uid(namesake))
    assert rig.read(job) is None
