import pytest
from hypothesis import given
from hypothesis import strategies as st

from finis import Object
from finis._controller.rules.finalizers import (
    Add,
    CleanUp,
    Drop,
    Ignore,
    Policy,
    Reconcile,
    next_step,
)


def state(finalizers, deleting=False):
    metadata = {"name": "x", "finalizers": list(finalizers)}
    if deleting:
        metadata["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    return Object.from_dict({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})


def policy(matches=True, needed="ab"):
    """Finalizers `a` and `b`, which replace `o`; `k` is for children, and `x` someone else's."""
    return Policy("ab", "o", "k", lambda obj: matches, lambda name, obj: name in needed)


@pytest.mark.parametrize(
    ("finalizers", "deleting", "rules", "step"),
    [
        ("x", False, policy(), Add(("a", "b"))),
        ("xo", False, policy(), Add(("a", "b"), ("o",))),
        ("ba", False, policy(), Reconcile()),
        ("ab", False, policy(needed="b"), Drop(("a",))),
        ("abo", False, policy(matches=False, needed=""), Ignore()),
        ("x", True, policy(), Ignore()),
        ("kba", True, policy(matches=False), CleanUp(("a",), ("a",))),
        ("ab", True, policy(needed="b"), Drop(("a",))),
        ("o", True, policy(), CleanUp(("a", "b"), ("o",))),
        ("o", True, policy(matches=False), Ignore()),
        ("xk", True, policy(), CleanUp((), ("k",))),
    ],
)
def test_the_table(finalizers, deleting, rules, step):
    assert next_step(state(finalizers, deleting), rules) == step


finalizers = st.lists(st.sampled_from("abokx"), unique=True)
needed = st.sampled_from(["", "a", "b", "ab"])


@given(finalizers, st.booleans(), needed)
def test_a_reconcile_comes_only_under_every_needed_finalizer(names, matches, needed):
    if next_step(state(names), policy(matches, needed)) == Reconcile():
        assert matches and set(needed) <= set(names) and "o" not in names


@given(finalizers, st.booleans(), needed)
def test_a_deletion_ends_with_each_cleanup_run_once_in_order(names, matches, needed):
    left, cleaned = names, []
    for _ in range(5):
        step = next_step(state(left, deleting=True), policy(matches, needed))
        if isinstance(step, CleanUp):
            cleaned += step.names
        removed = step.release if isinstance(step, CleanUp) else getattr(step, "names", ())
        left = [name for name in left if name not in removed]
    inherited = matches and "o" in names
    assert cleaned == [name for name in needed if inherited or name in names]
    assert left == [name for name in names if name == "x" or (name == "o" and not matches)]
