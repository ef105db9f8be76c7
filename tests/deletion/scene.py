"""Objects for the delete tests, made and inspected without finis's client."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support import create, get, install_crd, path_of, run_finis

GROUP = "delete.finis.test"
HOLD = f"{GROUP}/hold"
POD = {"containers": [{"name": "main", "image": "none"}]}


def manifest(api_version, kind, name, *, held=False, owners=(), metadata=None, **rest):
    metadata = {"name": name, **(metadata or {})}
    if held:
        metadata["finalizers"] = [HOLD]
    if owners:
        metadata["ownerReferences"] = [reference(owner) for owner in owners]
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **rest}


def reference(owner):
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    kind = {key: owner[key] for key in ("apiVersion", "kind")}
    return {**kind, **identity, "blockOwnerDeletion": True}


def config_map(name, **options):
    return manifest("v1", "ConfigMap", name, **options)


def gadget(name, **options):
    return manifest(f"{GROUP}/v1", "Gadget", name, **options)


def deployment(name, *, account=None, **options):
    labels = {"app": name}
    pod = {**POD, "serviceAccountName": account} if account else POD
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
    return manifest("apps/v1", "Deployment", name, spec=spec, **options)


def stream(*manifests):
    return "\n".join(map(json.dumps, manifests))


def names(refs):
    return sorted(ref["name"] for ref in refs)


class Scene:
    """One namespace."""

    def __init__(self, plane, namespace):
        self.plane, self.namespace = plane, namespace
        self.Gadget = install_crd(plane, f"{GROUP}/v1", "Gadget")

    def add(self, body):
        return create(self.plane, body, self.namespace)

    def add_all(self, bodies):
        """Objects of one kind."""
        bodies = list(bodies)
        path = path_of(self.plane, bodies[0], self.namespace).rpartition("/")[0]
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda body: self.plane.request("POST", path, body), bodies))

    def now(self, body):
        return get(self.plane, path_of(self.plane, body, self.namespace))

    def is_deleting(self, body):
        return "deletionTimestamp" in (self.now(body) or {"metadata": {}})["metadata"]

    def is_intact(self, body):
        return self.now(body) is not None and not self.is_deleting(body)

    def patch(self, body, **metadata):
        path = path_of(self.plane, body, self.namespace)
        return self.plane.request("PATCH", path, {"metadata": metadata})

    def release(self, body):
        self.patch(body, finalizers=None)

    def remove(self, body, **options):
        self.plane.request("DELETE", path_of(self.plane, body, self.namespace), options)

    def finis(self, *args, kubeconfig=None, **options):
        kubeconfig = kubeconfig or self.plane.kubeconfig
        return run_finis("delete", "-n", self.namespace, *args, kubeconfig=kubeconfig, **options)

    def report(self, *args, code=0, **options):
        """The JSON of a `finis delete` that ends with this exit code."""
        done = self.finis(*args, "-o", "json", **options)
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)
