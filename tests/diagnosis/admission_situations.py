"""Deletions that admission holds up."""

import base64
import json

import pytest

from tests.diagnosis.scene import ADMISSION, blocker, owned_by
from tests.diagnosis.situations import Expect, kinds_on_path, situation, terminate
from tests.support import eventually


@situation()
def finalizer_behind_a_webhook_that_is_down(s):
    s.crd("Channel")
    held = s.custom("Channel", "orders", finalizers=[s.finalizer])
    hook = s.webhook("channels", "UPDATE", group=s.group)
    s.await_refusal(held)
    return Expect(s.delete(held), [blocker(hook, "admission-webhook", s.finalizer)])


@situation()
def namespace_whose_contents_a_mutating_webhook_keeps_from_being_deleted(s):
    secrets = [s.make("v1", "Secret", f"key-{n}", stringData={"key": "x"}) for n in range(7)]
    hook = s.webhook("secrets", "DELETE", kind="Mutating")
    s.await_refusal(secrets[0], "DELETE")
    terminate(s, "NamespaceDeletionContentFailure")
    return Expect(s.namespace, [blocker(hook, "admission-webhook")])


@situation()
def webhooks_that_do_not_apply_are_not_blamed(s):
    held, marked = s.held("held"), s.config_map("marked", labels={"guarded": "yes"})
    s.webhook("configmaps", "UPDATE", failurePolicy="Ignore")
    s.webhook("configmaps", "CREATE")
    s.webhook("secrets", "UPDATE")
    s.webhook("configmaps", "UPDATE", matchConditions=[{"name": "never", "expression": "false"}])
    s.webhook("configmaps", "UPDATE", objectSelector={"matchLabels": {"guarded": "yes"}})
    s.await_refusal(marked)
    return Expect(s.delete(held), [blocker(held, "finalizer", s.finalizer)])


@situation()
def webhook_that_denies_beside_one_that_allows(s):
    held = s.held("held")
    s.webhook("configmaps", "UPDATE", client=s.answering({"allowed": True}))
    denial = {"allowed": False, "status": {"message": "frozen until Monday"}}
    hook = s.webhook("configmaps", "UPDATE", client=s.answering(denial), failurePolicy="Ignore")
    s.await_refusal(held)

    def check(diagnosis):
        assert "frozen until Monday" in diagnosis["blockers"][0]["detail"]

    return Expect(s.delete(held), [blocker(hook, "admission-webhook", s.finalizer)], check)


@situation()
def webhook_that_puts_the_finalizer_back(s):
    held = s.held("held")
    patch = [{"op": "add", "path": "/metadata/finalizers", "value": [s.finalizer]}]
    answer = {"allowed": True, "patchType": "JSONPatch"}
    answer["patch"] = base64.b64encode(json.dumps(patch).encode()).decode()
    hook = s.webhook("configmaps", "UPDATE", kind="Mutating", client=s.answering(answer))
    release = ("PATCH", f"{s.path(held)}?dryRun=All", {"metadata": {"finalizers": None}})
    eventually(lambda: s.plane.request(*release)["metadata"].get("finalizers"))
    return Expect(s.delete(held), [blocker(hook, "admission-webhook", s.finalizer)])


@situation()
def two_webhooks_whose_services_are_gone(s):
    held = s.held("held")
    hooks = [
        s.webhook("configmaps", "UPDATE", client={"service": {"namespace": s.name, "name": name}})
        for name in ("one", "two")
    ]
    s.await_refusal(held)
    expected = [blocker(hook, "admission-webhook", s.finalizer) for hook in hooks]
    return Expect(s.delete(held), expected, remedy=-1)


@situation()
def dependent_that_a_policy_protects(s):
    if s.plane.request("GET", "/version")["gitVersion"].startswith("v1.29."):
        pytest.skip("Kubernetes has admission policies from 1.30")
    owner = s.config_map("owner")
    kept = s.config_map("kept", ownerReferences=[owned_by(owner)], labels={"keep": s.name})
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}
    constraints = {"resourceRules": [{**rule, "operations": ["DELETE"]}]}
    constraints["objectSelector"] = {"matchLabels": {"keep": s.name}}
    spec = {"matchConstraints": constraints, "validations": [{"expression": "false"}]}
    policy = s.make(ADMISSION, "ValidatingAdmissionPolicy", s.name, spec=spec)
    binding = {"policyName": s.name, "validationActions": ["Deny"]}
    s.make(ADMISSION, "ValidatingAdmissionPolicyBinding", s.name, spec=binding)
    s.await_refusal(kept, "DELETE")
    return Expect(s.delete(owner, "Foreground"), [blocker(policy, "admission-webhook")])


@situation()
def orphaning_that_a_webhook_stops(s):
    owner = s.config_map("owner")
    account = s.make("v1", "ServiceAccount", "child", meta={"ownerReferences": [owned_by(owner)]})
    hook = s.webhook("serviceaccounts", "UPDATE")
    s.await_refusal(account)

    def check(diagnosis):
        assert kinds_on_path(diagnosis) == ["ServiceAccount"]

    return Expect(s.delete(owner, "Orphan"), [blocker(hook, "admission-webhook")], check)


@situation()
def namespace_that_a_webhook_keeps_from_being_finalized(s):
    hook = s.webhook("namespaces/*", "UPDATE")
    s.await_refusal(s.namespace)
    return Expect(s.delete(s.namespace), [blocker(hook, "admission-webhook", "kubernetes")])
