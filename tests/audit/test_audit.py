"""`finis audit` finds each hazard that is planted, and nothing else. It has a plane of its own."""

import contextlib
import json
import re
import urllib.request

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import finis
import finis.sync
from finis.testing import ControlPlane, FaultProxy
from tests.diagnosis.scene import ADMISSION, OPEN, Scene, owned_by
from tests.support import (
    ROOT,
    eventually,
    get,
    rule,
    run_finis,
    start_finis,
    unique,
    user_with_role,
)
from tests.support.healing import healed_afterwards
from tests.support.pages import blocks

RBAC = "rbac.authorization.k8s.io/v1"

pytestmark = pytest.mark.plane


@pytest.fixture(scope="module")
def fresh():
    with ControlPlane() as plane:
        yield plane, run_finis("audit", "--fail", "-o", "json", kubeconfig=plane.kubeconfig)


@pytest.fixture
def scene(fresh):
    with healed_afterwards(fresh[0]), Scene(fresh[0]) as scene:
        yield scene


def audit(scene, *, kubeconfig=None, everywhere=False, **options):
    with finis.sync.connect(kubeconfig or scene.plane.kubeconfig, namespace=scene.name) as kube:
        return kube.audit(all_namespaces=everywhere, **options)


def summary(found):
    return [(f.check, f.severity, sorted(ref.name for ref in f.objects)) for f in found.findings]


def about(found, obj):
    uid = obj["metadata"]["uid"]
    return [f for f in found.findings if uid in (ref.uid for ref in f.objects)]


def name(obj):
    return obj["metadata"]["name"]


def operator(scene, *, ready):
    """A Deployment that may update Buckets, and a Bucket on which it has put its finalizer."""
    scene.crd("Bucket")
    grant = rule("get list watch update patch", "buckets buckets/status", scene.group)
    role = scene.make(RBAC, "Role", "buckets", rules=[grant])
    subject = {"kind": "ServiceAccount", "name": "bucket-operator", "namespace": scene.name}
    to = {"kind": "Role", "name": name(role)}
    binding = scene.make(RBAC, "RoleBinding", "buckets", roleRef=to, subjects=[subject])
    scene.make("v1", "ServiceAccount", "bucket-operator")
    workload = scene.deployment("bucket-operator", replicas=int(ready))
    account = {"spec": {"template": {"spec": {"serviceAccountName": "bucket-operator"}}}}
    scene.patch(workload, account)

    def is_ready():
        for pod in get(scene.plane, f"/api/v1/namespaces/{scene.name}/pods")["items"]:
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            path = f"/api/v1/namespaces/{scene.name}/pods/{name(pod)}/status"
            with contextlib.suppress(finis.ApiError):
                scene.plane.request("PATCH", path, {"status": status})
        status = scene.read(workload)["status"]
        counts = [status.get(key) for key in ("replicas", "updatedReplicas", "readyReplicas")]
        return status.get("observedGeneration") == 2 and counts == [1, 1, 1]

    if ready:
        eventually(is_ready)
    bucket = scene.custom("Bucket", "logs")
    scene.patch(bucket, {"metadata": {"finalizers": [scene.finalizer]}}, manager="bucket-operator")
    return workload, binding, bucket


def test_a_fresh_control_plane_has_no_finding(fresh):
    _, done = fresh
    assert (done.returncode, json.loads(done.stdout)) == (0, {"findings": [], "unseen": []})


def test_a_running_operator_and_healthy_webhooks_have_none_until_it_loses_its_rights(scene):
    workload, binding, bucket = operator(scene, ready=True)
    allowing = scene.answering({"allowed": True})
    scene.webhook("buckets", "UPDATE", group=scene.group, client=allowing)
    scene.webhook("configmaps", "DELETE", client=scene.answering({"allowed": False}))
    scene.webhook("configmaps", "DELETE", failurePolicy="Ignore")
    scene.webhook("configmaps", "CREATE")
    scene.storage()
    scene.await_refusal(root_ca(scene), "DELETE")

    with FaultProxy(scene.plane.kubeconfig) as proxy:
        found = audit(scene, kubeconfig=proxy.kubeconfig)
        writes = proxy.requests(verb="write")
    assert (summary(found), found.unseen, str(found)) == ([], (), "Nothing would hang or leak.")
    assert writes and all("dryRun" in f"{write.query}{write.body}" for write in writes)

    scene.delete(binding)
    (finding,) = about(audit(scene), bucket)
    assert f"Deployment {scene.name}/{name(workload)}, may not update" in finding.detail
    scene.paste(finding.remedies[0].command)
    assert summary(audit(scene)) == []


def root_ca(scene):
    return get(scene.plane, f"/api/v1/namespaces/{scene.name}/configmaps/kube-root-ca.crt")


def test_a_finalizer_whose_controller_is_stopped_and_then_removed(scene):
    workload, _, bucket = operator(scene, ready=False)
    (finding,) = audit(scene).findings
    assert (finding.check, finding.severity) == ("finalizer", "error")
    assert "is scaled to zero" in finding.detail and "kubectl scale" in finding.remedies[0].command

    scene.delete(workload)
    second = scene.custom("Bucket", "media")
    scene.patch(second, {"metadata": {"finalizers": [scene.finalizer]}}, manager="bucket-operator")
    found = audit(scene)
    assert summary(found) == [("finalizer", "warning", ["logs", "media"])]
    assert "outside the cluster" in found.findings[0].detail
    assert "none in any namespace" in str(found)
    scene.paste(found.findings[0].remedies[0].command)
    assert "finalizers" not in scene.read(bucket)["metadata"]


def test_finalizers_that_kubernetes_does_not_release(scene):
    scene.config_map("misplaced", finalizers=["kubernetes.io/pvc-protection"])
    scene.config_map("fine", finalizers=["foregroundDeletion"])
    newer = {"metadata": {"finalizers": ["scheduling.k8s.io/something-protection"]}}
    scene.patch(scene.config_map("newer"), newer, manager="kube-controller-manager")
    spec = {"finalizers": ["kubernetes", scene.finalizer]}
    path = f"{scene.path(scene.namespace)}/finalize"
    scene.plane.request("PUT", path, {"metadata": {"name": scene.name}, "spec": spec})
    assert summary(audit(scene)) == [
        ("finalizer", "error", ["misplaced"]),
        ("finalizer", "warning", [scene.name]),
    ]


def test_webhooks_that_are_down(scene):
    claim = scene.storage()[1]
    chosen = scene.config_map("chosen", labels={"checked": "yes"})
    service = {"service": {"namespace": scene.name, "name": "absent"}}
    selector = {"matchLabels": {"checked": "yes"}}
    by_service = scene.webhook("configmaps", "DELETE", client=service, objectSelector=selector)
    by_url = scene.webhook("persistentvolumeclaims", "UPDATE", kind="Mutating")
    idle = scene.webhook("podtemplates", "DELETE", client=service)
    scene.await_refusal(chosen, "DELETE")
    scene.await_refusal(claim)

    found = audit(scene, everywhere=True)
    assert [f.severity for c in (by_service, by_url, idle) for f in about(found, c)] == [
        *("error", "error", "warning")
    ]
    assert f"the delete of ConfigMap {scene.name}/chosen" in about(found, by_service)[0].detail

    reader = user_with_role(scene.plane, None, rule("get list", "*", "*"))
    limited = audit(scene, kubeconfig=reader)
    assert summary(limited) == [("admission", "error", [name(by_service)])]
    assert [entry.resource for entry in limited.unseen] == ["persistentvolumeclaims"]

    for finding in audit(scene).findings:
        scene.paste(finding.remedies[0].command)
    assert summary(audit(scene)) == []


@pytest.mark.parametrize("kind", ["example.com/v1 Absent", "v1 Namespace"])
def test_a_policy_whose_parameter_is_missing(scene, kind):
    covered = {"apiGroups": [""], "apiVersions": ["*"], "resources": ["configmaps"]}
    constraints = {
        "resourceRules": [{**covered, "operations": ["DELETE"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scene.name}},
    }
    spec = {"paramKind": dict(zip(("apiVersion", "kind"), kind.split(), strict=True))}
    spec |= {"matchConstraints": constraints, "validations": [{"expression": "true"}]}
    policy = scene.make(ADMISSION, "ValidatingAdmissionPolicy", unique("policy"), spec=spec)
    assert summary(audit(scene)) == []

    spec = {"policyName": name(policy), "validationActions": ["Deny"]}
    spec["paramRef"] = {"name": "absent", "parameterNotFoundAction": "Deny"}
    binding = scene.make(ADMISSION, "ValidatingAdmissionPolicyBinding", name(policy), spec=spec)
    try:
        scene.await_refusal(root_ca(scene), "DELETE")
        assert summary(audit(scene)) == [("admission", "error", [name(policy)])]
    finally:
        scene.delete(binding)
        scene.delete(policy)


def test_an_api_that_is_unavailable(scene):
    spec = {"group": scene.group, "version": "v1", "insecureSkipTLSVerify": True}
    spec |= {"groupPriorityMinimum": 100, "versionPriority": 1}
    spec["service"] = {"namespace": scene.name, "name": "absent"}
    api = scene.make("apiregistration.k8s.io/v1", "APIService", f"v1.{scene.group}", spec=spec)
    scene.await_condition(api, "Available", "False")
    assert summary(audit(scene)) == [("api-unavailable", "error", [name(api)])]


def test_a_dead_converter_and_a_dropped_version(scene):
    converted, dropping = scene.crd("Converted"), scene.crd("Dropped")
    scene.custom("Converted", "a")
    scene.custom("Dropped", "b")
    scene.break_conversion(converted)
    old, new = (
        {"name": v, "served": True, "storage": v == "v2", "schema": OPEN} for v in ("v1", "v2")
    )
    scene.patch(dropping, {"spec": {"versions": [old, new]}})
    scene.patch(dropping, {"status": {"storedVersions": ["v2"]}}, "/status")
    scene.patch(dropping, {"spec": {"versions": [new]}})

    def both():
        found = audit(scene)
        assert sorted(summary(found)) == [
            ("conversion-webhook", "error", [name(converted)]),
            ("stored-version", "error", [name(dropping)]),
        ]
        return found

    for finding in eventually(both).findings:
        scene.paste(finding.remedies[0].command)
    eventually(lambda: str(audit(scene)) == "Nothing would hang or leak.")


def test_released_volumes_that_nothing_will_reclaim(scene):
    def released(what, policy, **source):
        claim = {"namespace": scene.name, "name": "gone", "uid": "0" * 8}
        spec = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], **source}
        spec |= {"claimRef": claim, "persistentVolumeReclaimPolicy": policy}
        meta = {"annotations": {"pv.kubernetes.io/provisioned-by": scene.group}}
        volume = scene.make("v1", "PersistentVolume", f"{scene.name}-{what}", meta=meta, spec=spec)
        eventually(lambda: scene.read(volume)["status"]["phase"] == "Released")
        return name(volume)

    scene.make("storage.k8s.io/v1", "CSIDriver", scene.group, spec={})
    kept = released("kept", "Retain", csi={"driver": scene.group, "volumeHandle": "1"})
    young = released("young", "Delete", csi={"driver": scene.group, "volumeHandle": "2"})
    lost = released("lost", "Delete", csi={"driver": "absent.example.com", "volumeHandle": "3"})
    expected = [("released-volume", "error", [lost]), ("released-volume", "warning", [kept])]
    assert summary(audit(scene, older_than=3600)) == expected
    assert ("released-volume", "error", [young]) in summary(audit(scene, older_than=0))


def test_owner_references_that_the_collector_ignores_or_misreads(scene):
    owner, other = scene.config_map("owner"), scene.config_map("other")
    far = scene.config_map(unique("far"), namespace="default")
    # The collector acts on none of an object's references while it cannot resolve the first.
    unserved = {**owned_by(owner), "apiVersion": "apps/v1beta1", "kind": "Deployment", "uid": "1"}
    references = {
        "sound": [owned_by(owner), owned_by(scene.namespace)],
        "lower": [{**owned_by(owner), "kind": "configmap"}],
        "far": [unserved, owned_by(far)],
        "mixed": [unserved, {**owned_by(owner), "name": name(other)}],
        "restored": [unserved, {**owned_by(owner), "uid": "2"}],
    }
    made = {key: scene.config_map(key, ownerReferences=refs) for key, refs in references.items()}
    meta = {"ownerReferences": [owned_by(owner)]}
    made["wide"] = scene.make(RBAC, "ClusterRole", scene.name, meta=meta)

    found = audit(scene, everywhere=True)
    said = {key: [f.detail.partition(": ")[2] for f in about(found, o)] for key, o in made.items()}
    ignored = "Deployment (apps/v1beta1) is not served"
    assert {key: sorted(set(texts) - {ignored}) for key, texts in said.items()} == {
        "sound": [],
        "lower": [],
        "far": ["the ConfigMap is in another namespace"],
        "mixed": ["the UID in the reference to a ConfigMap is that of another object"],
        "restored": [
            "the ConfigMap of that name has another UID, as after a restore from a backup"
        ],
        "wide": ["a ConfigMap can own nothing that is cluster-scoped"],
    }
    assert [key for key in said if ignored in said[key]] == ["far", "mixed", "restored"]


def test_stuck_deletions_by_cause_and_the_exit_codes(scene):
    for held in ("a", "b"):
        scene.delete(scene.held(held))
    scene.delete(scene.pod("leaving", scene.node(ready=True), grace=3600))
    assert summary(audit(scene, older_than=3600)) == []

    def command(*options, kubeconfig=scene.plane.kubeconfig):
        return run_finis("audit", "-n", scene.name, "--fail", *options, kubeconfig=kubeconfig)

    done = command("--older-than=0s", "-o", "json")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["check"]) == (3, "stuck")
    assert [ref["name"] for ref in finding["objects"]] == ["a", "b"]
    assert finding["remedies"][0]["command"].startswith("finis sweep configmaps/a configmaps/b")

    blind = command(kubeconfig=user_with_role(scene.plane, scene.name, rule("list", "secrets")))
    assert blind.returncode == 1 and blind.stdout.startswith("Nothing that could be read")
    with finis.sync.connect(scene.plane.kubeconfig) as kube, pytest.raises(finis.NotFound):
        kube.audit(namespace="misspelt")


def test_a_protection_that_has_come_apart(scene):
    kept, owner = scene.config_map("kept"), scene.config_map("owner")
    policy = f"/apis/{ADMISSION}/validatingadmissionpolicies/finis-protect"

    def only_finding():
        (finding,) = audit(scene).findings
        assert finding.check == "protection"
        return finding

    with finis.sync.connect(scene.plane.kubeconfig) as kube:
        kube.protect(finis.Object.from_dict(kept), reason="it's -needed", install=True)
        assert summary(audit(scene)) == []

        scene.patch(kept, {"metadata": {"ownerReferences": [owned_by(owner)]}})
        finding = only_finding()
        assert [ref.name for ref in finding.objects] == ["kept", "owner"]
        scene.paste(finding.remedies[0].command)
        assert summary(audit(scene)) == []

        volume, claim = scene.storage()
        scene.patch(volume, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
        kube.protect(finis.Object.from_dict(volume), reason="needed")
        scene.patch(volume, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
        assert [ref.name for ref in only_finding().objects] == [name(volume), name(claim)]
        kube.unprotect(finis.Object.from_dict(volume))

        scene.plane.request("DELETE", policy)
        assert "finis-protect is not installed" in only_finding().detail
        kube.protect(finis.Object.from_dict(kept), reason="needed", install=True)
        scene.plane.request(
            "DELETE", f"/apis/{ADMISSION}/validatingadmissionpolicybindings/finis-protect-0"
        )
        assert "finis-protect-0 has been deleted" in only_finding().detail
        kube.unprotect(uninstall=True)
    assert summary(audit(scene)) == []


def test_the_installed_watch_serves_what_the_alerts_and_the_docs_name(scene):
    text = run_finis("manifests", "audit", "--image", "finis:test", "-n", scene.name).stdout
    documents = {document["kind"]: document for document in yaml.safe_load_all(text)}
    assert {v for r in documents["ClusterRole"]["rules"] for v in r["verbs"]} == {"get", "list"}
    scene.plane.kubectl("apply", "-f", "-", input=text)
    pod = scene.delete(documents["Deployment"])["spec"]["template"]["spec"]
    kubeconfig = scene.plane.service_account_kubeconfig(
        pod["serviceAccountName"], namespace=scene.name
    )
    held = scene.delete(scene.held("held"))
    options = ["--listen=127.0.0.1:0", "--every=200ms", "--older-than=0s", "-n", scene.name]

    with start_finis(*pod["containers"][0]["args"], *options, kubeconfig=kubeconfig) as watch:
        url = eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", watch.output))[0]

        def scrape():
            with urllib.request.urlopen(f"{url}/metrics") as reply:
                families = text_string_to_metric_families(reply.read().decode())
            return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

        stuck = ("finis_stuck_objects", "finalizer", scene.name)
        served = eventually(lambda: (now := scrape()).get(("finis_audit_unseen",)) == 0 and now)
        assert served[stuck] == served["finis_audit_findings", "stuck", scene.name, "error"] == 1
        assert ("finis_stuck_oldest_seconds", "finalizer", scene.name) in served
        assert urllib.request.urlopen(f"{url}/readyz").status == 200
        scene.patch(held, {"metadata": {"finalizers": None}})
        watch.wait_for("no longer so: stuck")
        assert stuck not in scrape()
        assert watch.terminate() == 0

    ours = {series[0] for series in served if series[0].startswith("finis_")}
    groups = {
        g["name"]: g for g in yaml.safe_load((ROOT / "deploy/alerts.yaml").read_bytes())["groups"]
    }
    used = {
        n for rule in groups["finis-audit"]["rules"] for n in re.findall(r"finis_\w+", rule["expr"])
    }
    assert used <= ours == set(re.findall(r"finis_\w+", (ROOT / "docs/audit.md").read_text()))


def test_the_example_in_the_docs_runs(fresh):
    (example,) = blocks("docs/audit.md", "python")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(fresh[0].kubeconfig))
        exec(example, scope := {})
    assert isinstance(scope["found"], finis.Audit)
