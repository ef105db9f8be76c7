"""The publisher as a Knative Service, behind a webhook that adds Knative's defaults.

FINIS_KNATIVE_CRD may name a file with Knative's own CRD, to use in place of a minimal one.
"""

import base64
import contextlib
import json
import os
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from finis.testing import FaultProxy
from tests.support import create, eventually, get, install_crd, new_namespace
from tests.topic.pubsub import http
from tests.topic.site import Site, conditions

SERVING = "serving.knative.dev/v1"
NAME = "cre-orders-publish"


@pytest.fixture
def site(own_plane, google):
    return Site(own_plane, new_namespace(own_plane), google)


def add_defaults(service, user):
    annotations = service["metadata"].setdefault("annotations", {})
    for name in ("creator", "lastModifier"):
        annotations.setdefault(f"serving.knative.dev/{name}", user)
    service["spec"].setdefault("traffic", [{"latestRevision": True, "percent": 100}])
    pod = service["spec"]["template"]["spec"]
    for field, value in [("timeoutSeconds", 300), ("containerConcurrency", 0)]:
        pod.setdefault(field, value)
    pod.setdefault("enableServiceLinks", False)
    for container in pod["containers"]:
        container.setdefault("name", "user-container")
        container.setdefault("resources", {})
        container.setdefault("readinessProbe", {"successThreshold": 1, "tcpSocket": {"port": 0}})
        for mount in container.get("volumeMounts", []):
            mount["readOnly"] = True


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        add_defaults(service := request["object"], request["userInfo"]["username"])
        patch = [{"op": "add", "path": f"/{f}", "value": service[f]} for f in ("metadata", "spec")]
        review["response"] = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch"}
        review["response"]["patch"] = base64.b64encode(json.dumps(patch).encode()).decode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body := json.dumps(review).encode()))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def webhook(plane):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rule = {"apiGroups": ["serving.knative.dev"], "apiVersions": ["v1"]}
        rule |= {"resources": ["services"], "operations": ["CREATE", "UPDATE"]}
        hook = {"name": "defaults.knative.test", "sideEffects": "None", "rules": [rule]}
        hook["admissionReviewVersions"] = ["v1"]
        hook["clientConfig"] = {
            "url": f"https://127.0.0.1:{server.server_port}",
            "caBundle": base64.b64encode(authority.cert_pem.bytes()).decode(),
        }
        head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "knative"}}
        create(plane, {**head, "kind": "MutatingWebhookConfiguration", "webhooks": [hook]})
        try:
            yield
        finally:
            server.shutdown()


def install_knative(plane):
    if file := os.environ.get("FINIS_KNATIVE_CRD"):
        plane.kubectl("apply", "--server-side", "-f", file)
        eventually(lambda: get(plane, f"/apis/{SERVING}/services"))
    else:
        install_crd(plane, SERVING, "Service")


def test_knative_is_found_and_mirrored_and_a_converged_topic_causes_no_write(site, kubelet, google):
    def report(address=None, **ready):
        status = {"conditions": [{"type": "Ready", **ready}], "address": address}
        site.patch(f"{NAME}/status", {"status": {**status, "url": "http://public.test"}}, "ksvc")

    def causes_no_write():
        """Over five whole passes, once two have gone by for Events to be sent."""
        for passes in (2, 5):
            proxy.forget()
            goal = google.count("GET") + passes
            eventually(lambda goal=goal: google.count("GET") >= goal)
        # By the clock, the process renews its Lease, and drops an object that is no longer young.
        writes = proxy.requests(verb="write", where=lambda r: r.resource != "leases")
        assert [(r.method, r.path) for r in writes if "/finis-topic-young-" not in r.path] == []

    site.secret()
    site.topic("orders")
    with site.controller("--publisher", "knative"):
        site.shows("orders", "PublisherReady", "False", saying="Knative Serving is not installed")
    with (
        webhook(site.plane),
        FaultProxy(site.plane.kubeconfig) as proxy,
        site.controller("--verify-every", "1s", kubeconfig=proxy.kubeconfig),
    ):
        site.ready("orders")
        install_knative(site.plane)
        site.shows("orders", "PublisherReady", "Unknown", "PublisherStatus")
        site.gone(NAME, "deployments")
        site.gone(NAME, "services")
        service = eventually(lambda: site.get(NAME, "ksvc"))
        template = service["spec"]["template"]
        assert template["spec"]["containers"][0]["readinessProbe"]["successThreshold"] == 1
        assert template["metadata"]["labels"] == {
            "pubsub.cloud.run/controller": "cloud-run-events-pubsub-topic-controller",
            "pubsub.cloud.run/topic": "orders",
        }
        assert template["metadata"]["labels"].items() < service["metadata"]["labels"].items()
        with kubelet.serving(template) as url:
            event = {"ce-specversion": "0.3", "ce-source": "/shop", "ce-type": "sold"}
            assert http("POST", url, b"{}", event)[0] == 202

        for status, reason in [("Unknown", "Deploying"), ("False", "RevisionFailed")]:
            report(status=status, reason=reason, message="as Knative says")
            site.shows("orders", "Ready", status, reason, "as Knative says")
        report(status="True")
        site.shows("orders", "Addressable", "False", "emptyHostname")
        report({"url": "http://inside.test:80/"}, status="True")
        topic = site.ready("orders")
        assert topic["status"]["address"] == {
            "url": "http://inside.test:80/",
            "hostname": "inside.test",
        }

        image = "/spec/template/spec/containers/0/image"
        site.patch(NAME, [{"op": "replace", "path": image, "value": "drifted"}], "ksvc")
        eventually(lambda: site.get(NAME, "ksvc")["spec"] == service["spec"])
        causes_no_write()
        assert conditions(site.get("orders")) == conditions(topic)
