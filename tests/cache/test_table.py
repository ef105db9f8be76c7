"""The table against a plain dict, whichever of its objects it keeps as bytes."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finis import Object
from finis._cache import table as module
from finis._cache.table import Table

GROUPS = "xyz"
steps = st.lists(
    st.just("scan")
    | st.tuples(st.sampled_from("abcde"), st.none() | st.sets(st.sampled_from(GROUPS))),
    max_size=30,
)


def thing(name, groups=()):
    metadata = {"name": name, "labels": dict.fromkeys(groups, "")}
    return Object.from_dict({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "n": name})


def by_label(obj):
    return obj.labels


def whole(objects):
    return [obj.to_dict() for obj in objects]


def decoded(table):
    return sum(isinstance(row, Object) for row in table._rows.values())


@given(steps, st.integers(0, 30))
def test_it_answers_as_a_dict_would(steps, indexed_from):
    table, model = Table(), {}
    with mock.patch.object(module, "_DECODED", 2):
        for number, step in enumerate(steps):
            if step == "scan":
                table.stay_decoded()
            elif step[1] is None:
                table.put((None, step[0]), None)
                model.pop(step[0], None)
            else:
                model[step[0]] = thing(*step)
                table.put((None, step[0]), model[step[0]])
            expected = [model[name] for name in sorted(model)]
            assert whole(table.named(table.names())) == whole(expected)
            for group in GROUPS if number >= indexed_from else ():
                found = table.named(table.filed(by_label, group))
                assert whole(found) == whole(obj for obj in expected if group in obj.labels)


@pytest.fixture
def thousand():
    table = Table()
    for number in range(1000):
        table.put((None, f"n{number}"), thing(f"n{number}"))
    return table


def test_only_what_changed_lately_is_kept_decoded(thousand):
    assert len(list(thousand.all())) == 1000
    assert thousand.get((None, "n0"))["n"] == "n0"
    assert decoded(thousand) == 256


def test_a_table_that_is_scanned_stays_decoded(thousand):
    thousand.stay_decoded()
    for number in range(300):
        thousand.put((None, f"m{number}"), thing(f"m{number}"))
    assert decoded(thousand) == 1300


def test_an_indexer_that_fails_does_so_for_its_reader_and_only_while_the_object_is_there():
    def strict(obj):
        return [obj.labels["x"]]

    table = Table()
    table.put((None, "a"), thing("a", "x"))
    assert list(table.filed(strict, "")) == [(None, "a")]
    table.put((None, "b"), thing("b"))
    with pytest.raises(KeyError):
        table.filed(strict, "")
    table.put((None, "b"), thing("b", "x"))
    assert sorted(table.filed(strict, "")) == [(None, "a"), (None, "b")]


def test_an_object_that_keeps_changing_stays_decoded():
    table = Table()
    for _ in range(1000):
        table.put((None, "busy"), thing("busy"))
    assert decoded(table) == 1
