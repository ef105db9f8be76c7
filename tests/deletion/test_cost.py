"""The cost of a delete, consent, and what is looked at before anything is called gone."""

import asyncio
import json
from contextlib import suppress

import pytest

import finis
from finis._deletion.plan import make_plan
from finis._deletion.rules.options import Options
from finis._deletion.teardown import Teardown
from finis.kinds import ConfigMap, Namespace, PersistentVolumeClaim
from tests.deletion.scene import (
    GROUP,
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
    ROOT,
    eventually,
    install_crd,
    new_namespace,
    path_of,
    rule,
    start_finis,
    unique,
    until,
    user_with_role,
)
from tests.support.terminal import Terminal

KEEP = {"annotations": {"helm.sh/resource-policy": "keep"}}


def effects(impact):
    return sorted((entry["object"]["name"], entry["effect"]) for entry in impact)


def bound_claim(scene, **metadata):
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    spec = {
        **size,
        "capacity": {"storage": "1Gi"},
        "csi": {"driver": GROUP, "volumeHandle": "one"},
        "claimRef": {"namespace": scene.namespace, "name": "data"},
        "persistentVolumeReclaimPolicy": "Delete",
    }
    name = f"{scene.namespace}-disk"
    volume = scene.add(manifest("v1", "PersistentVolume", name, spec=spec, metadata=metadata))
    spec = {**size, "volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
    return scene.add(manifest("v1", "PersistentVolumeClaim", "data", spec=spec)), volume


def is_released(scene, held):
    """The server goes on calling a webhook for a moment after its configuration has gone."""
    with suppress(finis.ApiError):
        scene.release(held)
    return scene.now(held) is None


def allow(scene, account, *rules):
    version, name = "rbac.authorization.k8s.io/v1", unique(account)
    subject = {"kind": "ServiceAccount", "name": account, "namespace": scene.namespace}
    binding = {"roleRef": {"kind": "ClusterRole", "name": name}, "subjects": [subject]}
    return [
        scene.add(manifest(version, "ClusterRole", name, rules=list(rules))),
        scene.add(manifest(version, "ClusterRoleBinding", name, **binding)),
    ]


async def test_the_cost_of_a_namespace_is_shown_asked_about_and_can_be_refused(scene, kube):
    claim, volume = bound_claim(scene)
    spec = {"type": "LoadBalancer", "ports": [{"port": 443}]}
    scene.add(manifest("v1", "Service", "front-door", spec=spec))
    target = f"namespace/{scene.namespace}"

    shown = scene.finis(target, "--dry-run").stdout.replace(scene.namespace, "shop")
    documented = (ROOT / "docs/delete.md").read_text().partition("shop --dry-run\n")[2]
    assert shown == documented.partition("```")[0]
    plan = await kube.plan_delete(await kube.get(Namespace, scene.namespace))
    (data,) = (entry for entry in plan.impact if entry.effect == "data")
    assert (data.object.name, data.via.name) == (volume["metadata"]["name"], "data")
    assert not plan.needs_consent

    done = scene.finis(target, "--yes", "--refuse=address,outside")
    assert done.returncode == 2
    assert "front-door" in done.stderr
    with pytest.raises(finis.Refused, match="-disk"):
        await kube.delete_and_wait(Namespace, scene.namespace, refuse=["data"])
    for args, question in (([target], "Destroy the data"), (["pvc/data", "-i"], "Delete all")):
        command = ("delete", "-n", scene.namespace, *args)
        with Terminal(*command, kubeconfig=scene.plane.kubeconfig) as terminal:
            terminal.wait_for(question)
            terminal.type("n\n")
            assert terminal.wait() == 2
        assert "-disk" in terminal.output
    assert scene.is_intact(claim)


async def test_a_volume_is_waited_for_if_something_has_undertaken_to_delete_it(scene, kube):
    claim, volume = bound_claim(scene, annotations={"pv.kubernetes.io/provisioned-by": GROUP})
    call = asyncio.create_task(kube.delete_and_wait(PersistentVolumeClaim, "data", timeout=None))
    await until(lambda: scene.now(claim) is None)
    assert not (await asyncio.wait([call], timeout=0.3))[0]
    scene.remove(volume)
    await call


async def test_a_volume_that_shows_no_provisioner_is_a_warning(scene, kube, caplog, monkeypatch):
    monkeypatch.setattr("finis._deletion.teardown._RECLAIM_SECONDS", 0)
    _, volume = bound_claim(scene)
    await kube.delete_and_wait(PersistentVolumeClaim, "data")
    assert f"{scene.namespace}-disk is still there" in caplog.text
    scene.remove(volume)


async def test_a_cleanup_that_reaches_into_another_namespace_needs_consent(scene, kube):
    other = Scene(scene.plane, new_namespace(scene.plane))
    labels = {f"{GROUP}/name": "sync", f"{GROUP}/namespace": scene.namespace}
    other.add(config_map("labelled", metadata={"labels": labels}))
    other.add(config_map("theirs", metadata={"labels": {**labels, f"{GROUP}/namespace": "x"}}))
    other.add(config_map("listed"))
    sync = scene.add(gadget("sync", held=True))
    entries = [{"id": f"{other.namespace}_{name}__ConfigMap"} for name in ("listed", "no/such")]
    status = {"status": {"inventory": {"entries": entries}}}
    scene.plane.request("PATCH", f"{path_of(scene.plane, sync)}/status", status)

    plan = await kube.plan_delete(finis.Object.from_dict(sync))
    assert effects(plan.to_json()["impact"]) == [("labelled", "outside"), ("listed", "outside")]
    rights = rule("get delete", "gadgets", GROUP)
    async with finis.connect(user_with_role(scene.plane, scene.namespace, rights)) as narrow:
        for client in (kube, narrow):
            with pytest.raises(finis.Refused, match="listed"):
                await client.delete_and_wait(scene.Gadget, "sync")
    assert scene.is_intact(sync)
    with pytest.raises(finis.Stuck):
        await kube.delete_and_wait(scene.Gadget, "sync", consent=True, timeout=0)
    scene.release(sync)


def test_what_is_marked_to_stay_is_left_unless_it_is_named_or_included(scene):
    live, filed = scene.add(config_map("live", metadata=KEEP)), scene.add(config_map("filed"))
    scene.add(config_map("plain"))
    text = stream(config_map("live"), config_map("filed", metadata=KEEP), config_map("plain"))
    report = scene.report("-f", "-", input=text)
    assert names(report["deleted"]) == ["plain"]
    assert effects(report["impact"]) == [("filed", "kept"), ("live", "kept")]
    with_namespace = stream(live, manifest("v1", "Namespace", scene.namespace))
    assert scene.finis("-f", "-", input=with_namespace).returncode == 2
    assert scene.is_intact(live)
    assert scene.is_intact(filed)
    assert names(scene.report("cm/live")["deleted"]) == ["live"]
    assert names(scene.report("-f", "-", "--include-kept", input=text)["deleted"]) == ["filed"]


def test_the_volume_of_a_claim_that_is_marked_to_stay_stays_too(scene):
    claim, volume = bound_claim(scene)
    scene.patch(claim, **KEEP)
    report = scene.report("-f", "-", input=stream(volume, claim))
    assert effects(report["impact"]) == sorted(
        [("data", "kept"), (f"{scene.namespace}-disk", "kept")]
    )
    assert scene.is_intact(volume)


def test_a_dependent_that_the_collector_cannot_trace_is_named_and_not_waited_for(scene):
    owner = scene.add(deployment("web"))
    left = scene.add(config_map("left", owners=[owner | {"apiVersion": "extensions/v1beta1"}]))
    taken = scene.add(config_map("taken", owners=[owner]))
    done = scene.finis("deploy/web", "--timeout=60s")
    assert (done.returncode, "will leave ConfigMap" in done.stderr) == (0, True)
    assert scene.is_intact(left) and not scene.now(taken)


@pytest.mark.parametrize("named", [True, False])
def test_a_dead_webhook_goes_first_if_it_is_named_too(scene, named):
    labels = {"labels": {GROUP: scene.namespace}}
    guarded = [
        scene.add(manifest("v1", "Namespace", unique("guarded"), metadata=labels)),
        scene.add(config_map("guarded", metadata=labels)),
    ]
    webhook = {
        "name": f"dead.{GROUP}",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "objectSelector": {"matchLabels": labels["labels"]},
        "clientConfig": {"service": {"namespace": scene.namespace, "name": "none"}},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"]}
            | {"resources": ["namespaces", "configmaps"]}
        ],
    }
    kind = ("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration")
    hook = scene.add(manifest(*kind, scene.namespace, webhooks=[webhook]))
    eventually(lambda: scene.finis("cm/guarded", "--dry-run=server").returncode)
    done = scene.finis("-f", "-", "--wait=false", input=stream(*guarded, *[hook] * named))
    assert done.returncode == (not named), done.stderr
    assert [scene.is_intact(obj) for obj in (*guarded, hook)] == [not named] * 3
    if not named:
        scene.remove(hook)


def test_a_dead_webhook_does_not_wait_for_the_cleanup_that_it_fails(scene, tmp_path):
    labels = {GROUP: scene.namespace}
    service = manifest("v1", "Service", "hook", spec={"ports": [{"port": 443}]})
    service["spec"]["selector"] = {"app": "gadgets"}
    held = scene.add(gadget("held", held=True, metadata={"labels": labels}))
    webhook = {
        "name": f"dead.{GROUP}",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "objectSelector": {"matchLabels": labels},
        "clientConfig": {"service": {"namespace": scene.namespace, "name": "hook"}},
        "rules": [
            {"apiGroups": [GROUP], "apiVersions": ["v1"], "operations": ["UPDATE"]}
            | {"resources": ["gadgets"]}
        ],
    }
    kind = ("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration")
    hook = scene.add(manifest(*kind, scene.namespace, webhooks=[webhook]))
    operator = scene.add(deployment("gadgets", account="gadgets"))
    rights = allow(scene, "gadgets", rule("update", "gadgets gadgets/status", GROUP))
    file = tmp_path / "all.json"
    file.write_text(stream(held, operator, scene.add(service), hook, *rights))
    assert names(scene.report("-f", file, "--dry-run")["waves"][0]) == ["held"]

    with start_finis("delete", "-f", file, kubeconfig=scene.plane.kubeconfig) as command:
        eventually(lambda: scene.now(hook) is None)
        assert scene.is_intact(operator)
        eventually(lambda: is_released(scene, held))
        assert command.wait() == 0


@pytest.mark.parametrize("verbs", ["list delete", "list"])
def test_a_provisioner_outlives_a_volume_that_has_no_finalizer_of_its(scene, verbs):
    claim, _ = bound_claim(scene, annotations={"pv.kubernetes.io/provisioned-by": GROUP})
    allow(scene, "disks", rule(verbs, "persistentvolumes"))
    provisioner, user = scene.add(deployment("disks", account="disks")), deployment("user")
    mount = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    user["spec"]["template"]["spec"] = {**POD, "volumes": [mount]}
    scene.add(user)

    def waves(*args, **options):
        return [names(wave) for wave in scene.report(*args, "--dry-run", **options)["waves"]]

    found = waves("-f", "-", input=stream(provisioner, claim)), waves(f"ns/{scene.namespace}")
    if "delete" in verbs:
        assert found == ([["data"], ["disks"]], [["user"], ["data"], [scene.namespace]])
    else:
        assert found == ([["data", "disks"]], [[scene.namespace]])


def test_each_target_is_checked_at_its_turn_and_one_that_returns_is_named(scene):
    labels = {"labels": {"app": "shop"}}
    spec = {"secretNames": ["relabelled", "marked", "doomed"]}
    held = scene.add(gadget("held", held=True, spec=spec, metadata=labels))
    again = scene.add(manifest("v1", "ConfigMap", "again", metadata=labels))
    relabelled, marked, _ = (
        scene.add(manifest("v1", "Secret", name, metadata=labels)) for name in spec["secretNames"]
    )
    args = ("-n", scene.namespace, "delete", "gadgets,cm,secret", "-l", "app=shop", "-o", "json")
    with start_finis(*args, kubeconfig=scene.plane.kubeconfig) as command:
        eventually(lambda: scene.is_deleting(held) and not scene.now(again))
        scene.patch(relabelled, labels={"app": "archive"})
        scene.patch(marked, **KEEP)
        path = f"/api/v1/namespaces/{scene.namespace}/configmaps?fieldManager=maker"
        scene.plane.request("POST", path, config_map("again", data={"k": "v"}))
        scene.release(held)
        assert command.wait() == 0
    report = json.loads(command.output[command.output.index("{\n") :])
    assert names(report["deleted"]) == ["again", "doomed", "held"]
    assert names(entry["object"] for entry in report["skipped"]) == ["marked", "relabelled"]
    assert [(e["object"]["name"], e["by"]) for e in report["returned"]] == [("again", "maker")]
    assert scene.is_intact(relabelled)
    assert scene.is_intact(marked)


async def test_a_crd_that_has_gained_an_object_since_the_plan_is_left(scene, kube):
    kind = install_crd(scene.plane, f"{unique('g')}.finis.test/v1", "Crate")
    crd = await kube.get(finis.kinds.CustomResourceDefinition, f"crates.{kind.group}")
    teardown = Teardown(kube._api, await make_plan(kube._api, [crd], Options()))
    crate = scene.add(manifest(kind.api_version, "Crate", "new"))
    assert not await teardown.run(90)
    assert "would now take Crate" in str(teardown.failed[0][1])
    assert scene.is_intact(crate)


async def test_no_step_waits_for_a_dependent_that_turns_out_to_stay(scene, kube):
    parent, key = scene.add(config_map("parent")), scene.add(manifest("v1", "Secret", "key"))
    pull = {"imagePullSecrets": [{"name": "key"}]}
    child = scene.add(manifest("v1", "ServiceAccount", "child", owners=[parent], **pull))
    plan = await make_plan(kube._api, list(map(finis.Object.from_dict, (parent, key))), Options())
    assert [[obj.name for obj in wave] for wave in plan.waves] == [["parent"], ["key"]]
    scene.patch(parent, finalizers=["orphan"])
    assert await Teardown(kube._api, plan).run(90)
    assert scene.now(key) is None
    assert scene.now(child)


async def test_a_stored_object_of_an_unserved_kind_is_not_called_gone(scene, kube):
    kind = install_crd(scene.plane, f"{unique('g')}.finis.test/v1", "Crate")
    scene.add(manifest(kind.api_version, "Crate", "stored"))
    path = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/crates.{kind.group}"
    versions = scene.plane.request("GET", path)["spec"]["versions"]
    scene.plane.request("PATCH", path, {"spec": {"versions": [{**versions[0], "served": False}]}})
    eventually(lambda: kind.group not in json.dumps(scene.plane.request("GET", "/apis")))
    with pytest.raises(finis.Error, match=r"is still there|unavailable"):
        await kube.delete_and_wait(kind, "stored")
    scene.plane.request("DELETE", path)


async def test_a_server_that_goes_away_is_named_and_no_finalizer_is_blamed(
    scene, proxy, monkeypatch
):
    held = scene.add(config_map("a", held=True))
    async with finis.connect(proxy.kubeconfig) as kube:
        monkeypatch.setattr("finis._deletion.outage._EVERY_SECONDS", 0.1)
        call = asyncio.create_task(kube.delete_and_wait(ConfigMap, "a", timeout=None))
        await until(lambda: scene.is_deleting(held) and proxy.count(verb="watch"))
        # Only now, so that a slow machine cannot fail the requests that came before.
        monkeypatch.setattr(kube._api.transport, "_timeout", 1)
        with proxy.cut(), pytest.raises(finis.Unreachable, match="lost the API server") as lost:
            await call
    assert proxy.server in str(lost.value)
    assert HOLD not in str(lost.value)


async def test_a_stuck_dependent_that_does_not_block_is_named_and_its_owner_goes(scene, kube):
    owner = scene.add(deployment("web"))
    reference = {key: owner["metadata"][key] for key in ("name", "uid")}
    metadata = {"ownerReferences": [{"apiVersion": "apps/v1", "kind": "Deployment", **reference}]}
    child = scene.add(manifest("v1", "Secret", "key", held=True, metadata=metadata))
    with pytest.raises(finis.Stuck) as stuck:
        await kube.delete_and_wait(finis.Object.from_dict(owner), timeout=0)
    assert "key" in [diagnosis.object.name for diagnosis in stuck.value.diagnoses]
    assert scene.now(owner) is None
    scene.release(child)


async def test_an_object_whose_kind_has_changed_group_is_not_called_gone(scene, kube):
    web = scene.add(deployment("web"))
    with pytest.raises(finis.Error, match="write its apiVersion as apps/v1"):
        await kube.delete_and_wait(finis.Kind("extensions/v1beta1", "Deployment"), "web")
    assert scene.is_intact(web)
    await kube.delete_and_wait(finis.Kind("extensions/v1beta1", "PodSecurityPolicy"), "web")


async def test_an_effect_that_cannot_be_ruled_out_is_refused(scene):
    claim, _ = bound_claim(scene)
    rights = rule("get delete", "namespaces")
    async with finis.connect(user_with_role(scene.plane, None, rights)) as narrow:
        plan = await narrow.plan_delete(await narrow.get(Namespace, scene.namespace))
        assert sorted(entry.effect for entry in plan.impact) == ["address", "data"]
        assert not plan.needs_consent
        with pytest.raises(finis.Refused, match="cannot list"):
            await narrow.delete_and_wait(Namespace, scene.namespace, refuse=["data"])
    assert scene.is_intact(claim)


async def test_a_release_in_another_cluster_needs_consent(scene, kube):
    kind = install_crd(scene.plane, f"{unique('g')}.finis.test/v1", "HelmRelease")
    spec = {"kubeConfig": {"secretRef": {"name": "production"}}}
    release = scene.add(manifest(kind.api_version, kind.kind, "shop", held=True, spec=spec))
    with pytest.raises(finis.Refused, match="release shop, in another cluster"):
        await kube.delete_and_wait(kind, "shop")
    scene.release(release)
