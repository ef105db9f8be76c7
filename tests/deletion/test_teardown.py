"""Ordered teardown on a real control plane."""

import threading
from contextlib import contextmanager

import pytest

import finis
from finis.kinds import Namespace
from tests.deletion.scene import (
    HOLD,
    POD,
    Scene,
    config_map,
    deployment,
    gadget,
    manifest,
    names,
    stream,
)
from tests.support import (
    eventually,
    get,
    grant,
    install_crd,
    new_namespace,
    rule,
    start_finis,
    start_python,
    unique,
    user_with_role,
)
from tests.support.terminal import Terminal

RBAC = "rbac.authorization.k8s.io/v1"
OPERATOR = """
import asyncio, pathlib, sys, finis

async def remove(crate, ctx):
    await asyncio.sleep(float(sys.argv[3]))
    pathlib.Path(sys.argv[2], crate.name).touch()
    return finis.DONE

kind = finis.Kind(sys.argv[1], "Crate")
finalizer = finis.Finalizer("crates.test/empty", remove)
finis.run(finis.Controller("crates", kind, finalizers=[finalizer]))
"""


def crd_of(plane, kind):
    name = f"{kind.kind.lower()}s.{kind.group}"
    return get(plane, f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}")


def named_namespace(name):
    return manifest("v1", "Namespace", name)


class Installation:
    """A CRD, an operator with its own account and rights, and three objects that it holds."""

    def __init__(self, plane, folder):
        self.scene = scene = Scene(plane, new_namespace(plane))
        self.kind = install_crd(plane, f"{unique('g')}.finis.test/v1", "Crate")
        self.folder = folder / scene.namespace
        self.folder.mkdir()
        role = unique("crates")
        subject = {"kind": "ServiceAccount", "name": "crates", "namespace": scene.namespace}
        rules = [rule("*", "*", self.kind.group), rule("create patch", "events")]
        binding = {"roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [subject]}
        self.deployment = deployment("crates", account="crates")
        # The server records field managers only for an object that was created with a field.
        self.crates = [manifest(self.kind.api_version, "Crate", n, spec={"n": n}) for n in "abc"]
        self.objects = [
            crd_of(plane, self.kind),
            *map(
                scene.add,
                [
                    manifest("v1", "ServiceAccount", "crates"),
                    manifest(RBAC, "ClusterRole", role, rules=rules),
                    manifest(RBAC, "ClusterRoleBinding", role, **binding),
                    self.deployment,
                    *self.crates,
                ],
            ),
        ]

    @contextmanager
    def running(self, cleanup_seconds=1):
        """In place of a kubelet: the process ends when its Deployment is deleted.

        A cleanup has to take longer than stopping its operator does. Without finis, a busy machine
        can take many seconds to get from the objects to the Deployment.
        """
        scene, done = self.scene, threading.Event()
        account = scene.plane.service_account_kubeconfig("crates", namespace=scene.namespace)
        arguments = ("-c", OPERATOR, self.kind.api_version, self.folder, cleanup_seconds)
        path = f"/apis/apps/v1/namespaces/{scene.namespace}/deployments/crates"

        def kubelet():
            while not done.wait(0.05):
                found = get(scene.plane, path)
                if not found or "deletionTimestamp" in found["metadata"]:
                    return self.operator.process.kill()
            return None

        with start_python(*arguments, kubeconfig=account) as self.operator:
            eventually(lambda: all(scene.now(c)["metadata"].get("finalizers") for c in self.crates))
            thread = threading.Thread(target=kubelet)
            thread.start()
            try:
                yield self
            finally:
                done.set()
                thread.join()

    @property
    def cleaned(self):
        return sorted(path.name for path in self.folder.iterdir())

    def assert_stuck(self):
        """With its operator ended and its finalizers on, nothing can finish the delete."""
        self.operator.wait()
        path = f"/apis/{self.kind.api_version}/namespaces/{self.scene.namespace}/crates"
        left = self.scene.plane.request("GET", path)["items"]
        assert left
        assert self.cleaned == []
        for crate in left:
            assert crate["metadata"]["finalizers"] == ["crates.test/empty"]
            crate_path = f"{path}/{crate['metadata']['name']}"
            self.scene.plane.request("PATCH", crate_path, {"metadata": {"finalizers": None}})


def test_a_manifest_with_its_operator_hangs_under_kubectl(control_plane, tmp_path):
    with Installation(control_plane, tmp_path).running(cleanup_seconds=60) as app:
        control_plane.kubectl("delete", "-f", "-", "--wait=false", input=stream(*app.objects))
        app.assert_stuck()


def test_a_manifest_with_its_operator_finishes(control_plane, tmp_path):
    with Installation(control_plane, tmp_path).running() as app:
        text = stream(*app.objects)
        plan = app.scene.report("-f", "-", "--dry-run", input=text)
        assert [sorted({ref["kind"] for ref in wave}) for wave in plan["waves"]] == [
            ["Crate"],
            ["CustomResourceDefinition", "Deployment"],
            ["ClusterRoleBinding", "ServiceAccount"],
            ["ClusterRole"],
        ]
        assert names(entry["object"] for entry in plan["cleanups"]) == ["a", "b", "c"]
        assert plan["warnings"] == []
        assert all(map(app.scene.is_intact, app.objects))

        assert len(app.scene.report("-f", "-", input=text)["deleted"]) == 8
        assert app.cleaned == ["a", "b", "c"]
        assert crd_of(control_plane, app.kind) is None
        assert len(app.scene.report("-f", "-", input=text)["absent"]) == 8


def test_a_secret_that_only_the_operators_role_names_outlives_its_cleanups(control_plane, tmp_path):
    with Installation(control_plane, tmp_path).running() as app:
        subject = {"kind": "ServiceAccount", "name": "crates"}
        binding = {"roleRef": {"kind": "Role", "name": "login"}, "subjects": [subject]}
        rules = [{**rule("get", "secrets"), "resourceNames": ["login"]}]
        app.scene.add(manifest(RBAC, "Role", "login", rules=rules))
        app.scene.add(manifest(RBAC, "RoleBinding", "login", **binding))
        secrets = [app.scene.add(manifest("v1", "Secret", name)) for name in ("login", "other")]
        plan = app.scene.report("-f", "-", "--dry-run", input=stream(*app.objects, *secrets))
        assert names(plan["waves"][0]) == ["a", "b", "c", "other"]
        assert "login" in names(plan["waves"][1])
        app.scene.report("-f", "-", input=stream(*app.objects))


async def test_a_namespace_with_its_operator(control_plane, kubeconfig, tmp_path):
    """Three at once, since the namespace controller takes its time."""
    with (
        Installation(control_plane, tmp_path).running(cleanup_seconds=60) as by_kubectl,
        Installation(control_plane, tmp_path).running() as by_command,
        Installation(control_plane, tmp_path).running() as by_library,
    ):
        control_plane.kubectl("delete", "namespace", by_kubectl.scene.namespace, "--wait=false")
        target = f"namespace/{by_command.scene.namespace}"
        with start_finis("delete", target, kubeconfig=kubeconfig) as command:
            async with finis.connect(kubeconfig) as kube:
                await kube.delete_and_wait(Namespace, by_library.scene.namespace)
            assert command.wait() == 0
        for app in (by_command, by_library):
            assert app.cleaned == ["a", "b", "c"]
            assert get(control_plane, f"/api/v1/namespaces/{app.scene.namespace}") is None
        by_kubectl.assert_stuck()


def test_a_namespace_that_the_server_protects_keeps_its_contents(control_plane):
    scene = Scene(control_plane, "default")
    held = scene.add(config_map(unique("held"), held=True))
    for extra in ([], ["--dry-run"]):
        done = scene.finis("namespace/default", f"cm/{held['metadata']['name']}", *extra)
        assert (done.returncode, done.stdout) == (1, "")
        assert "may not be deleted" in done.stderr
    assert scene.is_intact(held)
    scene.release(held)


async def test_a_namespaces_own_admin_cannot_empty_it_by_deleting_it(scene):
    held, user = scene.add(config_map("held", held=True)), unique("admin")
    binding = {"roleRef": {"kind": "ClusterRole", "name": "admin"}}
    scene.add(
        manifest(RBAC, "RoleBinding", "a", subjects=[{"kind": "User", "name": user}], **binding)
    )
    grant(scene.plane, user, [rule("get", "pods")], scene.namespace)
    admin = scene.plane.user_kubeconfig(user, namespace=scene.namespace)
    done = scene.finis(f"namespace/{scene.namespace}", kubeconfig=admin)
    assert done.returncode == 1
    assert 'cannot delete resource "namespaces"' in done.stderr
    async with finis.connect(admin) as kube:
        with pytest.raises(finis.Forbidden):
            await kube.delete_and_wait(Namespace, scene.namespace)
    assert scene.is_intact(held)


async def test_a_time_out_leaves_what_the_stuck_object_needs(scene, kube):
    scene.add(gadget("stuck", held=True))
    operator = scene.add(deployment("operator"))
    report = scene.report(f"ns/{scene.namespace}", "--timeout=0.2s", code=3)
    assert report["deleted"] == []
    assert [(d["object"]["name"], d["deleting"]) for d in report["remaining"]] == [
        ("stuck", True),
        (scene.namespace, False),
    ]
    for diagnosis in report["remaining"]:
        assert [(b["object"]["name"], b["finalizer"]) for b in diagnosis["blockers"]] == [
            ("stuck", HOLD)
        ]
    with pytest.raises(finis.Stuck, match=r"Gadget .*/stuck has to go first") as stuck:
        await kube.delete_and_wait(Namespace, scene.namespace, timeout=0)
    assert stuck.value.last.name == stuck.value.diagnosis.object.name == scene.namespace
    assert HOLD in str(stuck.value.diagnosis)
    assert scene.is_intact(operator)
    assert scene.is_intact(named_namespace(scene.namespace))


def test_a_second_run_waits_for_what_a_deleted_object_has_left(scene):
    parent, operator = scene.add(gadget("parent")), scene.add(deployment("operator"))
    child = scene.add(config_map("child", owners=[parent], held=True))
    scene.remove(child)
    scene.remove(parent)
    text = stream(parent, operator)
    report = scene.report("-f", "-", "--timeout=0.2s", input=text, code=3)
    assert [entry["object"]["name"] for entry in report["remaining"]] == ["child", "operator"]
    assert scene.is_intact(operator)
    scene.release(child)
    assert names(scene.report("-f", "-", input=text)["deleted"]) == ["operator"]


def test_a_refused_delete_keeps_its_controller(scene, proxy):
    held, operator = scene.add(gadget("a", held=True)), scene.add(deployment("operator"))
    proxy.fail(403, times=None, verb="delete", resource="gadgets")
    report = scene.report(
        "-f", "-", input=stream(operator, held), kubeconfig=proxy.kubeconfig, code=1
    )
    assert names(entry["object"] for entry in report["failed"]) == ["a"]
    assert names(entry["object"] for entry in report["remaining"]) == ["operator"]
    assert scene.is_intact(operator)


def test_a_claim_that_a_pod_mounts_outlives_the_pod(scene):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}}
    claim = scene.add(manifest("v1", "PersistentVolumeClaim", "c", spec=spec))
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]
    spec = {**POD, "nodeName": "node", "volumes": volumes, "terminationGracePeriodSeconds": 0}
    pod = scene.add(manifest("v1", "Pod", "p", spec=spec, held=True))
    scene.report("pvc/c", "pod/p", "--timeout=0.1s", code=3)
    assert scene.is_intact(claim)
    scene.release(pod)
    assert "c" in names(scene.report("pvc/c", "pod/p")["deleted"])


def test_contents_that_the_user_may_not_delete_are_left_to_their_crd(scene):
    kind = install_crd(scene.plane, f"{unique('g')}.finis.test/v1", "Crate")
    crd = crd_of(scene.plane, kind)
    held = scene.add(manifest(kind.api_version, "Crate", "held", held=True))
    rules = (
        rule("get delete", "customresourcedefinitions", "apiextensions.k8s.io"),
        rule("list", "crates", kind.group),
    )
    user = user_with_role(scene.plane, None, *rules)
    done = scene.finis(f"crd/{crd['metadata']['name']}", "-y", "--timeout=0.1", kubeconfig=user)
    assert done.returncode == 3
    assert f"you may not delete Crate {scene.namespace}/held" in done.stderr
    eventually(lambda: scene.is_deleting(held))
    scene.release(held)


def test_a_crd_asks_before_it_takes_unnamed_objects(scene, kubeconfig):
    kind = install_crd(scene.plane, f"{unique('g')}.finis.test/v1", "Crate")
    crd = crd_of(scene.plane, kind)
    held = scene.add(manifest(kind.api_version, "Crate", "held", held=True))
    plain = scene.add(manifest(kind.api_version, "Crate", "plain"))
    target = f"crd/{crd['metadata']['name']}"

    done = scene.finis(target, "-o", "json")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"Crate {scene.namespace}/plain\n" in done.stderr
    assert f"Crate {scene.namespace}/held  {HOLD}" in done.stderr
    for keys, code in (("n\n", 2), ("\x03", 130)):
        with Terminal("delete", target, kubeconfig=kubeconfig) as terminal:
            terminal.wait_for("[y/N]")
            terminal.type(keys)
            assert terminal.wait() == code
    assert all(map(scene.is_intact, (crd, held, plain)))

    assert scene.finis(target, "--yes", "--timeout=0.1s").returncode == 3
    assert scene.is_deleting(held)
    with Terminal("delete", target, kubeconfig=kubeconfig) as terminal:
        terminal.wait_for("[y/N]")
        scene.release(held)
        terminal.type("y\n")
        assert terminal.wait() == 0
    assert crd_of(scene.plane, kind) is None


def test_it_warns_of_objects_that_lose_their_controller(scene):
    kind = install_crd(scene.plane, f"{unique('g')}.finis.test/v1", "Crate")
    other = Scene(scene.plane, new_namespace(scene.plane))
    other.add(manifest(kind.api_version, "Crate", "by-rights", held=True))
    manager = f"{unique('x')}-operator"
    path = f"/api/v1/namespaces/{other.namespace}/configmaps?fieldManager={manager}"
    scene.plane.request("POST", path, config_map("by-name", held=True))
    other.add(manifest(RBAC, "Role", "r", rules=[rule("patch", "crates", kind.group)]))
    subject = {"kind": "ServiceAccount", "name": "main", "namespace": scene.namespace}
    role = {"kind": "Role", "name": "r"}
    other.add(manifest(RBAC, "RoleBinding", "r", roleRef=role, subjects=[subject]))
    for body in (deployment("main", account="main"), deployment(manager), deployment("web")):
        scene.add(body)

    first, second = scene.report(f"ns/{scene.namespace}", "--dry-run")["warnings"]
    assert f"/main appears to be the controller of Crate {other.namespace}/by-rights," in first
    assert (
        f"/{manager} appears to be the controller of ConfigMap {other.namespace}/by-name," in second
    )
    assert scene.report("deploy/web", "--dry-run")["warnings"] == []


@pytest.mark.alone
def test_it_warns_of_a_webhook_that_loses_its_service(scene):
    scene.add(manifest("v1", "Service", "hook", spec={"ports": [{"port": 443}]}))
    # With no rules, it is never called.
    hook = {
        "name": "hook.finis.test",
        "clientConfig": {"service": {"namespace": scene.namespace, "name": "hook"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    kind = ("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration")
    scene.add(manifest(*kind, name := unique("hook"), webhooks=[hook]))
    (warning,) = scene.report("svc/hook", "--dry-run")["warnings"]
    assert f"{name} is not deleted, but its Service {scene.namespace}/hook is" in warning
