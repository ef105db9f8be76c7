"""`finis sweep` and `finis restore`, as a person runs them."""

import json
import shlex
import signal
from pathlib import Path

import pytest

from tests.support import (
    create,
    eventually,
    install_crd,
    path_of,
    rule,
    start_finis,
    unique,
    user_with_role,
)
from tests.support.terminal import Terminal
from tests.sweep.scene import OLD, OTHER, entries, finalizers_at, names, owned_by


def test_plan_refusal_sweep_and_the_printed_undo(scene, cli, tmp_path, kubeconfig):
    scene.add("live", OTHER, OLD, "third.example.com/x", body={"data": {"url": "s3://live"}})
    scene.add("bystander", OTHER)
    sweep = ("sweep", "-n", scene.namespace, "--finalizer", OLD, "--kubeconfig", kubeconfig)

    refused = cli(*sweep, code=2, kubeconfig=None)
    assert f"ConfigMap {scene.namespace}/live" in refused.stdout
    assert "cannot be undone" not in refused.stdout
    assert "--yes" in refused.stderr
    assert scene.held("live") == [OTHER, OLD, "third.example.com/x"]
    assert not (tmp_path / "finis").exists()

    done = cli(*sweep, "--yes", kubeconfig=None)
    assert scene.all_held() == {"live": [OTHER, "third.example.com/x"], "bystander": [OTHER]}
    assert scene.events("FinalizerSwept") == [("live", f"Removed {OLD}")]
    [journal] = (tmp_path / "finis").iterdir()
    assert journal.stat().st_mode & 0o777 == 0o600
    [entry] = entries(journal)
    assert (entry["version"], entry["finalizers"]) == (1, [OLD])
    assert entry["before"]["data"] == {"url": "s3://live"}

    undo = shlex.split(done.stdout.partition("To undo: finis ")[2])
    cli(*undo, code=2, kubeconfig=None)
    assert OLD not in scene.held("live")
    cli(*undo, "--yes", kubeconfig=None)
    assert scene.held("live") == [OTHER, "third.example.com/x", OLD]


def test_it_asks_on_a_terminal(scene, kubeconfig, journal):
    scene.add("a", OLD)
    sweep = ("sweep", "cm", "-n", scene.namespace, "--finalizer", OLD, "--journal", journal)
    for answer, code, left in (("", 2, [OLD]), ("y", 0, [])):
        with Terminal(*sweep, kubeconfig=kubeconfig) as terminal:
            terminal.wait_for("Remove them? [y/N]")
            terminal.type(f"{answer}\n")
            assert (terminal.wait(), scene.held("a")) == (code, left)


def test_the_plan_tells_what_vanishes_and_restore_lists_it(scene, cli, journal):
    parent = scene.add("parent", OLD, deleting=True)
    keeper = scene.add("keeper", OLD)
    child = scene.add("child", plural="secrets", ownerReferences=owned_by(parent))
    scene.add("grandchild", ownerReferences=owned_by(child))
    scene.add("shared", ownerReferences=owned_by(parent) + owned_by(keeper))
    held = scene.add("held", OLD, OTHER, deleting=True)
    scene.add("safe", ownerReferences=owned_by(held))
    sweep = ("sweep", "cm", "-n", scene.namespace, "--finalizer", OLD, "--journal", journal)

    preview = cli(*sweep, "--dry-run", "-o", "json")
    plan = json.loads(preview.stdout)
    assert names(plan["changed"]) == ["held", "keeper", "parent"]
    assert names(plan["vanishes"]) == ["parent"]
    assert names(plan["cascades"]) == ["child", "grandchild"]
    assert (plan["journal"], journal.exists(), scene.held("keeper")) == (None, False, [OLD])
    marked = [
        line.split()[1] for line in preview.stderr.splitlines() if "; cannot be undone" in line
    ]
    assert marked == [f"{scene.namespace}/parent", f"{scene.namespace}/held"]

    result = json.loads(cli(*sweep, "--yes", "-o", "json").stdout)
    assert result == plan | {"journal": str(journal)}
    eventually(lambda: scene.held("grandchild") is None)
    assert scene.all_held() == {"keeper": [], "shared": [], "held": [OTHER], "safe": []}

    restored = json.loads(cli("restore", journal, "--yes", "-o", "json", code=1).stdout)
    assert names(restored["changed"]) == ["keeper"]
    reasons = {each["object"]["name"]: each["reason"] for each in restored["failed"]}
    assert reasons.keys() == {"held", "parent"}
    assert "being deleted" in reasons["held"]
    assert "gone" in reasons["parent"]


def test_scope_with_custom_and_cluster_scoped_kinds(scene, cli, control_plane):
    kind = install_crd(control_plane, "sweep.example.com/v1", "Region", namespaced=False)
    mine = f"{unique('scope')}.example.com/x"
    paths = []
    for name in (unique("a"), unique("b")):
        metadata = {"name": name, "finalizers": [mine]}
        region = {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata}
        paths.append(path_of(control_plane, create(control_plane, region)))
    scene.add("here", mine)
    sweep = ("sweep", "--finalizer", mine, "--yes")

    assert "would not limit" in cli(*sweep, "regions", "-n", scene.namespace, code=2).stderr
    done = cli(*sweep, f"regions.sweep.example.com/{Path(paths[0]).name}", "cm/here")
    assert "there is no ConfigMap here in namespace default" in done.stderr
    assert [finalizers_at(control_plane, path) for path in paths] == [[], [mine]]
    assert scene.held("here") == [mine]
    cli(*sweep, "-A")
    assert (finalizers_at(control_plane, paths[1]), scene.held("here")) == ([], [])


def test_prefix_keep_selector_and_terminating(scene, cli):
    both = ("x.example.com/a", "x.example.com/keep")
    scene.add("chosen", *both, labels={"app": "a"}, deleting=True)
    scene.add("live", *both, labels={"app": "a"})
    scene.add("unlabelled", *both, deleting=True)
    flags = ("--prefix", "x.example.com/", "--keep", both[1], "-l", "app=a", "--terminating")
    cli("sweep", "cm,secret", "-n", scene.namespace, *flags, "--yes")
    assert scene.all_held() == {"chosen": [both[1]], "live": [*both], "unlabelled": [*both]}


def test_a_pattern_that_reaches_kubernetes_own_needs_unsafe(scene, cli):
    own = "kubernetes.io/pvc-protection"
    scene.add("a", own)
    scene.add("b", "example.com/db-protection")
    sweep = ("sweep", "cm", "-n", scene.namespace, "--finalizer", "*-protection", "--yes")
    assert own in cli(*sweep, code=2).stderr
    assert all(scene.all_held().values())
    cli(*sweep, "--unsafe")
    assert not any(scene.all_held().values())


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "one of --finalizer"),
        ("--finalizer a/b --prefix a/", "one of --finalizer"),
        ("--finalizer foregroundDeletion", "--unsafe"),
        ("--finalizer '*' --unsafe", "names no controller"),
        ("--prefix ''", "names no controller"),
        ("--prefix a/ --keep a/b,a/c", "one name or pattern at a time"),
        ("cm/x --finalizer a/b --watch", "--watch takes TYPEs"),
    ],
)
def test_refused_before_connecting(arguments, said, cli, tmp_path):
    absent = tmp_path / "no-kubeconfig"
    assert said in cli("sweep", *shlex.split(arguments), "--yes", code=2, kubeconfig=absent).stderr


def test_a_limited_user_hears_of_each_failure_and_unseen_kind(scene, cli, control_plane):
    for name in "abc":
        scene.add(name, OLD)
    patch = rule("patch", "configmaps") | {"resourceNames": ["a", "c"]}
    user = user_with_role(control_plane, scene.namespace, rule("get list", "configmaps"), patch)
    done = cli("sweep", "--finalizer", OLD, "--yes", "-o", "json", code=1, kubeconfig=user)
    result = json.loads(done.stdout)
    assert (names(result["changed"]), names(result["failed"])) == (["a", "c"], ["b"])
    assert "forbidden" in result["failed"][0]["reason"]
    assert "secrets" in {entry["resource"] for entry in result["unseen"]}
    assert scene.all_held() == {"a": [], "b": [OLD], "c": []}
    done = cli("sweep", "secrets", "--finalizer", OLD, "--yes", code=1, kubeconfig=user)
    assert "could not look at secrets" in done.stderr


def test_names_print_as_text(scene, cli, control_plane, tmp_path):
    name = "\x1b[31m[bold]$(x)\n"
    metadata = {"name": name, "finalizers": [OLD]}
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": metadata}
    create(control_plane, role, scene.namespace)
    journal = tmp_path / "it's $(here).jsonl"
    flags = ("--finalizer", OLD, "--yes", "--journal", journal)
    done = cli("sweep", "roles", "-n", scene.namespace, *flags)
    assert r"\x1b[31m[bold]$(x)\n" in done.stdout
    assert shlex.split(done.stdout.partition("To undo: ")[2]) == ["finis", "restore", str(journal)]
    restored = cli("restore", journal, "--yes")
    assert "Restored 1 object" in restored.stdout
    assert "\x1b" not in done.stdout + done.stderr + restored.stdout + restored.stderr


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_ended_half_way_the_journal_covers_every_change(ending, scene, cli, proxy, journal):
    scene.add_many(120, OLD)
    sweep = ("sweep", "cm", "--finalizer", OLD, "--yes", "--journal", journal)
    # These changes are made, but the sweep never hears so.
    late = lambda request: request.name in {f"many-{i}" for i in range(40, 120)}  # noqa: E731
    with (
        proxy.pause(after=True, times=None, verb="patch", where=late) as unanswered,
        start_finis(*sweep, kubeconfig=proxy.kubeconfig) as sweeping,
    ):
        eventually(lambda: unanswered.hits >= 16)
        sweeping.process.send_signal(ending)
        code = sweeping.wait()
    if ending == signal.SIGINT:
        assert code == 130
        assert "remain" in sweeping.output
        assert str(journal) in sweeping.output
    changed = {name for name, held in scene.all_held().items() if not held}
    assert 16 <= len(changed) < 120
    assert changed <= set(names(entries(journal)))
    cli("restore", journal, "--yes")
    assert all(held == [OLD] for held in scene.all_held().values())
