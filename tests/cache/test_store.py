"""The store against a model of a server whose watch and whose replies arrive in any order."""

from hypothesis import given, settings
from hypothesis import strategies as st

from finis import Object, Selector
from finis._cache.store import Store
from finis.kinds import ConfigMap

steps = st.lists(
    st.tuples(
        st.sampled_from(["write", "delete", "event", "event", "reply", "relist"]), st.booleans()
    ),
    max_size=40,
)


def state(uid, version):
    metadata = {"name": "x", "uid": uid, "resourceVersion": str(version)}
    return Object.from_dict({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})


def by_uid(obj):
    return [obj.uid]


@settings(max_examples=500)
@given(steps)
def test_it_never_shows_less_than_a_reply_did_and_ends_as_the_server(steps):
    store, version, live = Store(), 1, None
    events, replies, known, history = [], [], 0, {}
    store.replace([], "1")
    store.by(by_uid, "")
    for step, ours in steps:
        if step == "write" or (step == "delete" and live):
            version += 1
            before, live = live, state(live.uid if live else f"u{version}", version)
            events.append((live, step == "delete"))
            if step == "delete":
                live = None
            history[version] = live
            # The reply to a removal carries the version from before it.
            if ours:
                replies.append((live or before, step == "delete", version))
        elif step == "event" and events:
            obj, deleted = events.pop(0)
            store.saw(obj, deleted=deleted)
        elif step == "reply" and replies:
            obj, removed, written = replies.pop(0 if ours else -1)
            (store.removed if removed else store.wrote)(obj, belongs=True)
            known = max(known, written)
        elif step == "relist":
            events.clear()
            store.replace([live] if live else [], str(version))
        shown = store.get(None, "x")
        if known:
            assert shown in [o for v, o in history.items() if v >= known]
        assert store.by(by_uid, shown.uid if shown else "") == ([shown] if shown else [])
    for obj, deleted in events:
        store.saw(obj, deleted=deleted)
    assert store.get(None, "x") is live
    assert not store._ahead


def test_a_relist_reports_a_replaced_uid_as_deleted_then_added():
    store = Store()
    store.replace([state("old", 1)], "1")
    changes = store.replace([state("new", 3)], "3")
    assert [(c.type, c.object.uid, c.listed) for c in changes] == [
        ("DELETED", "old", True),
        ("ADDED", "new", True),
    ]
    assert list(store.replace([state("new", 3)], "4")) == []


def test_a_relist_reports_the_loss_of_what_only_a_reply_had_shown():
    store = Store()
    store.replace([], "1")
    store.wrote(state("child", 2), belongs=True)
    assert [(c.type, c.object.uid) for c in store.replace([], "3")] == [("DELETED", "child")]


def test_a_relist_reports_the_end_of_a_uid_that_a_reply_had_replaced():
    store = Store()
    store.replace([state("old", 1)], "1")
    store.removed(state("old", 1), belongs=True)
    store.wrote(state("new", 5), belongs=True)
    changes = store.replace([state("new", 5)], "9")
    assert [c.object.uid for c in changes if c.type == "DELETED"] == ["old"]


_LABELS = st.dictionaries(st.sampled_from("abc"), st.sampled_from(["", "1", "2"]))
_TERMS = st.sampled_from(["a=1", "a=", "b in (1,2)", "b!=1", "c", "!c", "a>1", "c notin (2)"])


@given(
    st.lists(st.tuples(st.sampled_from("xy"), st.sampled_from("pqr"), st.none() | _LABELS)),
    st.lists(_TERMS, max_size=3),
    st.sampled_from([None, "x"]),
)
def test_the_label_index_finds_what_a_search_of_everything_finds(events, terms, namespace):
    store, selector = Store(), Selector(",".join(terms))
    for version, (where, name, labels) in enumerate(events, 1):
        metadata = {"namespace": where, "name": name, "resourceVersion": str(version)}
        obj = Object.from_dict({"metadata": {**metadata, "labels": labels}}, ConfigMap)
        store.saw(obj, deleted=labels is None)
        searched = [
            (obj.namespace, obj.name)
            for obj in store.all()
            if namespace in (None, obj.namespace) and selector.matches(obj.labels)
        ]
        found = store.matching(namespace, selector)
        assert [(obj.namespace, obj.name) for obj in found] == sorted(searched)
