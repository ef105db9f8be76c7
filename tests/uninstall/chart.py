"""A chart with an operator, and a stand-in for that operator's process."""

import json
import subprocess
import threading
from contextlib import contextmanager, suppress

import finis
from finis.cli.root import run
from tests.support import create, get, install_crd, path_of, unique

POD = {"containers": [{"name": "main", "image": "none"}], "restartPolicy": "Never"}
RBAC = "rbac.authorization.k8s.io"


def body(api_version, kind, name, metadata=None, **rest):
    metadata = {"name": name, **(metadata or {})}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **rest}


def workload(kind, name, pod=None, **spec):
    labels = {"app": name}
    template = {
        "metadata": {"labels": labels},
        "spec": {"containers": POD["containers"], **(pod or {})},
    }
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template, **spec}
    return body("apps/v1", kind, name, spec=spec)


def names(refs):
    return sorted(f"{ref['kind']}/{ref['name']}" for ref in refs)


class Release:
    """The release `shop`. Its operator releases Crates, as long as all that it needs is intact."""

    def __init__(self, plane, namespace, helm, folder, capsys):
        self.plane, self.namespace, self.helm_path = plane, namespace, helm
        self.folder, self.capsys = folder, capsys
        self.group = f"{unique('g')}.uninstall.test"
        self.finalizer = f"{self.group}/cleanup"
        self.cleaned = []
        rules = [{"apiGroups": [self.group], "resources": ["crates"], "verbs": ["*"]}]
        self.operator = [
            workload("Deployment", "manager", {"serviceAccountName": "manager"}),
            body("v1", "ServiceAccount", "manager"),
            body(f"{RBAC}/v1", "Role", "manager", rules=rules),
            body(
                f"{RBAC}/v1",
                "RoleBinding",
                "manager",
                roleRef={"apiGroup": RBAC, "kind": "Role", "name": "manager"},
                subjects=[{"kind": "ServiceAccount", "name": "manager", "namespace": namespace}],
            ),
        ]
        install_crd(plane, f"{self.group}/v1", "Crate")
        self.crd = body(
            "apiextensions.k8s.io/v1", "CustomResourceDefinition", f"crates.{self.group}"
        )

    def crate(self, name):
        return body(f"{self.group}/v1", "Crate", name, {"finalizers": [self.finalizer]})

    def install(self, *more, crd_in="crds"):
        crd = {**self.crd, "spec": self.now(self.crd)["spec"]}
        files = {
            "Chart.yaml": [{"apiVersion": "v2", "name": "shop", "version": "1.0.0"}],
            "templates/all.yaml": [*self.operator, *more],
            f"{crd_in}/crd.yaml": [crd],
        }
        for name, documents in files.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text("\n---\n".join(map(json.dumps, documents)))
        self.helm("install", "shop", self.folder, "--take-ownership", "--skip-crds")

    def helm(self, *args):
        command = [self.helm_path, "-n", self.namespace, "--kubeconfig", self.plane.kubeconfig]
        done = subprocess.run([*command, *args], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def is_recorded(self):
        path = f"/api/v1/namespaces/{self.namespace}/secrets?labelSelector=owner%3Dhelm"
        return bool(get(self.plane, path)["items"])

    def add(self, manifest):
        return create(self.plane, manifest, self.namespace)

    def path(self, manifest):
        return path_of(self.plane, manifest, self.namespace)

    def now(self, manifest):
        return get(self.plane, self.path(manifest))

    def is_intact(self, *manifests):
        states = map(self.now, manifests)
        return all(now and "deletionTimestamp" not in now["metadata"] for now in states)

    def uninstall(self, *args, code=0):
        """The JSON, or with other output the text; `said` is standard error."""
        place = ["-n", self.namespace, "--kubeconfig", str(self.plane.kubeconfig)]
        ended = run(["uninstall", "shop", *place, *args])
        out, self.said = self.capsys.readouterr()
        assert ended == code, out + self.said
        return json.loads(out) if out.startswith("{") else out

    def clean_up(self):
        path = self.path(self.crate("any")).rpartition("/")[0]
        for crate in (get(self.plane, path) or {}).get("items", ()):
            metadata = crate["metadata"]
            if "deletionTimestamp" in metadata and self.is_intact(*self.operator):
                self.cleaned.append(metadata["name"])
                self.plane.request("PATCH", self.path(crate), {"metadata": {"finalizers": None}})

    @contextmanager
    def running(self, *chores):
        stop = threading.Event()

        def work():
            while not stop.wait(0.1):
                for chore in chores:
                    with suppress(finis.ApiError):
                        chore()

        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
