"""Random replies give the same children under both apply strategies, and across moves."""

import base64
import os
import random

import pytest

from tests.metacontroller.rig import RECORD, Rig, manifest, rule, uid
from tests.support import eventually, new_namespace

METHODS = ["OnDelete", "InPlace", "Recreate", "RollingInPlace", "RollingRecreate"]
KINDS = ["ConfigMap", "Secret", "PodTemplate", "Part", "Pod"]
STEPS = 5


def some(rng, items):
    return rng.sample(list(items), rng.randint(0, len(items)))


def fields(rng, **choices):
    return {name: choices[name] for name in some(rng, choices)}


def texts(rng):
    return {key: rng.choice(["1", "2", "", "é<"]) for key in some(rng, "abc")}


def pod_spec(rng):
    def container(name):
        env = [{"name": key, "value": rng.choice("12")} for key in some(rng, "ABC")]
        ports = [{"containerPort": port} for port in some(rng, [80, 81, 82])]
        limits = {"limits": {"cpu": rng.choice(["1000m", "1", "500m"])}}
        probe = {"exec": {"command": ["true"]}}
        rest = fields(rng, env=env, ports=ports, resources=limits, livenessProbe=probe)
        return {
            "name": name,
            "image": rng.choice(["one:1", "two:1"]),
            "args": some(rng, "xy"),
            **rest,
        }

    return {
        "containers": [container(name) for name in some(rng, "pqr") or "p"],
        **fields(
            rng,
            tolerations=[{"key": key, "operator": "Exists"} for key in some(rng, "st")],
            volumes=[{"name": name, "emptyDir": {}} for name in some(rng, "uv")] or None,
            nodeSelector=dict.fromkeys(some(rng, "ab"), "1"),
            terminationGracePeriodSeconds=rng.choice([5, 5.0, None]),
        ),
    }


def reply(call):
    """The same for the same method and step. A child often stays as it was."""
    spec = call.parent["spec"]
    name, children = call.parent["metadata"]["name"], []
    for kind in KINDS if "Recreate" in spec["method"] else KINDS[:-1]:
        rng = random.Random(f"{spec['seed']} {name} {kind}")
        rng = random.Random(rng.random() + sum(rng.random() < 0.8 for _ in range(spec["step"])))
        items = [{"name": key, **texts(rng)} for key in some(rng, "xyz")]
        body = {
            "ConfigMap": fields(rng, data=texts(rng)),
            "Secret": fields(
                rng, stringData=texts(rng), data={"a": base64.b64encode(b"3").decode()}
            ),
            "PodTemplate": {"template": {"spec": pod_spec(rng)}},
            "Part": {"spec": fields(rng, items=items, map=texts(rng), n=rng.choice([1, 1.0, 0.5]))},
            "Pod": {"spec": {**pod_spec(rng), "automountServiceAccountToken": False}},
        }[kind]
        labels = {key: rng.choice(["1", "2"]) for key in some(rng, "ab")}
        metadata = fields(rng, labels=labels, annotations=texts(rng), creationTimestamp=None)
        if rng.random() < 0.9:
            children.append(manifest(kind, name, metadata, **body))
    return {"children": children}


def children(rig):
    found = {}
    for kind in KINDS:
        for child in rig.list(kind, "controller-uid"):
            metadata = child.pop("metadata")
            del metadata["labels"]["controller-uid"]
            child.pop("status", None)
            annotations = {k: v for k, v in metadata.get("annotations", {}).items() if k != RECORD}
            found[kind, metadata["name"]] = metadata["labels"], annotations, child
    return found


def poked(rig, token):
    return {uid(call.parent) for call in rig.hooks.calls() if token.encode() in call.text}


def has_rolled_out(rig, step):
    statuses = [parent.get("status", {}) for parent in rig.list("Widget")]
    return all(
        status.get("observedGeneration") == step + 1
        and all(condition["status"] == "True" for condition in status.get("conditions", ()))
        for status in statuses
    )


@pytest.mark.parametrize("seed", [int(os.environ.get("FINIS_SEED", 2))])
def test_both_strategies_give_the_same_children_and_then_write_nothing(idle, seed):
    others = (Rig(idle.plane, new_namespace(idle.plane), idle.proxy, idle.hooks) for _ in "ab")
    merging, applying, moving = rigs = [idle, *others]
    parents = []
    try:
        for rig in rigs:
            eventually(lambda rig=rig: rig.get("ServiceAccount", "default"))
            for method in METHODS:
                labels = {"method": method}
                rules = (rule(kind, method) for kind in KINDS)
                rig.composite(*rules, parent=rig.parents(labels=labels), sync=reply)
                spec = {"method": method, "seed": seed, "step": 0}
                parents.append(
                    (rig, rig.parent(method.lower(), "Widget", {"labels": labels}, spec=spec))
                )
        merging.start(namespace=merging.namespace)
        applying.start(namespace=applying.namespace, server_side_apply=True)
        for step in range(STEPS):
            moving.stop()
            for rig, parent in parents:
                rig.patch(parent, {"spec": {"step": step}})
            moving.start(namespace=moving.namespace, server_side_apply=step in (1, 2, 4))
            for rig in rigs:
                eventually(lambda rig=rig, step=step: has_rolled_out(rig, step))

            def agreed():
                expected = children(merging)
                for found in map(children, (applying, moving)):
                    for key in found.keys() | expected.keys():
                        assert found.get(key) == expected.get(key), (
                            key,
                            found.get(key),
                            expected.get(key),
                        )
                return expected

            eventually(agreed)
        idle.rest()
        idle.proxy.forget()
        # A parent's second pass shows that its first has ended.
        for token in ("first-poke", "second-poke"):
            for rig, parent in parents:
                rig.patch(parent, {"metadata": {"annotations": {"poke": token}}})
            eventually(lambda token=token: len(poked(idle, token)) == len(parents))
        assert idle.writes() == []
        assert [event["message"] for rig, parent in parents for event in rig.events(parent)] == []
    finally:
        applying.close(), moving.close()
