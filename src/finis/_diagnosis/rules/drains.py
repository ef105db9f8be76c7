"""A Node, or the object that stands for its machine, waits until its Pods have been evicted."""

from __future__ import annotations

from finis import kinds
from finis._base.objects import Object
from finis._base.selectors import Selector
from finis._base.text import some_of
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import remedies
from finis._diagnosis.rules.step import Step, combine
from finis._graph.fields import condition, dig, entries, is_a
from finis._graph.inquiry import Get, Inquiry, Listing, each

_NO_EVICTION = ("/do-not-disrupt", "/do-not-evict")


def drain(inquiry: Inquiry, obj: Object, whole: Object | None, finalizer: str) -> Step:
    name = dig(whole, "status", "nodeRef", "name") or dig(whole, "status", "nodeName")
    name = obj.name if is_a(obj, kinds.Node) else name
    node = inquiry.peek(Get(kinds.Node, None, name)).one if name and isinstance(name, str) else None
    # Whoever drains a Node first keeps new Pods off it.
    if not node or not (dig(node, "spec", "unschedulable") or entries(node, "spec", "taints")):
        return Step()
    on_node = Listing(kinds.Pod, field_selector=f"spec.nodeName={node.name}")
    pods = [pod for pod in inquiry.ask(on_node).objects if _is_evicted(pod, node.name)]
    refused: dict[Object, list[Object]] = {}
    staying = [pod for pod in pods if not pod.deleting]
    for pod, budgets in zip(staying, each(lambda p: _refusing(inquiry, p), staying), strict=True):
        for budget in budgets:
            refused.setdefault(budget, []).append(pod)
    return combine(
        Step(tuple(_budget(inquiry, b, held, node, finalizer) for b, held in refused.items())),
        Step(tuple(b for pod in staying for b in _marked(pod, node, finalizer))),
        Step(leads=tuple(pod for pod in pods if pod.deleting)),
    )


def _is_evicted(pod: Object, node: str) -> bool:
    return (
        dig(pod, "spec", "nodeName") == node
        and dig(pod, "status", "phase") not in ("Succeeded", "Failed")
        and not (pod.controller and pod.controller.kind in ("DaemonSet", "Node"))
        and "kubernetes.io/config.mirror" not in pod.annotations
    )


def _refusing(inquiry: Inquiry, pod: Object) -> list[Object]:
    """The budgets for whose sake the eviction API refuses this Pod."""
    if dig(pod, "status", "phase") == "Pending":
        return []
    covering = [
        budget
        for budget in inquiry.ask(Listing(kinds.PodDisruptionBudget, pod.namespace)).objects
        if (selector := dig(budget, "spec", "selector")) is not None
        and Selector(selector).matches(pod.labels)
    ]
    # It evicts no Pod that has two budgets, whatever they allow.
    if len(covering) != 1:
        return covering
    status = dig(covering[0], "status") or {}
    if condition(pod, "Ready").get("status") != "True" and (
        dig(covering[0], "spec", "unhealthyPodEvictionPolicy") == "AlwaysAllow"
        or status.get("currentHealthy", 0) >= status.get("desiredHealthy", 0) > 0
    ):
        return []
    return [] if status.get("disruptionsAllowed") else covering


def _budget(
    inquiry: Inquiry, budget: Object, pods: list[Object], node: Object, finalizer: str
) -> Blocker:
    status = dig(budget, "status") or {}
    why = f"{status.get('currentHealthy', 0)} healthy, {status.get('desiredHealthy', 0)} required"
    advice = "Bring up another healthy replica on another Node, or lower the budget."
    if status.get("disruptionsAllowed"):
        why, advice = "another budget covers the same Pods", "Leave each Pod one budget."
    risk = "Deleting ignores the budget, so what they serve may be down until they are replaced."
    return Blocker(
        budget.ref,
        "disruption-budget",
        finalizer,
        detail=f"it keeps {some_of(pods, 2)} from being evicted from {node} ({why})",
        advice=advice,
        remedies=tuple(
            remedies.delete(inquiry.evidence, pod.ref, "Delete the Pods", risk) for pod in pods
        ),
    )


def _marked(pod: Object, node: Object, finalizer: str) -> list[Blocker]:
    return [
        Blocker(
            pod.ref,
            "in-use",
            finalizer,
            detail=f"its annotation {key} keeps it from being evicted from {node}",
            advice="Wait for it to end, or remove that annotation.",
        )
        for key, value in pod.annotations.items()
        if key.endswith(_NO_EVICTION) and value == "true"
    ]
