"""What people read, and what they paste."""

import shlex
import subprocess
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finis import kinds
from finis._base.text import duration
from finis._diagnosis.command import Command
from finis._diagnosis.layout import plain, summarize
from tests.diagnosis.world import FINALIZER, World, ago


def shop(world):
    return world.add(kinds.Namespace, "shop", deleted=133, spec={"finalizers": ["kubernetes"]})


def test_the_answer_comes_first_then_the_tree_the_evidence_and_the_fix():
    world = World()
    for name in ("backups", "uploads"):
        world.bucket(name=name)
    spec = {"holderIdentity": "bucket-operator-0_1", "renewTime": ago(133)}
    world.add(kinds.Lease, "leader", namespace="system", spec=spec)
    assert str(world.why(shop(world))).splitlines() == [
        "Namespace shop has been terminating for 2m13s. It will not finish by itself.",
        "├─ Bucket shop/backups   finalizer example.com/empty",
        "└─ Bucket shop/uploads   finalizer example.com/empty",
        "",
        "The finalizer's owner, bucket-operator, appears to be gone:",
        '  added by   field manager "bucket-operator"',
        "  lease      system/leader, expired 2m13s ago; its holder's Pod does not exist",
        "  workload   none in any namespace may update buckets.example.com",
        "",
        "Fix: run bucket-operator in another namespace; shop accepts no new objects.",
        "Or abandon the cleanup. Risk: whatever it would have removed is left behind.",
        "  finis sweep buckets.example.com/backups buckets.example.com/uploads -n shop"
        " --finalizer example.com/empty --terminating",
    ]


def test_a_thousand_objects_with_one_cause_fit_a_screen_and_share_one_command():
    world = World()
    for number in range(1000):
        world.bucket(name=f"bucket-{number}")
    diagnosis = world.why(shop(world))
    assert len(diagnosis.blockers) == 1000
    for text in (str(diagnosis), plain(summarize([diagnosis]))):
        assert len(text.splitlines()) <= 24
        assert f"finis sweep buckets.example.com -n shop --finalizer {FINALIZER} --term" in text
    assert "… and 995 more Buckets" in str(diagnosis)


def test_many_pods_on_one_node_are_one_blocker_whose_remedy_names_them_all():
    world = World()
    world.add(kinds.Node, "worker")
    meta = {"deletionGracePeriodSeconds": 30}
    for number in range(50):
        world.add(kinds.Pod, f"pod-{number}", deleted=60, meta=meta, spec={"nodeName": "worker"})
    diagnosis = world.why(shop(world))
    (blocker,) = diagnosis.blockers
    assert blocker.remedies[0].command.count("pods/") == 50
    assert "# and 45 more" in str(diagnosis)
    assert "kubectl delete pods -n" not in str(diagnosis)


def test_every_remedy_carries_the_connection_flags():
    world = World()
    world.flags = ("--context=the prod one", "--kubeconfig=/a b")
    world.add(kinds.Node, "worker")
    meta = {"deletionGracePeriodSeconds": 30, "finalizers": [FINALIZER]}
    pod = world.add(kinds.Pod, "app", deleted=60, meta=meta, spec={"nodeName": "worker"})
    offered = [remedy for blocker in world.why(pod).blockers for remedy in blocker.remedies]
    assert [tuple(shlex.split(remedy.command)[-2:]) for remedy in offered] == [world.flags] * 3


WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)


@given(WORDS, WORDS)
def test_no_text_from_a_cluster_adds_a_line_or_a_control_character(name, message):
    def report(name, message):
        world = World()
        world.bucket(f"x-{name}", name, status={"message": message})
        diagnosis = world.why(shop(world))
        return f"{diagnosis}\n{plain(summarize([diagnosis]))}".split("\n")

    lines = report(name, message)
    assert all(line.isprintable() for line in lines)
    assert len(lines) == len(report("plain", "plain"))


@given(st.lists(WORDS, min_size=20, max_size=20))
@pytest.mark.parametrize(("shell", "for_terminal"), [("sh", False), ("bash", True)])
def test_a_shell_reads_each_word_back_as_it_was(shell, for_terminal, words):
    line = Command(("printf", r"%s\0"), options=tuple(words)).text(for_terminal=for_terminal)
    printed = subprocess.run([shell, "-c", line], capture_output=True, check=True).stdout
    assert printed.decode().split("\0")[:-1] == words
    assert line.isprintable() or not for_terminal


@pytest.mark.parametrize(
    ("seconds", "text"), [(-3, "0s"), (59, "59s"), (60, "1m"), (3661, "1h1m"), (90061, "1d1h")]
)
def test_durations(seconds, text):
    assert duration(timedelta(seconds=seconds)) == text
