"""Build a stuck deletion on a real control plane, ask why, and carry out the remedies."""

import base64
import json
import os
import ssl
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

import finis.sync
from finis._base.errors import ApiError
from tests.support import (
    create,
    eventually,
    get,
    install_crd,
    new_namespace,
    path_of,
    run_finis,
    unique,
)
from tests.support.command import FINIS

ADMISSION = "admissionregistration.k8s.io/v1"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
# Loopback, and a port that only root could listen on.
NOWHERE = "https://127.0.0.1:1"
OPEN = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}


def stamp(seconds=0):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%S.000000Z")


def owned_by(owner, block=True):
    ref = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "blockOwnerDeletion": block}
    return {**ref, "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"]}


def blocker(obj, cause, finalizer=None):
    meta = obj["metadata"]
    return obj["kind"], meta.get("namespace"), meta["name"], meta["uid"], cause, finalizer


def blockers_of(diagnosis):
    fields = ("kind", "namespace", "name", "uid")
    return [
        (*(found["object"][field] for field in fields), found["cause"], found["finalizer"])
        for found in diagnosis["blockers"]
    ]


class Scene:
    """One namespace, with an API group and a finalizer of its own."""

    def __init__(self, plane):
        self.plane = plane
        self.name = new_namespace(plane, "scene")
        self.namespace = get(plane, f"/api/v1/namespaces/{self.name}")
        self.group = f"{self.name}.example.com"
        self.finalizer = f"{self.group}/cleanup"
        self._over = threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._over.set()

    def make(self, api_version, kind, name, *, meta=None, **body):
        metadata = {"name": name, **(meta or {})}
        manifest = {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}
        return create(self.plane, manifest, self.name)

    def config_map(self, name, **meta):
        return self.make("v1", "ConfigMap", name, meta=meta, data={"key": "value"})

    def held(self, name, **meta):
        return self.config_map(name, finalizers=[self.finalizer], **meta)

    def crd(self, kind):
        install_crd(self.plane, f"{self.group}/v1", kind)
        return get(self.plane, f"{CRDS}/{kind.lower()}s.{self.group}")

    def custom(self, kind, name, **meta):
        return self.make(f"{self.group}/v1", kind, name, meta=meta, spec={"size": 1})

    def path(self, obj):
        return path_of(self.plane, obj)

    def patch(self, obj, patch, subresource="", manager="kubectl-patch"):
        return self.plane.request(
            "PATCH", f"{self.path(obj)}{subresource}?fieldManager={manager}", patch
        )

    def read(self, obj):
        return get(self.plane, self.path(obj))

    def delete(self, obj, policy="Background", **options):
        self.plane.request("DELETE", self.path(obj), {"propagationPolicy": policy, **options})
        return obj

    def await_deleting(self, *objects):
        for obj in objects:
            eventually(lambda o=obj: "deletionTimestamp" in self.read(o)["metadata"])

    def await_age(self, timestamp, seconds):
        then = datetime.fromisoformat(timestamp) + timedelta(seconds=seconds)
        eventually(lambda: datetime.now(UTC) > then)

    def await_gone(self, *objects):
        for obj in objects:
            eventually(lambda o=obj: self.read(o) is None)

    def await_condition(self, obj, type_, status="True"):
        def reached():
            conditions = self.read(obj).get("status", {}).get("conditions", [])
            return any((c["type"], c["status"]) == (type_, status) for c in conditions)

        eventually(reached, f"{type_} to be {status}")

    def node(self, *, ready):
        status = {"type": "Ready", "status": "True" if ready else "Unknown"}
        status |= {"lastHeartbeatTime": stamp(), "lastTransitionTime": stamp()}
        node = self.make("v1", "Node", unique("node"), status={"conditions": [status]})

        def heartbeat():
            while not self._over.wait(5):
                beat = {"conditions": [{**status, "lastHeartbeatTime": stamp()}]}
                self.patch(node, {"status": beat}, "/status")

        if ready:
            threading.Thread(target=heartbeat, daemon=True).start()
        return node

    def pod(self, name, node=None, *, claim=None, grace=1, volumes=(), **meta):
        spec = {
            "containers": [{"name": "main", "image": "example.com/main"}],
            "terminationGracePeriodSeconds": grace,
            "tolerations": [{"operator": "Exists"}],
            "volumes": list(volumes),
        }
        if claim:
            source = {"claimName": claim["metadata"]["name"]}
            spec["volumes"].append({"name": "data", "persistentVolumeClaim": source})
        if node:
            spec["nodeName"] = node["metadata"]["name"]
        return self.make("v1", "Pod", name, meta=meta, spec=spec)

    def storage(self):
        """A volume and the claim that is bound to it."""
        shared = {"accessModes": ["ReadWriteOnce"], "storageClassName": self.name}
        disk = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/mnt/none"}}
        volume = self.make("v1", "PersistentVolume", self.name, spec={**shared, **disk})
        wish = {"volumeName": self.name, "resources": {"requests": {"storage": "1Gi"}}}
        claim = self.make("v1", "PersistentVolumeClaim", "data", spec={**shared, **wish})
        eventually(lambda: self.read(claim)["status"]["phase"] == "Bound")
        return volume, claim

    def deployment(self, name, replicas=1, namespace=None):
        labels = {"app": name}
        template = {"metadata": {"labels": labels}}
        template["spec"] = {"containers": [{"name": "main", "image": "example.com/main"}]}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
        meta = {"namespace": namespace or self.name}
        return self.make("apps/v1", "Deployment", name, meta=meta, spec=spec)

    def pods(self, count):
        def made():
            found = get(self.plane, f"/api/v1/namespaces/{self.name}/pods")["items"]
            return len(found) == count and found

        return [{**pod, "apiVersion": "v1", "kind": "Pod"} for pod in eventually(made)]

    def lease(self, manager, holder, *, renewed, lasts=15):
        spec = {
            "holderIdentity": holder,
            "renewTime": stamp(renewed),
            "leaseDurationSeconds": lasts,
        }
        body = {"metadata": {"name": f"5e1f0a2b.{self.group}"}, "spec": spec}
        path = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
        self.plane.request("POST", f"{path}?fieldManager={manager}", body)

    def webhook(self, resource, operation, *, kind="Validating", group="", client=None, **fields):
        """A webhook that is down, unless `client` says otherwise, for this namespace alone."""
        rule = {"apiGroups": [group], "apiVersions": ["*"], "resources": [resource]}
        hook = {
            "name": f"{unique('check')}.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": client or {"url": f"{NOWHERE}/check"},
            "rules": [{**rule, "operations": [operation]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.name}},
            **fields,
        }
        return self.make(ADMISSION, f"{kind}WebhookConfiguration", unique("hook"), webhooks=[hook])

    def answering(self, response):
        """The clientConfig of a webhook that gives this answer to everything."""

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                review["response"] = {"uid": review.pop("request")["uid"], **response}
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body := json.dumps(review).encode())))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.timeout = 0.5

        def serve():
            with server:
                while not self._over.is_set():
                    server.handle_request()

        threading.Thread(target=serve, daemon=True).start()
        bundle = base64.b64encode(authority.cert_pem.bytes()).decode()
        return {"url": f"https://127.0.0.1:{server.server_port}/", "caBundle": bundle}

    def await_refusal(self, obj, method="PATCH", saying=""):
        """A new webhook takes a moment to come into force."""
        change = {"metadata": {"labels": {"probe": "x"}}} if method == "PATCH" else None

        def refused():
            try:
                self.plane.request(method, f"{self.path(obj)}?dryRun=All", change)
            except ApiError as error:
                return saying in error.message

        eventually(refused, "the write to be refused")

    def break_conversion(self, crd, *, storage="v2"):
        """Add v2, which needs a webhook that is down. What exists stays stored as v1."""
        versions = [
            {"name": name, "served": True, "storage": name == storage, "schema": OPEN}
            for name in ("v1", "v2")
        ]
        webhook = {"conversionReviewVersions": ["v1"], "clientConfig": {"url": NOWHERE}}
        conversion = {"strategy": "Webhook", "webhook": webhook}
        self.patch(crd, {"spec": {"versions": versions, "conversion": conversion}})
        path = f"/apis/{self.group}/v2/{crd['spec']['names']['plural']}?limit=1"

        def broken():
            try:
                self.plane.request("GET", path)
            except ApiError as error:
                return "conversion webhook" in error.message

        eventually(broken, "conversion to fail")
        eventually(
            lambda: get(self.plane, f"/apis/{self.group}")["preferredVersion"]["version"] == "v2"
        )

    def arguments(self, obj):
        """How a user names the object to `finis why`."""
        group = obj["apiVersion"].rpartition("/")[0]
        target = f"{obj['kind']}{'.' + group if group else ''}/{obj['metadata']['name']}"
        return [target, "-n", obj["metadata"].get("namespace", "default")]

    def diagnose(self, obj, kubeconfig=None):
        """What `why` gives, without the cost of a process."""
        kind, meta = finis.Kind(obj["apiVersion"], obj["kind"]), obj["metadata"]
        with finis.sync.connect(kubeconfig or self.plane.kubeconfig) as kube:
            return kube.why(kind, meta["name"], namespace=meta.get("namespace")).to_json()

    def why(self, obj, *options, kubeconfig=None):
        arguments = ("why", *self.arguments(obj), "-o", "json", *options)
        done = run_finis(*arguments, kubeconfig=kubeconfig or self.plane.kubeconfig)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def paste(self, command, shell="sh", **env):
        """Run a remedy in a shell, and consent where it would ask."""
        environment = {**self.plane.environment(), **env}
        environment["PATH"] = f"{FINIS.parent}{os.pathsep}{environment['PATH']}"
        line = f"{command} --yes" if command.startswith("finis sweep") else command
        done = subprocess.run(
            [shell, "-c", line], env=environment, input="", capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stderr}"
