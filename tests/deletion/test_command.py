"""`finis delete` in each of its forms."""

import asyncio
import json
import signal

import pytest

from finis import Conflict, NotFound
from finis.cli.root import run
from tests.deletion.scene import HOLD, config_map, gadget, manifest, names, stream
from tests.support import (
    eventually,
    rule,
    run_finis,
    start_finis,
    unique,
    user_with_role,
)
from tests.support.terminal import Terminal

HOSTILE = "[red]a\x1b[2J\x1b]0;x\x07 $(b),c=`d`"


def test_targets_by_name(scene):
    a, b = scene.add(config_map("a")), scene.add(gadget("b"))
    kept = scene.add(config_map("b"))
    report = scene.report("cm/a", "gadgets.v1.delete.finis.test/b", "ConfigMap/a", "cm/never")
    ref = {"apiVersion": "v1", "kind": "ConfigMap", "namespace": scene.namespace}
    assert {**ref, "name": "a", "uid": a["metadata"]["uid"]} in report["deleted"]
    assert names(report["deleted"]) == ["a", "b"]
    assert report["absent"] == [{**ref, "name": "never", "uid": None}]
    assert report["remaining"] == report["failed"] == []
    assert (scene.now(a), scene.now(b)) == (None, None)
    assert scene.is_intact(kept)

    scene.add(gadget("c"))
    assert "warning" not in scene.finis("gadget/c").stderr

    done = scene.finis("cm", "b", "a")
    assert done.stdout.splitlines() == [
        f"ConfigMap {scene.namespace}/b deleted",
        f"ConfigMap {scene.namespace}/a is already gone",
    ]


def test_by_label_in_many_namespaces_with_one_watch(scene, proxy):
    labels = {"labels": {"run": unique("run")}}
    spaces = [scene.namespace, *(unique("many") for _ in range(9))]
    for space in spaces[1:]:
        scene.plane.request("POST", "/api/v1/namespaces", {"metadata": {"name": space}})
    for space in spaces:
        scene.add(config_map("a", metadata={**labels, "namespace": space}))
    scene.add(manifest("v1", "Secret", "s", metadata=labels))
    kept = scene.add(config_map("other"))
    selector = f"run={labels['labels']['run']}"
    # In the foreground they linger, and so need a watch.
    args = ("-A", "delete", "cm,secret", "-l", selector, "--cascade=foreground")
    done = run_finis(*args, kubeconfig=proxy.kubeconfig)
    assert (done.returncode, done.stdout.count(" deleted\n")) == (0, 11)
    assert scene.is_intact(kept)
    (watch,) = proxy.requests(verb="watch", resource="configmaps")
    assert "labelSelector" not in watch.query


def test_many_objects_cost_one_watch_and_no_gets(scene, proxy):
    bodies = scene.add_all(gadget(f"w{i}", held=i < 5) for i in range(60))
    report = scene.report(
        "-f", "-", "--timeout", "0.1s", input=stream(*bodies), kubeconfig=proxy.kubeconfig, code=3
    )
    assert len(report["deleted"]) == 55
    assert names(d["object"] for d in report["remaining"]) == [f"w{i}" for i in range(5)]
    assert proxy.count(verb="delete") == 60
    (watch,) = proxy.requests(verb="watch")
    assert "PartialObjectMetadata" in watch.headers["Accept"]
    read = {request.name for request in proxy.requests(verb="get", resource="gadgets")}
    assert read <= {f"w{i}" for i in range(5)}


def test_manifests_in_old_versions_and_of_kinds_that_are_not_served(scene, tmp_path):
    budget = scene.add(manifest("policy/v1", "PodDisruptionBudget", "a", spec={}))
    (tmp_path / "old.json").write_text(stream({**budget, "apiVersion": "policy/v1beta1"}))
    (tmp_path / "deeper").mkdir()
    (tmp_path / "deeper/x.yml").write_text(stream(manifest("nowhere.test/v1", "Thing", "t")))
    done = scene.finis("-f", tmp_path, "-R", "-o", "json")
    report = json.loads(done.stdout)
    assert (done.returncode, names(report["deleted"])) == (0, ["a"])
    assert report["absent"] == [
        {
            "apiVersion": "nowhere.test/v1",
            "kind": "Thing",
            "namespace": None,
            "name": "t",
            "uid": None,
        }
    ]
    assert "x.yml, line 1: the cluster serves Thing (nowhere.test/v1) in no version" in done.stderr


def test_bad_input_anywhere_deletes_nothing(scene, tmp_path):
    first = scene.add(config_map("a"))
    (tmp_path / "a.json").write_text(stream(first))
    (tmp_path / "b.yaml").write_text("apiVersion: v1\nkind: ConfigMap\nmetadata:\n\tname: b\n")
    elsewhere = stream(first, config_map("b", metadata={"namespace": "other"}))
    for args, text, message in [
        (["-f", tmp_path], "", "b.yaml, line 4"),
        (["-f", "-"], elsewhere, "line 2: ConfigMap b is in namespace other, but -n says"),
        (["-f", "-"], stream(first, {**first, "kind": "Configmap"}), "is spelled ConfigMap"),
        (["cm/a", "secrt/b"], "", "did you mean secret"),
    ]:
        done = scene.finis(*args, input=text)
        assert (done.returncode, done.stdout) == (1, "")
        assert message in done.stderr
    assert scene.is_intact(first)


def test_one_refusal_does_not_stop_the_others_in_its_wave(scene):
    allowed, refused = scene.add(config_map("a")), scene.add(config_map("b"))
    rules = rule("get", "configmaps"), {**rule("delete", "configmaps"), "resourceNames": ["a"]}
    user = user_with_role(scene.plane, scene.namespace, *rules)
    report = scene.report("cm", "a", "b", kubeconfig=user, code=1)
    assert names(report["deleted"]) == ["a"]
    assert [entry["object"]["name"] for entry in report["failed"]] == ["b"]
    assert scene.now(allowed) is None
    assert scene.is_intact(refused)


def test_kinds_that_cannot_be_listed_are_unseen_and_no_failure(scene):
    scene.add(gadget("a"))
    rights = rule("get delete", "gadgets", scene.Gadget.group)
    report = scene.report(
        "gadget/a", kubeconfig=user_with_role(scene.plane, scene.namespace, rights)
    )
    assert names(report["deleted"]) == ["a"]
    assert "secrets" in [entry["resource"] for entry in report["unseen"]]


def test_it_says_what_it_waits_for_and_on_time_out_why(scene):
    scene.add(config_map("a", held=True))
    done = scene.finis("cm/a", "--timeout", "2s")
    assert done.returncode == 3
    assert f"waiting for ConfigMap {scene.namespace}/a: finalizer {HOLD}\n" in done.stderr
    assert "timed out after 2s with 1 object left" in done.stderr
    assert f"ConfigMap {scene.namespace}/a has been terminating" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_says_what_was_done_and_what_remains(scene, kubeconfig, ending):
    scene.add(config_map("held", held=True))
    quick = scene.add(config_map("quick"))
    args = ("delete", "cm", "held", "quick", "-n", scene.namespace, "--cascade=background")
    with start_finis(*args, kubeconfig=kubeconfig) as command:
        command.wait_for("waiting for")
        eventually(lambda: scene.now(quick) is None)
        command.process.send_signal(ending)
        assert command.wait() == 130
    assert "/quick deleted" in command.output
    assert f"/held is still being deleted: finalizer {HOLD}" in command.output
    assert "Traceback" not in command.output


def test_hostile_text_prints_as_text(scene, kubeconfig):
    role = manifest("rbac.authorization.k8s.io/v1", "Role", HOSTILE, held=True)
    scene.add(role)
    shown = "[red]a\\x1b[2J\\x1b]0;x\\x07 $(b),c=`d`"
    args = ("delete", "role", HOSTILE, "-n", scene.namespace)
    for extra in (["--dry-run"], ["--timeout=1.5s"]):
        done = run_finis(*args, *extra, kubeconfig=kubeconfig)
        assert shown in done.stdout
        assert not {"\x1b", "\x07"} & set(done.stdout + done.stderr)
    with Terminal(*args, kubeconfig=kubeconfig) as terminal:
        terminal.wait_for(shown)
        terminal.wait_for("0 of 1 gone")
        patch = '{"metadata":{"finalizers":null}}'
        scene.plane.kubectl("patch", "role", HOSTILE, "-n", scene.namespace, "-p", patch)
        assert terminal.wait() == 0
    assert "\x1b[2J" not in terminal.output
    assert "\x07" not in terminal.output


async def test_it_never_overtakes_a_confirmed_finalizer(scene, kube, proxy):
    """Each finalizer is sent when the DELETE of its object is, so the two meet in the server."""
    scene.add_all(gadget(f"w{i:03}") for i in range(300))
    objects = await kube.list(scene.Gadget)
    confirmed = set()

    async def hold(obj):
        patch = {"metadata": {"finalizers": [HOLD], "resourceVersion": obj.resource_version}}
        try:
            await kube.patch(obj, patch)
        except (Conflict, NotFound):
            return
        confirmed.add(obj.uid)

    by_name = {obj.name: obj for obj in objects}
    loop = asyncio.get_running_loop()
    racers = []

    def race(request):
        if obj := by_name.pop(request.name, None):
            racers.append(asyncio.run_coroutine_threadsafe(hold(obj), loop))
        return False

    proxy.fail(500, times=None, verb="delete", where=race)
    args = ("gadgets", "--all", "--timeout=0.1s")
    report = await asyncio.to_thread(scene.report, *args, kubeconfig=proxy.kubeconfig, code=3)
    await asyncio.gather(*map(asyncio.wrap_future, racers))
    left = await kube.list(scene.Gadget)
    print(f"{len(confirmed)} of {len(racers)} finalizers were confirmed")
    assert len(racers) == 300
    assert confirmed, "no finalizer won its race, so the test shows nothing"
    assert {obj.uid for obj in left} == confirmed
    assert all(obj.deleting for obj in left)
    assert {entry["object"]["uid"] for entry in report["remaining"]} == confirmed


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "say what to delete"),
        ("cm", "add names, -l SELECTOR or --all"),
        ("cm a --all", "names do not go with"),
        ("cm a -A", "names do not go with"),
        ("cm -l a=b --all", "not both"),
        ("cm --all -A -n x", "contradict"),
        ("-f a.yaml b.yaml", "each file needs an -f"),
        ("-f a.yaml -A", "do not go with"),
        ("cm/a -R", "-R goes only with -f"),
        ("cm/a b", "cannot place 'b'"),
        ("cm/a --dry-run --yes", "contradict"),
        ("cm/a --timeout soon", "no duration"),
        ("cm/a -o yaml", "not one of 'json', 'name'"),
        ("cm --selector=", "would match everything"),
        ("cm --all --namespace=", "no namespace"),
    ],
)
def test_wrong_usage(args, message, capsys):
    assert run(["delete", *args.split()]) == 2
    assert message in capsys.readouterr().err
