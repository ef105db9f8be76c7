"""What is stale, Admiralty's names and reading a journal: no cluster needed."""

import asyncio
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import finis
from finis._base.known_finalizers import TABLE
from finis.controllers.sweep import Outcome, Sweep, _rule
from finis.controllers.sweep._admiralty import finalizer_of, finalizers_in_use
from finis.controllers.sweep._batch import Batched
from finis.controllers.sweep._journal import read
from finis.controllers.sweep._outcome import work_through

VERSION_1 = Path(__file__).with_name("journal-v1.jsonl").read_bytes()
WHOLE = VERSION_1[: VERSION_1.rindex(b"\n") + 1]


def holding(*finalizers):
    metadata = {"name": "a", "finalizers": finalizers}
    return finis.Object.from_dict({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})


@pytest.mark.parametrize(
    ("rule", "stale"),
    [
        ({"finalizers": "a.io/x"}, ["a.io/x"]),
        ({"finalizers": ["A.io/x", "a.io/"]}, []),
        ({"finalizers": ["*.ceph.rook.io"]}, ["pool.ceph.rook.io"]),
        ({"prefix": "a.io/"}, ["a.io/x", "a.io/xy"]),
        ({"prefix": "a.io/", "keep": "a.io/x"}, ["a.io/xy"]),
        ({"prefix": "a.io/", "keep": ["*y"]}, ["a.io/x"]),
        ({"prefix": "a.io/", "keep": lambda obj, name: name == f"{obj.name}.io/x"}, ["a.io/xy"]),
        ({"prefix": "a.io/", "terminating": True}, []),
    ],
)
def test_stale(rule, stale):
    obj = holding("a.io/x", "a.io/xy", "ba.io/x", "pool.ceph.rook.io", "a.io/x")
    assert _rule.stale(Sweep(**rule), obj) == tuple(stale)


@given(st.text("*?/.-_", min_size=1))
def test_a_pattern_without_a_name_is_refused(pattern):
    with pytest.raises(finis.Refused):
        Sweep(finalizers=[pattern], unsafe=True)


@pytest.mark.parametrize(
    "rule",
    [{}, {"finalizers": ["[a-z]*"]}, {"finalizers": [""]}, {"prefix": "a.io/*"}, {"prefix": "a "}],
)
def test_malformed(rule):
    with pytest.raises(finis.InputError):
        Sweep(**rule)


@pytest.mark.parametrize(
    ("namespace", "name", "expected"),
    [
        ("shop", "east", "shop-east"),
        (None, "east", "east"),
        ("a" * 31, "b" * 31, f"{'a' * 31}-{'b' * 31}"),
        ("shop", "us-east", "shop-us-east-f9c1c0fc99"),
        ("shop-us", "east", "shop-us-east-bf2e495182"),
        (None, "us-east", "us-east-d915dd7b27"),
        ("a" * 32, "b" * 31, f"{'a' * 32}-{'b' * 19}-947f919e86"),
        ("a" * 51, "b" * 20, f"{'a' * 51}-f9e4e39b81"),
    ],
)
def test_admiralty_names(namespace, name, expected):
    assert finalizer_of(namespace, name) == f"multicluster.admiralty.io/{expected}"


def test_a_journal_cut_anywhere_gives_its_whole_lines(journal):
    tokens = r'[-1.5e+30,null,true,false,"é👩\u001b\"\\"]'.encode()
    whole = WHOLE.replace(b'"size":3', b'"size":' + tokens)
    for size in range(len(whole)):
        journal.write_bytes(whole[:size] + b"\0" * (size % 3))
        removed, torn = read(journal)
        assert len(removed) == whole[: size + 1].count(b"\n")
        assert bool(torn) == (size > 0 and b"\n" not in whole[size - 1 : size + 1])


def test_an_entry_joined_to_a_cut_line_is_not_lost(journal):
    first = WHOLE.splitlines()[0]
    journal.write_bytes(first)
    removed, _ = read(journal)
    journal.write_bytes(first[: first.index(b'"object"')] + first)
    assert read(journal) == (removed, [1])


def test_a_journal_as_an_editor_saves_it(journal):
    journal.write_bytes(WHOLE)
    clean = read(journal)
    journal.write_bytes(b"\xef\xbb\xbf" + WHOLE.replace(b"\n", b" \r\n\r\n"))
    assert read(journal) == clean
    journal.write_bytes(WHOLE.replace(b"\n", b"\r"))
    assert read(journal) == clean


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (
            WHOLE + b'{"format":"finis-journal","version":2}',
            "line 5 is in journal format version 2",
        ),
        (WHOLE.replace(b'"uid"', b'"id"'), "line 1 is damaged: .*uid"),
        (WHOLE.replace(b'"version":1', b'"version":"1"'), "line 1 is damaged: .*version"),
        (b'{\n  "changed": []\n}\n', "line 2 is not from a journal"),
        (WHOLE.replace(b"}\n", b",}\n"), "line 1 is damaged"),
        pytest.param(WHOLE + b'{"a":' + b"[" * 100_000, "line 5 is not from", id="nested"),
        (b'{"changed": []}', "not from a journal"),
        (WHOLE.decode().encode("utf-16"), "UTF-8"),
    ],
)
def test_other_files_are_refused_by_name(content, said, journal):
    journal.write_bytes(content)
    with pytest.raises(finis.InputError, match=said):
        read(journal)


async def test_a_batch_never_hands_out_a_run_that_began_before_the_call():
    clock = runs = 0

    async def work():
        nonlocal runs
        runs, began = runs + 1, clock
        for _ in range(10):
            await asyncio.sleep(0)
        return began

    async def caller(delay):
        nonlocal clock
        for _ in range(delay):
            await asyncio.sleep(0)
        clock = called = clock + 1
        assert await batched() >= called

    batched = Batched(work)
    await asyncio.gather(*map(caller, range(50)))
    assert runs < 10


@pytest.mark.parametrize(("error", "tries"), [(finis.Unreachable, 16), (finis.Error, 100)])
async def test_only_a_silent_server_ends_the_work_early(error, tries):
    tried, outcome = [], Outcome()

    async def change(ref):
        tried.append(ref)
        raise error("no")

    await work_through(range(100), change, outcome, None)
    assert (len(tried), len(outcome.failed)) == (tries, 100)


@pytest.mark.parametrize(
    ("namespace", "name", "in_0_14"),
    [
        ("shop", "east", "admiralty-shop-east"),
        (None, "east", "admiralty-east"),
        ("shop", "us-east", "admiralty-shop-us-east-42fd85748b"),
        (None, "us-east", "admiralty-us-east-0d5a6e86f1"),
    ],
)
def test_names_of_admiralty_before_0_15_count_as_in_use(namespace, name, in_0_14):
    names = {each.partition("/")[2] for each in finalizers_in_use(namespace, name)}
    assert {in_0_14, "multiclusterForegroundDeletion"} < names


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("kubernetes.io/pvc-protection", True),
        ("dra.k8s.io/delete-protection", True),
        ("scheduling.k8s.io/podgroup-protection", True),
        ("kubernetes.io/not-invented-yet", True),
        ("lifecycle.node.k8s.io/not-invented-yet", True),
        ("snapshot.storage.kubernetes.io/pvc-as-source-protection", False),
        ("groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-bound-protection", False),
        ("external-provisioner.volume.kubernetes.io/finalizer", False),
        ("gateway-exists-finalizer.gateway.networking.k8s.io", False),
        ("kueue.x-k8s.io/managed", False),
        ("hnc.sigs.k8s.io/x", False),
        ("k8s.io.example.com/x", False),
    ],
)
def test_what_is_kubernetes_own(name, own):
    assert finis.is_builtin_finalizer(name) is own


def test_no_row_of_the_table_is_hidden_by_an_earlier_one():
    for row in TABLE:
        for pattern in row.patterns:
            for kind in row.kinds or ["Other"]:
                assert finis.known_finalizer(pattern.replace("*", ""), kind) is row


def test_a_huge_file_is_no_journal(journal):
    with journal.open("wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(finis.InputError, match="line 1 is not from a journal"):
        read(journal)
