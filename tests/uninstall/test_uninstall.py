"""`finis uninstall`, with the real helm."""

import json
import os
import re
import shlex
from pathlib import Path

import aiohttp
import pytest

import finis.sync
from finis._uninstall.helm import Helm
from finis._uninstall.relay import Relay
from finis.kinds import Deployment
from tests.diagnosis.scene import ADMISSION, NOWHERE, OPEN
from tests.support import ROOT, eventually, get, install_crd, unique
from tests.support.cluster import aggregated_discovery
from tests.support.helm import helm_binary
from tests.uninstall.chart import POD, RBAC, Release, body, names, workload

KEEP = {"annotations": {"helm.sh/resource-policy": "keep"}}
STORAGE = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
HOOK = body("v1", "Pod", "backup", {"annotations": {"helm.sh/hook": "pre-delete"}}, spec=POD)
JSON = ("--yes", "-o", "json")
both_helms = pytest.mark.parametrize("shop", [3, 4], indirect=True)


@pytest.fixture
def shop(request, control_plane, namespace, tmp_path, capsys, monkeypatch):
    helm = helm_binary(getattr(request, "param", 3))
    monkeypatch.setenv("PATH", f"{helm.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "chart").mkdir()
    return Release(control_plane, namespace, helm, tmp_path / "chart", capsys)


@both_helms
def test_cleanups_finish_first_and_what_stays_is_listed(shop, monkeypatch):
    claim = body("v1", "PersistentVolumeClaim", "files", KEEP, spec=STORAGE)
    marked, taken = body("v1", "ConfigMap", "marked"), body("v1", "ConfigMap", "taken")
    templates = [{"metadata": {"name": "data"}, "spec": STORAGE}]
    database = workload("StatefulSet", "db", volumeClaimTemplates=templates)
    shop.install(shop.crate("own"), claim, marked, taken, database)
    shop.add(body("v1", "PersistentVolumeClaim", "data-db-0", spec=STORAGE))
    shop.plane.request("PATCH", shop.path(marked), {"metadata": KEEP})
    other = {"annotations": {"meta.helm.sh/release-name": "other"}}
    shop.plane.request("PATCH", shop.path(taken), {"metadata": other})
    left = [
        "ConfigMap/marked",
        "ConfigMap/taken",
        f"CustomResourceDefinition/crates.{shop.group}",
        "PersistentVolumeClaim/data-db-0",
        "PersistentVolumeClaim/files",
    ]
    monkeypatch.setenv("HELM_KUBECONTEXT", "another-cluster")
    plan = shop.uninstall("--dry-run", "-o", "json")
    assert (names(plan["ahead"]), names(plan["left"])) == (["Crate/own"], left)
    with shop.running(shop.clean_up):
        report = shop.uninstall(*JSON)
    assert (shop.cleaned, report["uninstalled"], names(report["left"])) == (["own"], True, left)
    assert {"Crate/own", "Deployment/manager", "StatefulSet/db"} < set(names(report["deleted"]))
    assert shop.is_intact(claim, marked, taken)
    assert not any(map(shop.now, shop.operator))
    assert not shop.is_recorded()


def test_nothing_changes_without_consent_a_choice_a_release_or_helm(shop, monkeypatch):
    shop.uninstall("--yes", code=1)
    assert "there is no Helm release shop" in shop.said
    shop.install()
    shop.uninstall(code=2)
    assert "--yes gives consent" in shop.said
    theirs = shop.add(shop.crate("theirs"))
    shop.uninstall("--yes", code=2)
    assert f"Crate {shop.namespace}/theirs" in shop.said
    shop.uninstall("--yes", "--objects=delete", "--refuse=outside", code=2)
    assert "--refuse rules out outside" in shop.said
    monkeypatch.setenv("PATH", str(shop.folder))
    shop.uninstall("--yes", code=1)
    assert "no `helm` on PATH" in shop.said
    assert shop.is_intact(theirs, *shop.operator)


def test_nothing_goes_ahead_of_a_helm_that_is_bound_to_fail(shop, monkeypatch):
    kind = install_crd(shop.plane, f"gone.{shop.group}/v1", "Monitor")
    shop.install(own := shop.crate("own"), body(kind.api_version, kind.kind, "metrics"))
    crd = {**shop.crd, "metadata": {"name": f"monitors.{kind.group}"}}
    shop.plane.request("DELETE", shop.path(crd))
    eventually(lambda: kind.group not in str(aggregated_discovery(shop.plane)))
    shop.uninstall("--yes", "--timeout=1s", code=1)
    assert "helm cannot uninstall it" in shop.said
    assert shop.is_intact(own, *shop.operator)
    monkeypatch.setenv("KUBECACHEDIR", str(shop.folder / "no-discovery-yet"))
    with pytest.raises(AssertionError, match="failed to delete release"):
        shop.helm("uninstall", "shop")


def test_a_protected_object_is_refused(shop):
    if int(shop.plane.request("GET", "/version")["minor"].rstrip("+")) < 30:
        pytest.skip("protection needs Kubernetes 1.30")
    shop.install(own := shop.crate("own"))
    with finis.sync.connect(shop.plane.kubeconfig, namespace=shop.namespace) as kube:
        manager = kube.get(Deployment, "manager")
        kube.protect(manager, reason="in use", install=True)
        try:
            shop.uninstall("--yes", code=2)
        finally:
            kube.unprotect(uninstall=True)
    assert "finis unprotect" in shop.said
    assert shop.is_intact(own, *shop.operator)


def test_the_examples_delete_outside_objects_and_go_on_after_a_time_out(shop):
    page = (ROOT / "docs/uninstall.md").read_text()
    look, go = (shlex.split(line) for line in re.findall("uninstall buckets -n storage (.*)", page))
    shop.install(crd_in="templates")
    shop.add(shop.crate("theirs"))
    assert f"Crate {shop.namespace}/theirs" in shop.uninstall(*look)
    report = shop.uninstall(*go, "--timeout=1s", "-o", "json", code=3)
    assert names(entry["object"] for entry in report["remaining"]) == ["Crate/theirs"]
    assert shop.is_intact(shop.crd, *shop.operator)
    with shop.running(shop.clean_up):
        assert "Release shop is uninstalled" in shop.uninstall(*go)
    assert (shop.cleaned, shop.now(shop.crd)) == (["theirs"], None)


def test_objects_that_are_kept_keep_their_crd(shop):
    shop.install(crd_in="templates")
    theirs = shop.add(shop.crate("theirs"))
    report = shop.uninstall("--objects=keep", *JSON)
    assert names(report["left"]) == [
        "Crate/theirs",
        f"CustomResourceDefinition/crates.{shop.group}",
    ]
    assert shop.is_intact(theirs, shop.crd)
    assert shop.now(theirs)["metadata"]["finalizers"] == [shop.finalizer]


def test_finalizers_are_released_also_after_an_interruption(shop, monkeypatch):
    shop.install()
    theirs, uninstall = shop.add(shop.crate("theirs")), Helm.uninstall

    async def interrupted(self, timeout):
        await uninstall(self, timeout)
        raise finis.Unreachable("cut off")

    with monkeypatch.context() as patch:
        patch.setattr(Helm, "uninstall", interrupted)
        shop.uninstall("--objects=release", "--yes", code=1)
    assert not any(map(shop.now, shop.operator))
    monkeypatch.setenv("XDG_STATE_HOME", str(shop.folder / "another-machine"))
    shop.uninstall("--yes", code=2)
    report = shop.uninstall("--objects=release", *JSON)
    assert "finis-uninstall" not in shop.plane.kubectl("get", "secrets", "-n", shop.namespace)
    assert names(report["released"]) == ["Crate/theirs"]
    assert shop.is_intact(theirs)
    assert "finalizers" not in shop.now(theirs)["metadata"]
    assert not shop.is_recorded()


def test_with_release_no_cleanup_begins_though_their_crd_goes(shop):
    shop.install(crd_in="templates")
    shop.add(shop.crate("theirs"))
    report = shop.uninstall("--objects=release", *JSON)
    assert shop.now(shop.crd) is None
    journal = Path(report["journal"]).read_text()
    assert shop.finalizer in journal
    assert "deletionTimestamp" not in journal


@both_helms
def test_nothing_goes_ahead_of_a_pre_delete_hook(shop):
    own, theirs, intact = shop.crate("own"), shop.crate("theirs"), []
    shop.install(own, HOOK)
    shop.add(theirs)

    def hook_ends(phase):
        if (pod := shop.now(HOOK)) and pod["status"]["phase"] == "Pending":
            intact.append(shop.is_intact(own, theirs, *shop.operator))
            shop.plane.request("PATCH", f"{shop.path(HOOK)}/status", {"status": {"phase": phase}})

    with shop.running(shop.clean_up, lambda: hook_ends("Failed")):
        shop.uninstall("--objects=delete", "--yes", code=1)
    assert "helm uninstall failed" in shop.said
    assert shop.is_intact(own, theirs, *shop.operator)
    with shop.running(shop.clean_up, lambda: hook_ends("Succeeded")):
        report = shop.uninstall("--objects=delete", *JSON)
    assert (set(intact), sorted(shop.cleaned)) == ({True}, ["own", "theirs"])
    assert "Pod/backup" in names(report["left"])
    assert not any(map(shop.now, shop.operator))


def test_what_an_install_hook_made_is_cleaned_up_and_what_an_upgrade_left_is_listed(shop):
    hooked = shop.crate("hooked")
    hooked["metadata"]["annotations"] = {"helm.sh/hook": "post-install"}
    old = body("v1", "ConfigMap", "old"), body(f"{RBAC}/v1", "ClusterRole", shop.namespace)
    shop.install(hooked, *old)
    invalid = body("v1", "Service", "invalid", spec={"ports": [{"port": 0}]})
    documents = map(json.dumps, [*shop.operator, hooked, invalid])
    (shop.folder / "templates/all.yaml").write_text("\n---\n".join(documents))
    with pytest.raises(AssertionError, match="UPGRADE FAILED"):
        shop.helm("upgrade", "shop", shop.folder)
    with shop.running(shop.clean_up):
        report = shop.uninstall("--objects=delete", *JSON)
    assert shop.cleaned == ["hooked"]
    assert {"ConfigMap/old", f"ClusterRole/{shop.namespace}"} < set(names(report["left"]))


@pytest.mark.alone
def test_its_own_webhook_goes_ahead_of_its_server_and_another_s_refusal_is_told(shop):
    def guard(name, resource, client):
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": [resource]}
        hook = {
            "name": f"{name}.uninstall.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": client,
            "rules": [{**rule, "operations": ["DELETE"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": shop.namespace}},
        }
        return body(ADMISSION, "ValidatingWebhookConfiguration", unique(name), webhooks=[hook])

    shop.add(guard("theirs", "serviceaccounts", {"url": NOWHERE}))
    own = guard("own", "configmaps", {"service": {"namespace": shop.namespace, "name": "hook"}})
    server = body("v1", "Service", "hook", spec={"ports": [{"port": 443}]})
    shop.install(own, server, settings := body("v1", "ConfigMap", "settings"))
    shop.uninstall("--yes", code=1)
    assert (
        'serviceaccounts/manager: Internal error occurred: failed calling webhook "th' in shop.said
    )
    assert not shop.now(settings)


@pytest.mark.alone
def test_objects_are_listed_as_left_though_their_converter_has_gone(shop, monkeypatch):
    versions = [
        {"name": n, "served": True, "storage": n == "v1", "schema": OPEN} for n in ("v1", "v2")
    ]
    shop.plane.request("PATCH", shop.path(shop.crd), {"spec": {"versions": versions}})
    shop.install()
    theirs, uninstall = shop.add(shop.crate("theirs")), Helm.uninstall

    def is_unconverted():
        try:
            get(shop.plane, shop.path(theirs).replace("/v1/", "/v2/"))
        except finis.ApiError as error:
            return "conversion webhook" in error.message

    async def and_the_converter(self, timeout):
        await uninstall(self, timeout)
        webhook = {"conversionReviewVersions": ["v1"], "clientConfig": {"url": NOWHERE}}
        conversion = {"strategy": "Webhook", "webhook": webhook}
        shop.plane.request("PATCH", shop.path(shop.crd), {"spec": {"conversion": conversion}})
        eventually(is_unconverted)

    monkeypatch.setattr(Helm, "uninstall", and_the_converter)
    assert "Crate/theirs" in names(shop.uninstall("--objects=keep", *JSON)["left"])


def test_before_hooks_and_a_hook_that_never_ends(shop):
    shop.install(shop.crate("own"), HOOK)
    shop.uninstall("--yes", "--timeout=1s", code=3)
    assert shop.is_intact(shop.crate("own"))
    shop.uninstall("--yes", "--timeout=1s", "--before-hooks", code=3)
    assert not shop.is_intact(shop.crate("own"))
    assert shop.is_intact(*shop.operator)


async def test_the_relay_serves_only_its_secret_path(kube):
    async with Relay(kube._api.transport).serving() as url, aiohttp.ClientSession() as http:
        base = url.rpartition("/")[0]
        for prefix, status in ((url, 200), (base, 401), (f"{base}/{'0' * 32}", 401)):
            async with http.get(f"{prefix}/api/v1/namespaces/{kube.namespace}") as reply:
                assert reply.status == status
