"""Stuck deletions whose cause lies past the finalizer, or in what the server will not store."""

import base64
import json

from finis._base.errors import ApiError
from tests.diagnosis.scene import ADMISSION, OPEN, blocker, owned_by
from tests.diagnosis.situations import Expect, situation, terminate
from tests.support import eventually


@situation()
def policy_that_refuses_only_the_namespace_controller(s):
    s.config_map("ledger")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}
    constraints = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": s.name}},
        "resourceRules": [{**rule, "operations": ["DELETE"]}],
    }
    # Once it refuses the probe, it is in force.
    test = "!has(oldObject.metadata.labels) && "
    test += "(oldObject.metadata.name != 'ledger' || request.dryRun)"
    spec = {"matchConstraints": constraints, "validations": [{"expression": test}]}
    policy = s.make(ADMISSION, "ValidatingAdmissionPolicy", s.name, spec=spec)
    spec = {"policyName": s.name, "validationActions": ["Deny"]}
    s.make(ADMISSION, "ValidatingAdmissionPolicyBinding", s.name, spec=spec)
    probe = s.config_map("probe", labels={"probe": "yes"})
    s.await_refusal(probe, "DELETE")
    s.patch(probe, {"metadata": {"labels": None}})
    namespace = terminate(s, "NamespaceDeletionContentFailure")
    return Expect(namespace, [blocker(policy, "admission-webhook")])


@situation()
def webhook_that_makes_every_update_of_a_pod_invalid(s):
    pod = s.pod("report", finalizers=[s.finalizer])
    sidecar = {"name": "sidecar", "image": "example.com/sidecar"}
    patch = json.dumps([{"op": "add", "path": "/spec/containers/-", "value": sidecar}])
    answer = {"allowed": True, "patchType": "JSONPatch"}
    client = s.answering({**answer, "patch": base64.b64encode(patch.encode()).decode()})
    s.delete(pod)
    hook = s.webhook("pods", "UPDATE", kind="Mutating", client=client)
    s.await_refusal(pod, saying="is invalid")
    return Expect(pod, [blocker(hook, "admission-webhook", s.finalizer)])


@situation()
def owner_whose_dependent_was_made_after_its_deletion(s):
    parent = s.config_map("parent")
    first = s.held("first", ownerReferences=[owned_by(parent)])
    began = s.read(s.delete(parent, "Foreground"))["metadata"]["deletionTimestamp"]
    s.await_deleting(first)
    s.await_age(began, 7)
    late = s.delete(s.held("late", ownerReferences=[owned_by(parent)]))
    held = [blocker(obj, "finalizer", s.finalizer) for obj in (first, late)]

    def check(diagnosis):
        s.paste(diagnosis["blockers"][-1]["remedies"][0]["command"])
        s.await_gone(parent)

    return Expect(parent, [*held, blocker(parent, "recreated", "foregroundDeletion")], check)


@situation()
def running_controller_that_has_lost_its_role(s):
    s.crd("Silo")
    silo = s.custom("Silo", "grain")
    s.patch(silo, {"metadata": {"finalizers": [s.finalizer]}}, manager=f"{s.name}-operator")
    workload = s.deployment(f"{s.name}-operator")
    s.delete(silo)

    def check(diagnosis):
        (found,) = diagnosis["blockers"]
        assert found["owner"]["workload"]["uid"] == workload["metadata"]["uid"]
        assert f"ServiceAccount {s.name}/default may not" in str(found["owner"]["evidence"])
        s.paste(found["remedies"][0]["command"])
        assert "may not" not in str(s.diagnose(silo)["blockers"][0]["owner"]["evidence"])

    return Expect(silo, [blocker(silo, "finalizer", s.finalizer)], check, remedy=-1)


@situation(wave=1)
def object_stored_in_a_version_that_its_crd_dropped(s):
    crd = s.crd("Relic")
    relic = s.custom("Relic", "old", finalizers=[s.finalizer])
    s.delete(relic)

    def versions(*names):
        entries = [{"name": n, "served": True, "storage": n == "v2", "schema": OPEN} for n in names]
        s.patch(crd, {"spec": {"versions": entries}})

    versions("v1", "v2")
    s.patch(crd, {"status": {"storedVersions": ["v2"]}}, "/status")
    versions("v2")
    relic["apiVersion"] = f"{s.group}/v2"

    def unreadable():
        try:
            s.read(relic)
        except ApiError as error:
            return "invalid group/version" in error.message

    eventually(unreadable)
    return Expect(relic, [blocker(crd, "stored-version")], exists=None)
