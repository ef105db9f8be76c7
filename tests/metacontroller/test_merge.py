"""The three-way merge, the record that feeds it, and Go's JSON."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finis.controllers.metacontroller._gojson import encode, number, same
from finis.controllers.metacontroller._merge import MERGE_KEYS, merge
from finis.controllers.metacontroller._record import RECORD, creation, update

OWNER = {"uid": "parent", "name": "p"}
MANAGER = "metacontroller"

scalars = st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["", "x", "1"])
keys = st.sampled_from("abcd")


def _containers(inner):
    fields = st.dictionaries(keys, inner, max_size=3)
    named = st.builds(lambda name, rest: {"name": name, **rest}, st.sampled_from("pqr"), fields)
    return fields | st.lists(inner, max_size=3) | st.lists(named, max_size=3)


values = st.recursive(scalars, _containers, max_leaves=10)
objects = st.dictionaries(keys, values, max_size=4)

# Trees in which a key has one type everywhere, as under a schema: capitals hold objects, and
# `items` a list keyed by name. `leaves` flattens them, so the properties need no second merge.
leaf = st.integers(0, 3) | st.lists(st.integers(0, 3), max_size=2)


def _trees(depth):
    fields = {"a": leaf, "b": leaf}
    if depth:
        inner = _trees(depth - 1)
        by_name = st.dictionaries(st.sampled_from("pqr"), inner, max_size=3)
        listed = by_name.map(lambda items: [{"name": k, **v} for k, v in items.items()])
        fields |= {"A": inner, "items": listed}
    return st.fixed_dictionaries({}, optional=fields)


trees = _trees(2)


def nodes(tree, path=()):
    """Every path, with its value if it is a leaf."""
    found = {}
    for key, value in tree.items():
        if key == "items":
            value = {item["name"]: item for item in value}
        nested = isinstance(value, dict)
        found[(*path, key)] = "branch" if nested else value
        found |= nodes(value, (*path, key)) if nested else {}
    return found


def dropped(last, desired):
    gone = nodes(last).keys() - nodes(desired).keys()
    return lambda path: any(path[:length] in gone for length in range(1, len(path) + 1))


@given(objects, objects, objects)
def test_the_merge_is_idempotent_and_changes_no_input(live, last, desired):
    before = copy.deepcopy((live, last, desired))
    merged = merge(live, last, desired)
    assert same(merge(merged, desired, desired), merged)
    assert (live, last, desired) == before


@given(trees, trees, trees)
def test_the_merge_sets_what_the_hook_wants(live, last, desired):
    merged = nodes(merge(live, last, desired))
    assert {path: merged[path] for path in nodes(desired)} == nodes(desired)


@given(trees, trees, trees)
def test_the_merge_keeps_what_others_set(live, last, desired):
    merged, is_dropped, wanted = (
        nodes(merge(live, last, desired)),
        dropped(last, desired),
        nodes(desired),
    )
    theirs = {p: v for p, v in nodes(live).items() if p not in wanted and not is_dropped(p)}
    assert {path: merged[path] for path in theirs} == theirs
    assert merged.keys() == theirs.keys() | wanted.keys()


@given(trees, trees, trees)
def test_the_merge_removes_what_the_hook_dropped(theirs, last, desired):
    live = merge(theirs, {}, last)
    assert not any(map(dropped(last, desired), nodes(merge(live, last, desired))))


@pytest.mark.parametrize(
    ("live", "last", "desired", "merged"),
    [
        (1, 1, None, None),
        (None, None, {"a": 1}, {"a": 1}),
        ({"a": 1, "b": 2}, {"a": 1}, None, {"b": 2}),
        ([1, 2], [1], None, []),
        ([1, 2], [1], [3], [3]),
        ({"a": 1}, {"a": 1}, "text", "text"),
        ([{"x": 1}], [], [{"x": 2}], [{"x": 2}]),
        (
            [{"name": "b"}, {"name": "gone"}, {"name": "a", "theirs": 1}],
            [{"name": "gone"}],
            [{"name": "d"}, {"name": "a"}, {"name": "c"}],
            [{"name": "b"}, {"name": "d"}, {"name": "a", "theirs": 1}, {"name": "c"}],
        ),
        ({"labels": {"a": "1", "b": "2"}}, {"labels": {"a": "1"}}, {}, {"labels": {"b": "2"}}),
        ({"finalizers": ["a", "b"]}, {}, {"finalizers": ["c"]}, {"finalizers": ["a", "b", "c"]}),
        ([{"port": 80, "x": 1}], [], [{"port": "80"}], [{"port": "80", "x": 1}]),
        ([{"name": "a", "x": 1}], [{"other": 1}], [{"name": "b"}], [{"name": "b"}]),
        ([{"port": 53, "x": 1}], [], [{"port": 53}, {"port": 53}], [{"port": 53}, {"port": 53}]),
    ],
)
def test_cases(live, last, desired, merged):
    assert merge(live, last, desired) == merged


names = st.lists(st.sampled_from("abcdef"), unique=True)


@given(names, names, names)
def test_a_list_keeps_the_hooks_order_and_that_of_the_others(live, last, desired):
    lists = ([{"name": name} for name in each] for each in (live, last, desired))
    merged = [item["name"] for item in merge(*lists)]
    assert [name for name in merged if name in desired] == desired
    theirs = [name for name in live if name not in last + desired]
    assert [name for name in merged if name not in desired] == theirs


def test_an_order_that_the_go_program_left_stays_until_the_hook_wants_something_new():
    a, b = {"name": "a"}, {"name": "b"}
    live = {**stored(child(env=[a, b])), "env": [b, a]}
    assert update(live, child(env=[a, b]), OWNER, MANAGER) is None
    assert update(live, child(env=[a, b], new=1), OWNER, MANAGER).manifest["env"] == [a, b]


def test_the_order_of_merge_keys():
    order = ["containerPort", "port", "mountPath", "name", "uid", "ip", "path"]
    assert list(MERGE_KEYS) == order
    for index, key in enumerate(order):
        wanted = {**dict.fromkeys(order[index:], "new"), key: "same"}
        live = {**dict.fromkeys(order[index:], "old"), key: "same", "theirs": 1}
        assert merge([live], [], [wanted]) == [{**wanted, "theirs": 1}]


def child(**fields):
    return {"apiVersion": "v1", "kind": "Thing", "metadata": {"name": "a"}, **fields}


def stored(desired):
    live = creation(desired, OWNER)
    return {**live, "metadata": {**live["metadata"], "uid": "u", "resourceVersion": "7"}}


@given(objects, objects)
def test_an_update_settles_at_once(first, second):
    live = stored(child(spec=first))
    assert update(live, child(spec=first), OWNER, MANAGER) is None
    step = update(live, child(spec=second), OWNER, MANAGER)
    assert (step is None) == same(first, second)
    assert step is None or update(step.manifest, child(spec=second), OWNER, MANAGER) is None


def test_the_record_keeps_what_the_hook_sent_but_an_update_restores_the_servers_fields():
    desired = child(status={}, spec=1)
    desired["metadata"] |= {"creationTimestamp": None, "generation": 9}
    live = {**stored(child(spec=0)), "status": {"ready": True}}
    manifest, record_changed = update(live, desired, OWNER, MANAGER)
    assert record_changed and json.loads(manifest["metadata"].pop("annotations")[RECORD]) == desired
    metadata = {"name": "a", "uid": "u", "resourceVersion": "7", "ownerReferences": [OWNER]}
    assert manifest == child(spec=1, status={"ready": True}, metadata=metadata)


def test_an_equal_record_keeps_its_text_and_a_missing_one_is_a_change():
    live, text = (
        stored(child(spec={"n": 1})),
        json.dumps(child(spec={"n": 1.0}, status={}), indent=2),
    )
    live["metadata"]["annotations"][RECORD] = text
    assert update(live, child(spec={"n": 1}), OWNER, MANAGER) is None
    step = update({**live, "spec": {"n": 2}}, child(spec={"n": 1}), OWNER, MANAGER)
    assert (step.manifest["metadata"]["annotations"][RECORD], step.record_changed) == (text, False)
    del live["metadata"]["annotations"]
    assert update(live, child(spec={"n": 1}), OWNER, MANAGER).record_changed


def test_a_record_is_shortened_only_when_it_must_be_and_keeps_merge_keys():
    def record(size):
        desired = child(items=[{"path": "p" * 100, "text": "x" * size}])
        return creation(desired, OWNER)["metadata"]["annotations"][RECORD]

    room = 256 * 1024 - len(RECORD) - len(record(0))
    assert "x" * room in record(room)
    (item,) = json.loads(record(room + 1))["items"]
    assert item["path"] == "p" * 100 and item["text"].startswith("sha256:")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"b": [1, None], "a": {"é": True, "Z": False}}, '{"a":{"Z":false,"é":true},"b":[1,null]}'),
        ("<a&b>\u2028\u2029", '"\\u003ca\\u0026b\\u003e\\u2028\\u2029"'),
        ('😀"\\/\n\b\x01\x7f', '"😀\\"\\\\/\\n\\b\\u0001\x7f"'),
        ([1.0, 100.0, -0.0, 0.5, 1e-6, 1.5e-7, 1e-10], "[1,100,-0,0.5,0.000001,1.5e-7,1e-10]"),
        ([1e20, 1e21, 1.5e300], "[100000000000000000000,1e+21,1.5e+300]"),
        ([2**63 - 1, 2**63], "[9223372036854775807,9223372036854776000]"),
    ],
)
def test_gos_json(value, text):
    assert encode(value) == text


def test_gos_json_is_what_the_api_server_writes(control_plane, metacontroller_crds, namespace):
    """The server is a Go program, and encodes a custom object's spec as the original a record."""
    spec = {"z": [1.0, 1e-7, 1e21, 1e20, 0.1 + 0.2, 2**63], "é<": "&\u2028\x7f😀", "A": {}}
    path = f"/apis/meta.test/v1/namespaces/{namespace}/parts"
    head = {"apiVersion": "meta.test/v1", "kind": "Part", "metadata": {"name": "a"}}
    control_plane.request("POST", path, {**head, "spec": spec})
    assert f'"spec":{encode(spec)}}}' in control_plane.kubectl("get", "--raw", f"{path}/a")
    # As from Go 1.22, which built the original but not Kubernetes 1.29.
    assert encode("\b\f") == r'"\b\f"'


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_numbers_survive(value):
    assert float(encode(value)) == value
    assert encode(number(repr(value))) == encode(value)


def test_numbers_compare_by_value_and_are_not_booleans():
    assert same({"a": [1.0]}, {"a": [1]})
    assert not same({"a": [1]}, {"a": [True]})
