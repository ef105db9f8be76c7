"""In the Go program's place: its command, its arguments, and a role with only the verbs it uses.

With FINIS_METACONTROLLER_CHART set to the folder of its Helm chart, that is rendered too.
"""

import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.metacontroller.rig import GROUP, config_map, finalizer, manifest, rule, uid
from tests.support import ROOT, eventually, user_with_role
from tests.support import rule as allow
from tests.support.command import FINIS, Background
from tests.support.helm import helm_binary

CHART = os.environ.get("FINIS_METACONTROLLER_CHART")
ROLE = [
    allow("list watch", "*", "metacontroller.k8s.io"),
    allow("create update delete", "controllerrevisions", "metacontroller.k8s.io"),
    allow("get list watch update", "widgets widgets/status widgets/finalizers", GROUP),
    allow("list watch create delete", "configmaps"),
    allow("list watch", "secrets"),
    allow("create patch", "events"),
]
ARGUMENTS = ["--zap-log-level=4", "--discovery-interval=20s", "--health-probe-bind-address=:8081"]


def test_no_verb_is_needed_that_the_go_program_does_without(idle, monkeypatch, caplog):
    def sync(call):
        child = config_map("a", v=call.parent["spec"]["v"], empty=None)
        return {"children": [child], "status": {"seen": True}}

    rig = idle
    monkeypatch.setattr("finis._loop.record.youth.WINDOW", 1)
    rig.create(manifest("Secret", "s", stringData={"token": "t"}))
    token = {"secretRef": {"name": "s", "namespace": rig.namespace, "key": "token"}}
    controller = rig.composite(
        rule("ConfigMap", "RollingRecreate"),
        sync=rig.hook("sync", sync, authorization=token),
        finalize={"finalized": True},
    )
    rig.decorator(sync=rig.hook("label", {"labels": {"decorated": "yes"}}))
    parent = rig.parent(spec={"v": "1"})
    rig.start(kubeconfig=user_with_role(rig.plane, None, *ROLE))
    child = rig.wait("ConfigMap", "a")
    assert rig.finalizers(parent) == [finalizer(controller)]
    eventually(lambda: rig.field(parent, "metadata", "labels", "decorated"))

    rig.patch(child, {"metadata": {"labels": {"theirs": "1"}}})
    rig.poke(parent)
    assert uid(rig.read(child)) == uid(child)
    rig.patch(parent, {"spec": {"v": "2"}})
    eventually(lambda: rig.field(child, "data", "v") == "2")
    rig.delete(parent)
    eventually(lambda: rig.read(parent) is None)
    assert rig.hooks.calls("finalize") and rig.events(parent, "SyncError") == []
    assert "orphan" not in caplog.text


def rendered(values):
    """The container and the role that the chart gives, with the values in the docs on top."""
    page = (ROOT / "docs" / "metacontroller.md").read_text()
    ours = re.search(r"```yaml\n(image:.*?)```", page, re.DOTALL)[1]
    command = [helm_binary(), "template", "metacontroller", CHART, "-f", values, "-f", "-"]
    text = subprocess.run(command, input=ours, text=True, check=True, capture_output=True).stdout
    found = {(d["kind"], d["metadata"]["name"]): d for d in yaml.safe_load_all(text) if d}
    ((name, workload),) = ((name, d) for (kind, name), d in found.items() if kind == "StatefulSet")
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "{repository}:{tag}".format(**yaml.safe_load(ours)["image"])
    return container["command"], container["args"], found["ClusterRole", name]["rules"]


def values_files():
    # The first runs a Go debugger. The second's role is empty until a cluster aggregates it.
    unfit = ("debug-values.yaml", "rbac-aggregation-rule-values.yaml")
    files = [Path(CHART, "values.yaml"), *sorted(Path(CHART).glob("ci/*.yaml"))] if CHART else []
    return [pytest.param(path, id=path.stem) for path in files if path.name not in unfit]


@pytest.mark.parametrize("values", [pytest.param(None, id="narrow"), *values_files()])
def test_the_images_command_with_the_charts_arguments_and_role(idle, values):
    rig = idle
    (command,), arguments, role = (
        rendered(values) if values else (["/usr/bin/metacontroller"], ARGUMENTS, ROLE)
    )
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text()
    script = ROOT / re.search(rf"^COPY (\S+) {command}$", dockerfile, re.MULTILINE)[1]
    if values:
        # All that the chart's narrowest example allows is a Service for a StatefulSet.
        parents = rig.parents("StatefulSet")
        template = {"metadata": {"labels": {"a": "b"}}}
        template["spec"] = {"containers": [{"name": "c", "image": "i"}]}
        spec = {"replicas": 0, "selector": {"matchLabels": {"a": "b"}}, "template": template}
        rig.parent(kind="StatefulSet", spec=spec)
        child = manifest("Service", "a", spec={"clusterIP": "None"})
    else:
        parents, child = rig.parents(), config_map("a")
        rig.parent()
    rig.decorator(rule(child["kind"]), resources=[parents], sync={"attachments": [child]})
    # A later flag wins. These keep it on loopback, and off other tests' controllers.
    confined = [
        "--health-probe-bind-address=127.0.0.1:0",
        "--metrics-address=0",
        f"--target-label-selector={rig.selector}",
    ]
    kubeconfig = user_with_role(rig.plane, None, *role)
    env = {"PATH": f"{FINIS.parent}:{os.environ['PATH']}"}
    with Background(["sh", script, *arguments, *confined], kubeconfig=kubeconfig, env=env) as it:
        rig.wait(child["kind"], "a")
        address = re.search(r"http://127\.0\.0\.1:\d+", it.output)[0]
        for probe in ("healthz", "readyz"):
            with urllib.request.urlopen(f"{address}/{probe}") as reply:
                assert reply.status == 200
        assert it.terminate() == 0
    assert "error" not in {json.loads(line)["level"] for line in it.output.splitlines()}
