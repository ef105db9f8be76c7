"""`finis why` and `finis stuck` as their users meet them."""

import asyncio
import json
import re
import shlex
import subprocess
import sys
from typing import get_args

import pytest

import finis
from finis._diagnosis.result import Cause
from finis.kinds import ConfigMap
from finis.testing import FaultProxy
from tests.diagnosis.scene import Scene, blocker, blockers_of, owned_by, stamp
from tests.support import ROOT, eventually, rule, run_finis, unique, until, user_with_role
from tests.support.terminal import Terminal

READ = rule("get list watch", "*", group="*")


@pytest.fixture
def scene(own_plane):
    with Scene(own_plane) as scene:
        yield scene


def run(scene, *arguments, kubeconfig=None, code=0):
    done = run_finis(*arguments, kubeconfig=kubeconfig or scene.plane.kubeconfig)
    assert done.returncode == code, done.stderr
    return done


def stuck(scene, *arguments, **options):
    done = run(scene, "stuck", "--older-than", "0s", "-o", "json", *arguments, **options)
    return json.loads(done.stdout)


def names(report):
    return sorted(diagnosis["object"]["name"] for diagnosis in report["stuck"])


def test_they_change_nothing_not_even_the_live_objects_that_they_dry_run(scene):
    crd = scene.crd("Shelf")
    owner = scene.config_map("owner")
    live = [scene.held("live"), scene.custom("Shelf", "top"), scene.namespace, crd]
    ending = scene.delete(scene.pod("ending", scene.node(ready=False)))
    held = scene.held("held", ownerReferences=[owned_by(owner)])
    scene.delete(owner, "Foreground")
    scene.await_deleting(held)
    eventually(lambda: scene.read(ending)["metadata"]["deletionTimestamp"] < stamp(-2))
    user = unique("auditor")
    kubeconfig = scene.plane.user_kubeconfig(user, group="system:masters")
    # It lets everything through, so a write that was not a dry run would land.
    everything = {"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]}
    hook = scene.webhook(
        "*",
        "*",
        client=scene.answering({"allowed": True}),
        rules=[{**everything, "operations": ["UPDATE", "DELETE"]}],
        failurePolicy="Ignore",
    )

    def metadata():
        fields = ("uid", "finalizers", "deletionTimestamp", "deletionGracePeriodSeconds")
        found = [scene.read(obj)["metadata"] for obj in (*live, owner, held, ending)]
        return [[meta.get(field) for field in fields] for meta in found]

    before, version = metadata(), scene.read(live[0])["metadata"]["resourceVersion"]
    assert scene.why(live[0], kubeconfig=kubeconfig)["blockers"][0]["cause"] == "not-deleting"
    for obj in live[1:]:
        assert blockers_of(scene.diagnose(obj, kubeconfig)) == [blocker(obj, "not-deleting")]
    assert names(stuck(scene, "-n", scene.name, kubeconfig=kubeconfig)) == [
        "ending",
        "held",
        "owner",
    ]
    assert metadata() == before
    assert scene.read(live[0])["metadata"]["resourceVersion"] == version
    writes = {
        (event["verb"], event["objectRef"]["name"])
        for event in scene.plane.audit_events()
        if event["user"]["username"] == user and event["verb"] not in ("get", "list")
    }
    assert {("delete", obj["metadata"]["name"]) for obj in live} <= writes
    assert {("patch", "held"), ("delete", "ending")} <= writes
    scene.delete(hook)


def test_a_terminating_namespace_survives_the_dry_run_of_its_last_step(scene):
    scene.webhook("namespaces/finalize", "UPDATE", failurePolicy="Ignore")
    held = scene.held("held")
    scene.delete(scene.namespace)
    scene.await_deleting(held)
    assert blockers_of(scene.diagnose(scene.namespace)) == [
        blocker(held, "finalizer", scene.finalizer)
    ]
    assert any("/finalize?" in event["requestURI"] for event in scene.plane.audit_events())
    assert scene.read(scene.namespace)["spec"]["finalizers"] == ["kubernetes"]


def test_a_live_object_whose_delete_is_refused_names_the_webhook(scene):
    live = scene.config_map("live")
    hook = scene.webhook("configmaps", "DELETE")
    scene.await_refusal(live, "DELETE")
    diagnosis = scene.diagnose(live)
    assert (diagnosis["deleting"], blockers_of(diagnosis)) == (
        False,
        [blocker(hook, "admission-webhook")],
    )


def test_a_reader_of_one_namespace_gets_a_partial_answer_and_is_told_so(scene):
    reader = user_with_role(scene.plane, scene.name, READ)
    owner, name = scene.config_map("owner"), unique("janitor")
    held = scene.config_map("held", ownerReferences=[owned_by(owner)])
    scene.patch(held, {"metadata": {"finalizers": [scene.finalizer]}}, manager=name)
    scene.lease(name, "anyone", renewed=-3600)
    scene.delete(owner, "Foreground")
    scene.await_deleting(held)
    assert scene.diagnose(owner)["blockers"][0]["owner"]["state"] == "gone"

    diagnosis = scene.why(owner, kubeconfig=reader)
    assert blockers_of(diagnosis) == [blocker(held, "finalizer", scene.finalizer)]
    assert diagnosis["blockers"][0]["owner"]["state"] == "unknown"
    assert "leases.coordination.k8s.io" in {entry["resource"] for entry in diagnosis["unseen"]}
    report = stuck(scene, kubeconfig=reader)
    assert names(report) == ["held", "owner"]
    assert "configmaps" in {entry["resource"] for entry in report["unseen"]}
    denied = run(scene, "why", "-n", "default", "cm/any", kubeconfig=reader, code=1)
    assert "forbidden" in denied.stderr


def test_a_reader_who_cannot_get_the_namespace_still_learns_what_is_stuck_in_it(scene):
    reader = user_with_role(scene.plane, scene.name, rule("get list", "configmaps"))
    held = scene.delete(scene.held("held"))
    diagnosis = scene.diagnose(scene.namespace, reader)
    assert diagnosis["exists"] is None
    assert blockers_of(diagnosis) == [blocker(held, "finalizer", scene.finalizer)]


def test_hostile_text_prints_as_text_and_is_quoted_in_remedies(scene, tmp_path):
    trap = tmp_path / "sprung"
    name = "[bold]a b';$(touch $TRAP)`touch $TRAP`\x1b[2J\x9b\u202e\nFix: rm"
    meta = {"finalizers": [scene.finalizer]}
    role = scene.make("rbac.authorization.k8s.io/v1", "Role", name, meta=meta)
    about = {"kind": "Role", "namespace": scene.name, "uid": role["metadata"]["uid"]}
    message = "[red]alarm[/] :smile: \x1b]0;title\x07\r"
    scene.make("v1", "Event", "e", involvedObject=about, type="Warning", message=message)
    scene.plane.kubectl("delete", "-n", scene.name, "roles", "--all", "--wait=false")

    with Terminal("why", "-n", scene.name, f"role/{name}", kubeconfig=scene.plane.kubeconfig) as t:
        assert t.wait() == 0
    assert "\x1b[1m" in t.output
    shown = re.sub(r"\x1b\[[0-9;]*m|\r(?=\n)", "", t.output)
    piped = run(scene, "stuck", "-n", scene.name, "--older-than", "0s").stdout
    for text in (shown, piped):
        assert all(line.isprintable() for line in text.split("\n"))
        assert "[bold]a" in text and "[red]alarm[/] :smile:" in text and r"\x1b[2J" in text
        assert not re.search(r"^Fix: rm", text, re.MULTILINE)

    (diagnosis,) = stuck(scene, "roles", "-n", scene.name)["stuck"]
    command = diagnosis["blockers"][0]["remedies"][0]["command"]
    assert shlex.split(command)[2] == f"roles.rbac.authorization.k8s.io/{name}"
    (line,) = (line.strip() for line in shown.split("\n") if "finis sweep" in line)
    scene.paste(line, "bash", TRAP=str(trap))
    assert scene.plane.kubectl("get", "-n", scene.name, "roles", "-o", "name") == ""
    assert not trap.exists()


def test_remedies_reach_the_cluster_that_was_asked_about(scene, tmp_path):
    kubeconfig = tmp_path / "my config"
    kubeconfig.write_bytes(scene.plane.kubeconfig.read_bytes())
    context = scene.plane.kubectl("config", "current-context").strip()
    held = scene.delete(scene.held("held"))
    other = scene.delete(scene.held("other"))
    diagnosis = scene.why(held, "--kubeconfig", kubeconfig, "--context", context)
    command = diagnosis["blockers"][0]["remedies"][0]["command"]
    assert f"--context={context}" in shlex.split(command)
    scene.paste(command, KUBECONFIG=str(tmp_path / "absent"))
    assert scene.read(held) is None
    assert scene.read(other)


def test_stuck_groups_by_root_cause_and_filters_by_type_and_age(scene):
    for number in range(30):
        scene.plane.request("DELETE", scene.path(scene.held(f"held-{number}")))
    scene.delete(scene.pod("stranded", scene.node(ready=False)))
    scene.held("live")
    here = ("-n", scene.name)
    text = run(scene, "stuck", *here, "--older-than", "0s", "--fail", code=3).stdout
    assert text.startswith("31 objects stuck, with 2 root causes.\n\n30 ConfigMaps ")
    assert len(text.splitlines()) <= 24
    assert names(stuck(scene, "pods", *here, "--fail", code=3)) == ["stranded"]
    assert (
        run(scene, "stuck", *here, "--older-than", "1h", "--fail").stdout == "Nothing is stuck.\n"
    )


def test_the_requests_of_stuck_do_not_grow_with_the_objects(scene):
    scene.crd("Crate")
    scene.webhook("crates", "UPDATE", group=scene.group, failurePolicy="Ignore")
    crates = f"/apis/{scene.group}/v1/namespaces/{scene.name}/crates"

    def requests(first, last):
        for number in range(first, last):
            metadata = {"name": f"crate-{number}", "finalizers": [scene.finalizer]}
            head = {"apiVersion": f"{scene.group}/v1", "kind": "Crate"}
            scene.plane.request("POST", crates, {**head, "metadata": metadata})
        scene.plane.request("DELETE", crates)
        with FaultProxy(scene.plane.kubeconfig) as proxy:
            assert len(stuck(scene, "-n", scene.name, kubeconfig=proxy.kubeconfig)["stuck"]) == last
            (secrets,) = proxy.requests(resource="secrets")
            assert "PartialObjectMetadata" in secrets.headers["Accept"]
            return proxy.count()

    assert requests(0, 25) == requests(25, 150)


def test_an_absent_object_is_an_answer(scene):
    absent = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "none"}}
    diagnosis = scene.why(absent)
    assert (diagnosis["object"]["uid"], diagnosis["deleting"], diagnosis["blockers"]) == (
        None,
        False,
        [],
    )


@pytest.mark.parametrize(
    ("arguments", "code", "saying"),
    [
        (["why", "pods"], 2, "name one object"),
        (["why", "all/x"], 2, "several types"),
        (["why", "deploymnet/x"], 1, "did you mean"),
        (["stuck", "pod/x"], 2, "finis why pod/"),
    ],
)
def test_bad_usage_names_the_cause(own_plane, arguments, code, saying):
    done = run_finis(*arguments, kubeconfig=own_plane.kubeconfig)
    assert (done.returncode, done.stdout) == (code, "")
    assert saying in done.stderr


@pytest.mark.parametrize(
    ("stop", "reason", "advice"),
    [(finis.Blocked, "Blocked", "Do what {} said"), (finis.Wait, "Waiting", "Give {} time")],
)
async def test_the_reason_of_a_finis_controller_is_shown(scene, stop, reason, advice):
    async def cleanup(obj, ctx):
        raise stop("take the tape out first")

    name = unique("tapes")
    controller = finis.Controller(
        name, ConfigMap, when="tape", finalizers=[finis.Finalizer(scene.finalizer, cleanup)]
    )
    tape = scene.config_map("tape", labels={"tape": "1"})
    async with finis.connect(scene.plane.kubeconfig, namespace=scene.name) as kube:

        async def explained():
            diagnosis = await kube.why(ConfigMap, "tape")
            return diagnosis.blockers[0].said and diagnosis

        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(finis.serve(controller, kube=kube, namespace=scene.name))
            await until(lambda: scene.read(tape)["metadata"].get("finalizers"))
            scene.delete(tape)
            shown = finis.names.REASON_ANNOTATION + name
            await until(lambda: shown in scene.read(tape)["metadata"].get("annotations", {}))
            diagnosis = await until(explained)
            running.cancel()
    (found,) = diagnosis.blockers
    assert found.owner.manager == name
    assert (found.owner.state, found.remedies) == ("alive", ())
    assert found.said[0] == (name, reason, "take the tape out first")
    assert found.advice.startswith(advice.format(name))
    assert "take the tape out first" in str(diagnosis)


def test_a_check_that_cannot_look_fails_and_python_gets_the_same_as_data(scene):
    scene.delete(scene.held("uploads"))
    blind = user_with_role(scene.plane, scene.name, rule("get list", "pods"))
    arguments = ("stuck", "-n", scene.name, "--older-than", "0s", "--fail")
    assert "cannot tell" in run(scene, *arguments, kubeconfig=blind, code=1).stderr
    for kubeconfig, found in ((blind, []), (scene.plane.kubeconfig, ["uploads"])):
        with finis.sync.connect(kubeconfig) as kube:
            report = kube.stuck(namespace=scene.name, older_than=0)
        assert [diagnosis.object.name for diagnosis in report.stuck] == found
        assert ("configmaps" in dict(report.unseen)) == (not found)


def test_the_example_in_the_docs_runs(scene):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/why.md").read_text(), re.DOTALL)
    scene.delete(scene.held("settings"))
    done = subprocess.run(
        [sys.executable, "-c", example.replace('"shop"', repr(scene.name))],
        env=scene.plane.environment(),
        capture_output=True,
        text=True,
    )
    assert f"finalizer {scene.finalizer}" in done.stdout, done.stderr
    assert "finis sweep configmaps/settings" in done.stdout


def test_the_docs_have_a_section_for_each_cause():
    sections = re.findall(r"^### `(.+)`$", (ROOT / "docs/why.md").read_text(), re.MULTILINE)
    assert sections == list(get_args(Cause))
