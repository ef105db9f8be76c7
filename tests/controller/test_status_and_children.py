from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import finis
from finis._controller.rules.children import Standing, covers, field_path, standing
from finis._controller.rules.conditions import Reason, make_condition
from finis._controller.rules.jobs import Run, due_at, job_name
from finis._controller.rules.records import read_record
from finis._controller.rules.status import find_dropped, rebase, without_dropped
from finis.names import OWNER_ANNOTATION, OWNER_LABEL

keys = st.sampled_from("abc")
values = st.recursive(
    st.integers(0, 2) | st.sampled_from(["", "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner),
    max_leaves=6,
)
statuses = st.dictionaries(keys, values)


def pod(**metadata):
    return finis.Object.from_dict({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})


@given(statuses, statuses, statuses)
def test_rebase_keeps_what_we_did_not_touch(base, wanted, stored):
    merged = rebase(base, wanted, stored)
    for key in "abc":
        if base.get(key) == wanted.get(key):
            assert merged.get(key) == stored.get(key)
        elif not isinstance(wanted.get(key), dict):
            assert merged.get(key) == wanted.get(key)


def test_rebase_merges_conditions_by_type():
    def status(**conditions):
        return {"conditions": [{"type": t, "status": s} for t, s in conditions.items()]}

    merged = rebase(status(A="0", B="0"), status(A="1", C="1"), status(D="2", A="0", B="0"))
    assert merged == status(D="2", A="1", C="1")


@given(statuses, keys)
def test_what_a_server_prunes_is_learnt_within_two_writes(status, pruned):
    def server(value):
        if isinstance(value, dict):
            return {key: server(item) for key, item in value.items() if key != pruned}
        return [server(item) for item in value] if isinstance(value, list) else value

    dropped = {}
    for _ in range(2):
        sent = without_dropped(status, dropped)
        for path, always in find_dropped(sent, server(sent)):
            dropped[path] = always or dropped.get(path, False)
    assert without_dropped(status, dropped) == server(status)


@given(statuses, statuses)
def test_extra_fields_never_count_as_drift(wanted, extra):
    assert covers({**extra, **wanted}, wanted)


@pytest.mark.parametrize(
    ("live", "wanted"),
    [({"a": 1}, {"a": True}), ({"a": [1, 2]}, {"a": [1]}), ({}, {"a": 0}), ({"a": 1}, {"a": {}})],
)
def test_drift(live, wanted):
    assert not covers(live, wanted)


OURS, THEIRS = ([{"uid": uid, "controller": True}] for uid in ("me", "other"))


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"ownerReferences": OURS}, Standing.OURS),
        ({"labels": {OWNER_LABEL: "me"}, "annotations": {OWNER_ANNOTATION: "a/b"}}, Standing.OURS),
        ({"labels": {OWNER_LABEL: "me"}}, Standing.ORPHANED),
        ({"labels": {OWNER_LABEL: "me"}, "ownerReferences": THEIRS}, Standing.FOREIGN),
        ({"ownerReferences": [{"uid": "other"}]}, Standing.FOREIGN),
        ({"annotations": {OWNER_ANNOTATION: "a/c"}}, Standing.FOREIGN),
        ({"labels": {OWNER_LABEL: "a predecessor"}}, Standing.UNOWNED),
    ],
)
def test_standing(metadata, expected):
    assert standing(pod(**metadata), "me") is expected


def test_paths_of_once():
    manifest = {"kind": "X", "spec": {"ports": [{"port": 1}]}, "data": {"tls.key": "k"}}
    assert field_path(manifest, "spec.ports.0.port") == ("spec", "ports", 0, "port")
    assert field_path(manifest, "data.tls.key") == field_path(manifest, ["data", "tls.key"])
    with pytest.raises(finis.InputError, match=r"data\.tls\.kye"):
        field_path(manifest, "data.tls.kye")


def test_a_transition_time_moves_only_with_the_status():
    stored = {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": "then"}]}
    now = datetime(2026, 1, 1, tzinfo=UTC)
    times = [
        make_condition(stored, "Ready", ok, Reason("Why", ""), now)["lastTransitionTime"]
        for ok in (True, None)
    ]
    assert times == ["then", "2026-01-01T00:00:00Z"]


def test_a_record_of_format_1_opens_and_a_damaged_one_blocks():
    text = '{"uid":"u","values":{"disk":"one"}}'
    assert read_record(pod(uid="u", annotations={"k": text}), "k") == {"disk": "one"}
    with pytest.raises(finis.Blocked, match="damaged"):
        read_record(pod(uid="u", annotations={"k": text[:-1]}), "k")


def test_failed_jobs_back_off_and_names_fit_a_label():
    delays = [due_at(Run("i", "uid", 0, failures), None) for failures in (0, 1, 2, 99)]
    assert delays == [None, 5, 10, 300]
    assert job_name("a" * 51 + "-b" * 9, "f" * 20) == "a" * 51 + "-" + "f" * 10
