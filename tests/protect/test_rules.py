"""Where protections are stored, and that what was stored stays readable."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import finis
from finis import Ref
from finis._graph.protection import Protection, Protections, key
from finis._protect.rules import placing, policy

LIMIT = 256 * 1024


def entry(number, reason="kept", owners=0):
    guards = [Ref("v1", "Secret", "shop", f"owner-{number // 2}-{n}", "u") for n in range(owners)]
    guards.append(Ref("v1", "Namespace", None, "shop", "u" * 36))
    ref = Ref("v1", "ConfigMap", "shop", f"config-{number}", "u" * 36)
    return Protection(ref, "configmaps", reason, tuple(guards))


def size(entries):
    annotations = policy.binding_annotations(entries.values())
    return sum(len((name + value).encode()) for name, value in annotations.items())


def as_stored(bindings):
    manifests = (policy.binding(n, entries.values(), None) for n, entries in bindings.items())
    return Protections(map(finis.Object.from_dict, manifests))


BATCH = st.tuples(st.integers(0, 150), st.sampled_from(["k", "ü" * 500]), st.integers(0, 4))


@settings(max_examples=15)
@given(st.lists(BATCH, min_size=1, max_size=3))
def test_every_binding_fits_and_the_latest_entry_counts(batches):
    bindings, expected = {}, {}
    for count, reason, owners in batches:
        wanted = {key(e.object): e for e in (entry(n, reason, owners) for n in range(count))}
        expected |= wanted
        bindings = placing.with_entries(bindings, wanted.values())
        assert all(size(entries) <= LIMIT for entries in bindings.values())
        assert as_stored(bindings).by_key == expected
        bindings = placing.without_earlier_copies(bindings, wanted)
        assert sum(map(len, bindings.values())) == len(expected)
    assert as_stored(bindings).by_key == expected


def test_lifting_never_makes_a_binding_too_large():
    # Of each pair, the first gives its short reason to the owners until it is lifted.
    entries = [entry(n, "x" * 1000 if n % 2 else "k", owners=8) for n in range(200)]
    bindings = placing.with_entries({}, entries)
    lifted = placing.without(bindings, {key(e.object) for e in entries[::2]})
    assert max(map(size, bindings.values())) < max(map(size, lifted.values())) <= LIMIT


def binding(text, name="finis-protect-0"):
    metadata = {"name": name, "annotations": {"finis.dev/protections": text}}
    head = {"apiVersion": "admissionregistration.k8s.io/v1"}
    return finis.Object.from_dict(
        {**head, "kind": "ValidatingAdmissionPolicyBinding", "metadata": metadata}
    )


def test_the_stored_form_is_read():
    text = (
        '[{"object":["apps/v1","StatefulSet","shop","db","1"],"type":"statefulsets.apps",'
        '"reason":"orders","guards":[["v1","Namespace",null,"shop","2"]]}]'
    )
    stored = Protections([binding(text), binding("anything", "finis-protect-of-others")])
    (found,) = stored.against(Ref("apps/v1beta2", "StatefulSet", "shop", "db", "restored"))
    assert (found.reason, found.command) == (
        "orders",
        "finis unprotect statefulsets.apps/db -n shop",
    )
    assert stored.against(Ref("v1", "Namespace", None, "shop")) == [found]
    assert stored.against(Ref("v1", "Namespace", None, "sho")) == []


def test_a_damaged_annotation_is_not_taken_for_no_protection():
    with pytest.raises(finis.Error, match="finis-protect-0 is damaged"):
        Protections([binding("[{")])
