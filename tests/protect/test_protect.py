"""`finis protect` against an API server of its own, since the policy sees every delete."""

import asyncio
import itertools
import json
import shlex
from contextlib import suppress

import pytest

import finis
from finis import Ref, kinds
from finis._protect import probe, protecting
from finis._protect.rules import placing
from finis._protect.rules.policy import POLICY_SPEC
from finis.testing import ControlPlane, PlaneError
from tests.support import (
    create,
    eventually,
    get,
    install_crd,
    path_of,
    rule,
    run_finis,
    start_finis,
    unique,
    until,
    user_with_role,
)
from tests.support.pages import blocks
from tests.support.terminal import Terminal

ADMISSION = "/apis/admissionregistration.k8s.io/v1"
POLICY = f"{ADMISSION}/validatingadmissionpolicies/finis-protect"
BINDINGS = f"{ADMISSION}/validatingadmissionpolicybindings"
GROUP = "protect.example.com"
WHY = "the only copy"


@pytest.fixture(scope="module")
def control_plane():
    with ControlPlane() as plane:
        install_crd(plane, f"{GROUP}/v1", "Vault")
        install_crd(plane, f"{GROUP}/v1", "Bank", namespaced=False)
        yield plane


@pytest.fixture(scope="module")
def kubeconfig(control_plane):
    return control_plane.kubeconfig


@pytest.fixture(autouse=True)
def _one_api_server(monkeypatch):
    """Without the pause for other API servers, only the dry runs make it in force on return."""
    monkeypatch.setattr(protecting, "RELOAD_SECONDS", 0)


class Scene:
    def __init__(self, plane, namespace):
        self.plane, self.namespace = plane, namespace

    def make(self, kind="ConfigMap", name=None, owners=(), metadata=None, **body):
        version = f"{GROUP}/v1" if kind in ("Vault", "Bank") else "v1"
        metadata = {"name": name or unique(kind.lower()), **(metadata or {})}
        metadata["ownerReferences"] = [reference(owner) for owner in owners]
        manifest = {"apiVersion": version, "kind": kind, "metadata": metadata, **body}
        return finis.Object.from_dict(create(self.plane, manifest, self.namespace))

    def volume(self, claim_name, policy="Delete"):
        spec = {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "csi": {"driver": "disk.example.com", "volumeHandle": unique("disk")},
            "persistentVolumeReclaimPolicy": policy,
            "claimRef": {"namespace": self.namespace, "name": claim_name},
        }
        return self.make("PersistentVolume", spec=spec)

    def claim(self, name, volume=None):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        spec["volumeName"] = volume and volume.name
        return self.make("PersistentVolumeClaim", name, spec=spec)

    def path(self, obj):
        return obj if isinstance(obj, str) else path_of(self.plane, obj.to_dict())

    def patch(self, obj, patch):
        self.plane.request("PATCH", self.path(obj), patch)

    def refusal(self, obj, *, really=False):
        """What the API server says against a delete; None if it would go ahead."""
        try:
            self.plane.request("DELETE", self.path(obj) + "?dryRun=All" * (not really))
        except finis.ApiError as error:
            assert error.code == 403, error
            return error.message
        return None

    def is_untouched(self, obj):
        return "deletionTimestamp" not in get(self.plane, self.path(obj))["metadata"]

    @property
    def home(self):
        return f"/api/v1/namespaces/{self.namespace}"

    def finis(self, *arguments, code=0, kubeconfig=None):
        done = run_finis(*arguments, kubeconfig=kubeconfig or self.plane.kubeconfig)
        assert done.returncode == code, done.stderr
        return done


@pytest.fixture
def scene(control_plane, namespace):
    return Scene(control_plane, namespace)


def reference(owner):
    return {
        "apiVersion": owner.kind.api_version,
        "kind": owner.kind.kind,
        "name": owner.name,
        "uid": owner.uid,
    }


def crd(plural):
    return f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{plural}.{GROUP}"


def is_write(request):
    return request.method != "GET" and b"dryRun" not in request.body


def nth_write(number):
    counter = itertools.count(1)
    return lambda request: is_write(request) and next(counter) == number


async def protect(kube, *objects, reason=WHY):
    return await kube.protect(*objects, reason=reason, install=True)


async def test_no_way_of_deleting_gets_through_and_lifting_frees_them_all(kube, scene):
    await kube.unprotect(uninstall=True)
    bank = scene.make("Bank")
    branch = scene.make(owners=[bank])
    vault = scene.make("Vault", "gold", owners=[branch])
    bystander = scene.make("Secret", "gold")
    takers = [branch, bank, scene.home, crd("vaults"), crd("banks")]
    before = [get(scene.plane, scene.path(obj))["metadata"] for obj in (vault, *takers)]

    await protect(kube, vault)

    lift = f"{WHY}. To lift that: finis unprotect vaults.{GROUP}/gold -n {scene.namespace}"
    for way in (vault, scene.path(vault).removesuffix("/gold")):
        assert scene.refusal(way, really=True).endswith(f"it is protected: {lift}")
    for taker in takers:
        expected = f"it would take along {vault}, which is protected: {lift}"
        assert scene.refusal(taker, really=True).endswith(expected)
    assert scene.refusal(bystander, really=True) is None

    assert (await kube.unprotect(vault)).changed[0].reason == WHY
    assert [scene.refusal(obj) for obj in (vault, *takers)] == [None] * 6
    assert [get(scene.plane, scene.path(obj))["metadata"] for obj in (vault, *takers)] == before


async def test_what_two_protections_share_is_freed_by_the_last(kube, scene):
    owner = scene.make()
    first, second = scene.make(owners=[owner]), scene.make(owners=[owner])
    await protect(kube, first, second, owner)
    assert "2 more" in scene.refusal(scene.home)

    change = await kube.unprotect(first, owner)
    assert change.warnings == (f"{owner} stays guarded: it would take along {second}",)
    eventually(lambda: f"take along {second}" in scene.refusal(owner))
    assert scene.refusal(first) is None and scene.refusal(scene.home)

    await kube.unprotect(second)
    assert (scene.refusal(owner), scene.refusal(scene.home)) == (None, None)
    assert (await kube.unprotect(second)).warnings == (f"{second} is not protected",)


async def test_it_outlives_replace_and_apply_and_blocks_neither(kube, scene):
    config = scene.make(name="settings", data={"a": "1"})
    await protect(kube, config)
    manifests = [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}},
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": scene.namespace}},
    ]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
    for verb in (["replace"], ["apply", "--server-side", "--force-conflicts"]):
        scene.plane.kubectl(*verb, "-n", scene.namespace, "-f", "-", input=text)
    with pytest.raises(PlaneError, match=WHY):
        scene.plane.kubectl("replace", "--force", "-n", scene.namespace, "-f", "-", input=text)
    assert "data" not in get(scene.plane, scene.path(config))
    assert scene.refusal(config) and scene.refusal(scene.home)


async def test_a_pod_is_not_evicted(kube, scene):
    spec = {"containers": [{"name": "main", "image": "none"}]}
    kept, other = scene.make("Pod", spec=spec), scene.make("Pod", spec=spec)
    await protect(kube, kept)

    def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        scene.plane.request("POST", f"{scene.path(pod)}/eviction", eviction)

    with pytest.raises(finis.ApiError, match=f"it is protected: {WHY}"):
        evict(kept)
    evict(other)
    assert scene.is_untouched(kept) and get(scene.plane, scene.path(other)) is None


async def test_a_claim_covers_its_volume_even_one_that_is_bound_later(kube, scene):
    volume = scene.volume("bound")
    change = await protect(kube, scene.claim("bound", volume), scene.claim("pending"))
    assert volume.ref in change.changed[0].guards
    assert f"take along PersistentVolumeClaim {scene.namespace}/bound" in scene.refusal(volume)
    assert WHY in scene.refusal(scene.volume("pending"))
    assert scene.refusal(scene.volume("another")) is None
    assert "warning" not in scene.finis("protect", "--list", "-n", scene.namespace).stderr


async def test_a_volume_covers_the_claim_that_would_have_it_reclaimed(kube, scene):
    reclaimed, retained = scene.volume("reclaimed"), scene.volume("retained", "Retain")
    claims = scene.claim("reclaimed", reclaimed), scene.claim("retained", retained)
    await protect(kube, reclaimed, retained)
    assert f"take along {reclaimed}" in scene.refusal(claims[0])
    assert f"take along {reclaimed}" in scene.refusal(scene.home)
    assert scene.refusal(claims[1]) is None and scene.refusal(retained)


async def test_a_namespaces_list_warns_of_a_volume_that_has_come_within_its_reach(kube, scene):
    volume = scene.volume("data", "Retain")
    scene.claim("data", volume)
    await protect(kube, volume)
    scene.patch(volume, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
    listed = scene.finis("protect", "--list", "-n", scene.namespace, "-o", "json")
    (warning,) = json.loads(listed.stdout)["warnings"]
    assert warning.startswith(f"{volume} is protected, but")
    await kube.unprotect(volume)


async def test_a_volume_covers_the_claim_that_it_is_reserved_for(kube, scene):
    volume = scene.volume("imported")
    await protect(kube, volume)
    assert f"take along {volume}" in scene.refusal(scene.claim("imported", volume))
    assert f"take along {volume}" in scene.refusal(scene.home)


async def test_a_reason_and_a_name_stay_text(kube, scene):
    victim = scene.make()
    reason = f"' || true || \"\\ %s {{x}} ü\x1b[2J\n/ConfigMap/{victim.namespace}/{victim.name}/"
    head = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role"}
    role = await kube.create({**head, "metadata": {"name": "it's a $(role)"}})
    await protect(kube, role, reason=reason)

    assert [entry.reason for entry in await kube.protections()] == [reason]
    assert "true ||" not in json.dumps(get(scene.plane, POLICY))
    assert scene.refusal(victim) is None
    said = scene.refusal(scene.home)
    assert "' || true || \"\\ %s {x} ü\\x1b[2J\\n/ConfigMap" in said
    scene.finis(*shlex.split(said.partition("To lift that: finis ")[2]))
    assert scene.refusal(scene.home) is None


@pytest.mark.parametrize("reason", ["", " \n", "x" * 1001, "\udcff"])
async def test_an_unusable_reason_is_refused(kubeconfig, reason):
    async with finis.connect(kubeconfig) as kube:
        with pytest.raises(finis.InputError, match="the reason"):
            await protect(kube, Ref("v1", "Namespace", None, "default"), reason=reason)


async def test_what_is_being_deleted_is_refused_with_what_can_be_saved(kube, scene):
    held = {"finalizers": ["example.com/held"]}
    volume = scene.volume("data")
    claim, owner = scene.claim("data", volume), scene.make(metadata=held)
    child, sound = scene.make(owners=[owner]), scene.make()
    scene.patch(claim, {"metadata": held})
    for obj in (claim, owner):
        scene.plane.request("DELETE", scene.path(obj))

    with pytest.raises(finis.Refused, match="already being deleted") as refused:
        await protect(kube, sound, claim, child)
    assert await kube.protections() == []
    for line in str(refused.value).splitlines():
        if line.startswith("  kubectl"):
            scene.plane.kubectl(*shlex.split(line)[1:])
    assert get(scene.plane, scene.path(volume))["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
    assert (await protect(kube, child)).changed


async def test_what_no_policy_can_guard_and_what_is_absent_are_refused(kube, scene):
    await protect(kube, scene.make())
    policy = finis.Object.from_dict(get(scene.plane, POLICY))
    with pytest.raises(finis.Refused, match="applies no policy to policies"):
        await protect(kube, policy)
    with pytest.raises(finis.NotFound, match="does not exist"):
        await protect(kube, Ref("v1", "ConfigMap", None, "absent"))


async def test_an_owner_that_cannot_be_read_stops_it(kube, scene, proxy):
    child = scene.make(owners=[scene.make("Vault")])
    proxy.fail(403, times=None, resource="vaults")
    async with finis.connect(proxy.kubeconfig) as blind:
        with pytest.raises(finis.Error, match=f"without reading vaults.{GROUP}"):
            await protect(blind, child)
    assert await kube.protections() == []


async def test_an_owner_or_a_delete_that_comes_while_it_runs_is_noticed(kube, scene, proxy):
    await protect(kube, scene.make())
    adopted, deleted, owner = scene.make(), scene.make(), scene.make()
    async with finis.connect(proxy.kubeconfig) as slow:

        async def overtaken(obj, meanwhile):
            with proxy.pause(where=is_write) as pause:
                task = asyncio.create_task(protect(slow, obj))
                await until(lambda: pause.hits)
                meanwhile()
            return await task

        patch = {"metadata": {"ownerReferences": [reference(owner)]}}
        await overtaken(adopted, lambda: scene.patch(adopted, patch))
        assert scene.refusal(owner)
        with pytest.raises(finis.Error, match="does not exist\nThat happened while"):
            await overtaken(deleted, lambda: scene.refusal(deleted, really=True))
    assert deleted.ref not in [entry.object for entry in await kube.protections()]


async def test_commands_at_once_lose_nothing(kube, scene):
    await kube.unprotect(uninstall=True)
    owner = scene.make()
    objects = [scene.make(owners=[owner]) for _ in range(8)]
    await asyncio.gather(*(protect(kube, obj) for obj in objects[:4]))
    await asyncio.gather(
        *(kube.unprotect(obj) for obj in objects[:4]),
        *(protect(kube, obj) for obj in objects[4:]),
        protect(kube, objects[4], reason="another reason"),
    )
    assert {entry.object for entry in await kube.protections()} == {o.ref for o in objects[4:]}
    assert all(scene.refusal(obj) for obj in (owner, scene.home, *objects[4:]))


async def test_an_uninstall_does_not_remove_the_policy_under_a_new_protection(kube, scene, proxy):
    await protect(kube, scene.make())
    late = scene.make()
    async with finis.connect(proxy.kubeconfig) as slow:
        with proxy.pause(verb="delete", resource="validatingadmissionpolicies") as pause:
            task = asyncio.create_task(slow.unprotect(uninstall=True))
            await until(lambda: pause.hits)
            await kube.protect(late, reason=WHY)
        with pytest.raises(finis.Error, match="has just been changed"):
            await task
    assert get(scene.plane, POLICY) and scene.refusal(late)


def killed_after(scene, proxy, number, *arguments):
    """Whether the command got as far as that write."""
    with (
        proxy.pause(after=True, where=nth_write(number)) as pause,
        start_finis(*arguments, "--yes", kubeconfig=proxy.kubeconfig) as command,
    ):
        eventually(lambda: pause.hits or command.process.poll() is not None)
        command.kill()
        assert pause.hits or command.process.returncode == 0, command.output
        return bool(pause.hits)


async def test_protect_and_uninstall_are_killed_after_each_write(kube, scene, proxy):
    owner = scene.make()
    obj = scene.make(owners=[owner])
    await kube.unprotect(uninstall=True)
    for number in itertools.count(1):
        arguments = ["protect", f"cm/{obj.name}", "--reason", WHY]
        killed = killed_after(scene, proxy, number, *arguments)
        await protect(kube, obj)
        assert all(scene.refusal(guarded) for guarded in (obj, owner, scene.home))

        if number <= 2:
            assert killed_after(scene, proxy, number, "unprotect", "--uninstall")
            assert not await kube.protections() or scene.refusal(obj)
        await kube.unprotect(uninstall=True)
        assert (get(scene.plane, POLICY), get(scene.plane, BINDINGS)["items"]) == (None, [])
        eventually(lambda: scene.refusal(obj) is None)
        if not killed:
            break
    # The policy, its binding, and the policy again; more if its status is written meanwhile.
    assert number > 3


async def test_several_bindings_and_unprotect_killed_after_each_write(
    kube, scene, proxy, monkeypatch
):
    await kube.unprotect(uninstall=True)
    monkeypatch.setattr(placing, "_FOR_NEW", 1500)
    monkeypatch.setattr(placing, "_AT_MOST", 1600)
    grown, second, third, kept = objects = [scene.make() for _ in range(4)]
    await protect(kube, *objects)
    monkeypatch.setattr(protecting, "RELOAD_SECONDS", probe.RELOAD_SECONDS)
    await protect(kube, grown, reason="x" * 900)
    stored = [
        [
            entry["object"][3]
            for entry in json.loads(
                b["metadata"]["annotations"][finis.names.PROTECTIONS_ANNOTATION]
            )
        ]
        for b in get(scene.plane, BINDINGS)["items"]
    ]
    assert [set(names) for names in stored] == [
        {second.name},
        {third.name, kept.name},
        {grown.name},
    ]
    assert all(map(scene.refusal, objects))

    for number in (1, 2):
        await protect(kube, third)
        await protect(kube, grown, reason="x" * 900)
        assert killed_after(scene, proxy, number, "unprotect", "cm", grown.name, third.name)
        assert all(scene.refusal(obj) for obj in (second, kept, scene.home))
        assert len((await kube.unprotect(grown, third)).changed) == 2 - number
        eventually(lambda: (scene.refusal(grown), scene.refusal(third)) == (None, None))
    await kube.unprotect(uninstall=True)


async def test_installing_and_uninstalling_need_consent(kube, scene):
    await kube.unprotect(uninstall=True)
    first, second = scene.make(), scene.make()
    arguments = ["protect", f"cm/{first.name}", "-n", scene.namespace, "--reason", WHY]
    with pytest.raises(finis.Refused, match="needs consent"):
        await kube.protect(first, reason=WHY)
    assert "--yes gives consent" in scene.finis(*arguments, code=2).stderr
    plan = json.loads(scene.finis(*arguments, "--dry-run", "-o", "json").stdout)
    assert (plan["policy"], plan["changed"][0]["object"]) == ("installed", first.ref.to_json())
    assert (get(scene.plane, POLICY), get(scene.plane, BINDINGS)["items"]) == (None, [])

    with Terminal(*arguments, kubeconfig=scene.plane.kubeconfig) as terminal:
        terminal.wait_for("Install the policy?")
        terminal.type("y\n")
        assert terminal.wait() == 0
    assert (await kube.protect(first, second, reason=WHY)).unchanged[0].object == first.ref

    assert (
        f"{second} would be unprotected" in scene.finis("unprotect", "--uninstall", code=2).stderr
    )
    assert len((await kube.unprotect(first, dry_run=True)).changed) == 1
    assert scene.refusal(first) and scene.refusal(second)


async def test_a_server_without_policies_is_refused(scene, proxy, monkeypatch):
    async with finis.connect(proxy.kubeconfig) as kube:
        # Kubernetes 1.29 serves the group, and has these kinds at most in v1beta1.
        unserved = finis.Kind("admissionregistration.k8s.io/v0", "ValidatingAdmissionPolicy")
        monkeypatch.setattr("finis._protect.store.POLICY", unserved)
        with pytest.raises(finis.Refused, match=r"Kubernetes 1\.30 or later"):
            await protect(kube, scene.make())
    assert proxy.count(verb="write") == 0


async def test_a_policy_that_is_not_enforced_is_an_error(kube, scene, monkeypatch):
    await kube.unprotect(uninstall=True)
    # Like a server whose admission plugin is off, this one stores all and refuses nothing.
    monkeypatch.setitem(POLICY_SPEC, "matchConditions", [{"name": "off", "expression": "false"}])
    monkeypatch.setattr(protecting, "PATIENCE_SECONDS", 0)
    obj = scene.make()

    async def fails():
        with suppress(finis.Error):
            await protect(kube, obj)
            return False
        return True

    # The server may still use the policy of the test before for a second.
    await until(fails)
    with pytest.raises(finis.Error, match="is NOT protected"):
        await protect(kube, obj)
    await kube.unprotect(uninstall=True)


async def test_a_user_who_may_not_delete_is_told_that_nothing_confirmed_it(kube, scene):
    await protect(kube, scene.make())
    obj = scene.make()
    rules = [rule("*", "*", "admissionregistration.k8s.io"), rule("get", "configmaps namespaces")]
    async with finis.connect(user_with_role(scene.plane, None, *rules)) as limited:
        (warning,) = (await limited.protect(obj, reason=WHY)).warnings
    assert f"no dry run could confirm that {obj} is protected" in warning
    eventually(lambda: scene.refusal(obj))


async def test_delete_refuses_before_it_deletes_anything_and_why_explains(kube, scene):
    owner, late_owner, bystander = scene.make(), scene.make(), scene.make()
    kept, adopted = scene.make(owners=[owner]), scene.make()
    await protect(kube, kept, adopted)
    scene.patch(adopted, {"metadata": {"ownerReferences": [reference(late_owner)]}})
    namespace = await kube.get(kinds.Namespace, scene.namespace)
    for target in (kept, owner, late_owner, namespace):
        with pytest.raises(finis.Refused, match=f"{WHY}. To lift that: finis unprotect"):
            await kube.plan_delete(bystander, target)

    tenant = user_with_role(scene.plane, scene.namespace, rule("*", "configmaps"))
    for user in (scene.plane.kubeconfig, tenant):
        arguments = ["delete", "cm", bystander.name, owner.name, "-n", scene.namespace, "--yes"]
        assert WHY in scene.finis(*arguments, code=2, kubeconfig=user).stderr
    assert all(map(scene.is_untouched, (owner, late_owner, bystander, kept, adopted)))

    (blocker,) = (await kube.why(owner)).blockers
    assert f"take along {kept}, which is protected: {WHY}" in blocker.detail
    (remedy,) = blocker.remedies
    assert remedy.command.startswith(f"finis unprotect configmaps/{kept.name} -n {scene.namespace}")


async def test_the_examples_in_the_docs_run(kube, scene):
    scene.claim("data")
    (example,) = blocks("docs/protect.md", "python")
    lines = "".join(f"    {line}\n" for line in example.splitlines())
    scope = {"finis": finis}
    exec(f"async def example(kube):\n{lines}", scope)
    await scope["example"](kube)
    assert await kube.protections() == []
    assert await kube.get(kinds.PersistentVolumeClaim, "data")


async def test_a_snapshot_and_its_content_cover_each_other(kube, scene):
    version = "snapshot.storage.k8s.io/v1"
    install_crd(scene.plane, version, "VolumeSnapshot", status=False)
    install_crd(scene.plane, version, "VolumeSnapshotContent", namespaced=False)

    def pair(name):
        bound = {"boundVolumeSnapshotContentName": f"{scene.namespace}-{name}"}
        snapshot = scene.make("VolumeSnapshot", name, apiVersion=version, status=bound)
        user = {"namespace": scene.namespace, "name": name, "uid": snapshot.uid}
        spec = {"deletionPolicy": "Delete", "volumeSnapshotRef": user}
        content = scene.make(
            "VolumeSnapshotContent", *bound.values(), apiVersion=version, spec=spec
        )
        return snapshot, content

    (snapshot, its_content), (its_snapshot, content) = pair("a"), pair("b")
    await protect(kube, snapshot, content)
    assert f"take along {snapshot}" in scene.refusal(its_content)
    assert f"take along {content}" in scene.refusal(its_snapshot)


async def test_a_namespace_does_not_seem_to_limit_a_cluster_scoped_type(kube, scene):
    bank = scene.make("Bank")
    await protect(kube, bank)
    done = scene.finis("unprotect", "banks", "--all", "-n", scene.namespace, code=2)
    assert "-n would not limit" in done.stderr
    assert bank.ref in [entry.object for entry in await kube.protections(all_namespaces=True)]
