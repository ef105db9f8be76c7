"""What the demo does: a delete waits, a stuck one is explained, and a mistaken one is refused."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

from finis._base.errors import Error, Refused
from finis.cli import output
from finis.cli.demo_shell import Job, Shell, heading, narrate, prompt
from finis.testing import ControlPlane
from finis.testing._processes import ProcessGroup

_NAMESPACE = "finis-demo"
_CRD = "crd/buckets.example.com"
_FINALIZER = "example.com/storage"
_BUCKET = "apiVersion: example.com/v1\nkind: Bucket\nmetadata:\n  name: {}\n"
_STORAGE = """\
apiVersion: v1
kind: PersistentVolume
metadata: {name: orders-disk}
spec:
  capacity: {storage: 20Gi}
  accessModes: [ReadWriteOnce]
  persistentVolumeReclaimPolicy: Delete
  csi: {driver: disk.example.com, volumeHandle: disk-1}
  claimRef: {namespace: shop, name: orders}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: orders, namespace: shop}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
  volumeName: orders-disk
"""
_OPERATOR = f"finis run buckets.py -n {_NAMESPACE}"


def play(kubeconfig: Path | None, context: str | None) -> None:
    # Wind down in the same way as on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        plane = None
        if kubeconfig is None:
            output.say(
                ("Starting etcd, kube-apiserver and kube-controller-manager...", "bold cyan")
            )
            plane = stack.enter_context(ControlPlane())
            kubeconfig = plane.kubeconfig
        kubectl = str(plane.binaries / "kubectl") if plane else shutil.which("kubectl")
        if kubectl is None:
            raise Error("the demo needs kubectl on PATH to use a cluster of yours")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="finis-demo-")))
        group = ProcessGroup(folder)
        stack.callback(group.close)
        shell = Shell(folder, _furnish(folder, kubeconfig, Path(kubectl)), group)
        _enter_namespace(shell, context)
        if plane is None:
            stack.callback(_leave_cluster, shell)
            # The operator has to end first, or it would put its finalizer back.
            stack.callback(group.close)

        heading("1. An operator")
        narrate("buckets.py makes a directory and a ConfigMap for each Bucket.")
        shell.run("finis manifests buckets.py --crds | kubectl create -f -")
        shell.ask("kubectl", "wait", _CRD, "--for=condition=Established", "--timeout=120s")
        if plane:
            plane.restart_controller_manager()
        operator = _delete_waits(shell, _provision(shell))
        _stuck_for_good(shell, operator)
        # The policy is the whole cluster's, so the demo installs it on its own plane only.
        if plane:
            _protected_volume(shell)
        heading("Tearing down")
    output.say("Nothing is left. For a control plane that stays: ", ("finis plane up", "bold"))


def _provision(shell: Shell) -> Job:
    operator = shell.start(_OPERATOR)
    _create(shell, operator, "logs", "photos")
    shell.run("kubectl get buckets,configmaps")
    shell.run("ls storage")
    return operator


def _delete_waits(shell: Shell, operator: Job) -> Job:
    heading("2. A delete that waits for the cleanup")
    narrate("What would deleting the Buckets cost? A dry run shows all that goes with them.")
    shell.run("finis delete buckets --all --dry-run")
    narrate("The operator dies, and then someone deletes both Buckets.")
    _kill(operator, signal.SIGKILL)
    delete = shell.start("finis delete buckets --all")
    delete.wait_until(lambda: any("waiting for" in line for line in delete.lines))
    delete.show()
    narrate("The finalizer holds them, so their directories are not forgotten.")
    shell.run("ls storage")
    narrate("The operator comes back and cleans up. Only then does the delete return.")
    operator = shell.start(_OPERATOR)
    operator.wait_until(lambda: delete.process.poll() is not None)
    delete.wait_until(lambda: delete.process.returncode == 0)
    delete.show()
    shell.run("ls storage | wc -l")
    if any((shell.folder / "storage").iterdir()):
        raise Error("the delete returned, but a directory is left")
    return operator


def _stuck_for_good(shell: Shell, operator: Job) -> None:
    heading("3. A delete that is stuck")
    narrate("One more Bucket. This time the operator is stopped, and never comes back.")
    _create(shell, operator, "backups")
    # It gives its Lease up. While that is held, a sweep would refuse to cut its cleanup short.
    _kill(operator, signal.SIGTERM)
    shell.run("kubectl delete bucket backups --wait=false")
    narrate('kubectl says "deleted", but the Bucket is still there. Why?')
    shell.run("finis why bucket/backups")
    narrate("We give up on the cleanup. A sweep removes just that finalizer, and keeps a journal.")
    shell.run(f"finis sweep buckets --finalizer {_FINALIZER} --journal sweep.jsonl --yes")
    shell.run("kubectl get buckets")
    narrate("That has a price: nothing removed the directory. The journal says where it is.")
    shell.run("grep -o 'file://[^\"]*' sweep.jsonl")


def _protected_volume(shell: Shell) -> None:
    heading("4. A delete that nobody meant")
    narrate("The namespace shop keeps its orders on a volume. What would deleting it cost?")
    (shell.folder / "orders.yaml").write_text(_STORAGE)
    shell.run("kubectl create namespace shop")
    shell.run("kubectl create -f orders.yaml")
    bound = "--for=jsonpath={.status.phase}=Bound"
    shell.ask("kubectl", "wait", "pvc/orders", "-n", "shop", bound, "--timeout=120s")
    shell.run("finis delete namespace/shop --dry-run")
    narrate("That must not happen. From now on the API server itself refuses, whoever asks.")
    shell.run("finis protect pvc/orders -n shop --reason 'the only copy of the orders' --yes")
    shell.run("kubectl delete namespace shop", fails=True)
    shell.run("kubectl get pv orders-disk -o custom-columns=NAME:.metadata.name,IS:.status.phase")


def _create(shell: Shell, operator: Job, *names: str) -> None:
    manifest = f"{'-'.join(names)}.yaml"
    (shell.folder / manifest).write_text("---\n".join(map(_BUCKET.format, names)))
    shell.run(f"kubectl create -f {manifest}")
    urls = ("kubectl", "get", "buckets", "-o", "jsonpath={.items[*].status.url}")
    operator.wait_until(lambda: shell.ask(*urls).count("file://") == len(names))


def _kill(operator: Job, number: int) -> None:
    prompt(f"kill -{number:d} {operator.process.pid}")
    operator.process.send_signal(number)
    operator.process.wait()


def _furnish(folder: Path, kubeconfig: Path, kubectl: Path) -> dict[str, str]:
    """Fill the demo's working folder, and return the environment of its commands."""
    (folder / "buckets.py").write_bytes((files("finis") / "_examples/buckets.py").read_bytes())
    (folder / "storage").mkdir()
    (programs := folder / ".bin").mkdir()
    (programs / "finis").symlink_to(Path(sys.argv[0]).absolute())
    (programs / "kubectl").symlink_to(kubectl.absolute())
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(programs), *os.get_exec_path()]),
        # The first file sets the namespace, so that the user's own stays as it is.
        "KUBECONFIG": os.pathsep.join([".context", str(kubeconfig)]),
        "KUBECACHEDIR": str(folder / ".kubectl-cache"),
        "BUCKETS_ROOT": str(folder / "storage"),
    }


def _enter_namespace(shell: Shell, context: str | None) -> None:
    chosen = [] if context is None else [f"--context={context}"]
    view = json.loads(shell.ask("kubectl", "config", "view", "--minify", "-o", "json", *chosen))
    ours = {**view["contexts"][0]["context"], "namespace": _NAMESPACE}
    contexts = [{"name": _NAMESPACE, "context": ours}]
    head = {"apiVersion": "v1", "kind": "Config", "current-context": _NAMESPACE}
    (shell.folder / ".context").write_text(json.dumps({**head, "contexts": contexts}))
    things = (f"namespace/{_NAMESPACE}", _CRD)
    if taken := shell.ask("kubectl", "get", *things, "--ignore-not-found", "-o", "name").split():
        raise Refused(
            f"nothing was changed: the demo would delete {taken[0]}, which exists already"
        )
    shell.ask("kubectl", "create", "namespace", _NAMESPACE)


def _leave_cluster(shell: Shell) -> None:
    if shell.ask("kubectl", "get", _CRD, "--ignore-not-found", "-o", "name"):
        # The operator was killed a moment ago, so by its Lease it still looks alive.
        sweep = ("--finalizer", _FINALIZER, "--journal", ".teardown", "--yes", "--unsafe")
        shell.ask("finis", "sweep", "buckets.example.com", *sweep)
    shell.run(f"finis delete namespace/{_NAMESPACE} {_CRD} --yes")
