"""Manifests as people have them."""

import json
import threading
import tracemalloc
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import yaml

from finis import InputError
from finis._deletion import files
from finis._deletion.files import read_manifests

A = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"k": "é😀"}}
B = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "b", "namespace": "x"}}
YAML_A = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\ndata:\n  k: é\n"
YAML_B = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: b, namespace: x}\n"
YAML = f"{YAML_A}---\n{YAML_B}"
BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}, *a{i - 1}, *a{i - 1}]\n" for i in range(1, 40)
)

SAME = {
    "plain": YAML,
    "empty documents": f"---\n---\n# nothing\n---\n{YAML}---\nnull\n...\n",
    "helm": f"---\n# Source: a.yaml\n{YAML_A}\n---\n# Source: off.yaml\n\n--- # b\n{YAML_B}",
    "CRLF": YAML.replace("\n", "\r\n"),
    "BOM": YAML.encode("utf-8-sig"),
    "PowerShell": YAML.replace("\n", "\r\n").encode("utf-16"),
    "PowerShell JSON": (json.dumps(A) + json.dumps(B)).encode("utf-16"),
    "List": f"apiVersion: v1\nkind: List\nitems:\n- {json.dumps(B | A | {'data': {}})}\n- {B}\n",
    "JSON List with tabs": json.dumps({"kind": "List", "items": [A, B]}, indent="\t"),
    "JSON in a row": json.dumps(A, indent="\t") + json.dumps(B),
    "JSON array": json.dumps([A, B]),
    "JSON documents": f"{json.dumps(A, ensure_ascii=False)}\n---\n{json.dumps(B)}",
    "typed list": json.dumps(
        {**A, "kind": "ConfigMapList", "metadata": {}, "items": [{"metadata": {"name": "a"}}]}
    )
    + json.dumps(B),
    "anchors": "x: &m {name: a}\n" + YAML.replace("  name: a", "  <<: *m"),
    "cp1252": YAML.encode("cp1252"),
    "cp1252 JSON": (
        json.dumps(A | {"data": {"k": "é"}}, ensure_ascii=False) + json.dumps(B)
    ).encode("cp1252"),
    "joined files": f"{YAML_A}---\n\ufeff{YAML_B}",
    "joined JSON": f"\ufeff{json.dumps(A)}\n\ufeff{json.dumps(B)}\n",
    "comment on the separator": f"---#a\n{YAML_A}---# b\n{YAML_B}",
    "the same key twice": YAML.replace("  name: a", "  name: a\n  labels: {}\n  name: 'a'"),
    "an anchor twice": "x: [&m z, {y: &m a}]\n" + YAML.replace("name: a", "name: *m"),
    "a merge that the next key overrides": YAML.replace("  name: a", "  <<: {name: z}\n  name: a"),
    "the first of two merges": YAML.replace("  name: a", "  <<: [{name: a}, {name: z}]"),
    "a merge that agrees": YAML.replace("  name: a", "  name: a\n  <<: {name: a}"),
    "a tag": YAML.replace("name: a", "name: !text a"),
    "JSON escapes": json.dumps([A, B]).replace('"a"', '"\\u0061"').replace("s/v1", "s\\/v1"),
    "odd values": YAML.replace("k: é", "k: =\n  t: 2024-13-45\n  v: !vault x\n  n: 0x_"),
}


def read(tmp_path, content):
    path = tmp_path / "m.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_manifests([str(path)])


@pytest.mark.parametrize("form", SAME)
def test_every_form_names_the_same_objects(tmp_path, form):
    assert [(str(kind), *rest) for kind, *rest, _, _, _ in read(tmp_path, SAME[form])] == [
        ("ConfigMap (v1)", None, "a"),
        ("Deployment (apps/v1)", "x", "b"),
    ]


BROKEN = {
    "line 9: found a tab character": f"{YAML_A}---\nkind: X\n\tname: b\n",
    "line 7: apiVersion is given twice": YAML_A + YAML_B,
    "line 8: the object has no apiVersion": f"{YAML_A}---\nkind: X\n",
    "line 1: the object has no metadata.name": YAML_A.replace("name", "nme"),
    "line 1: this ConfigMap has only a generateName": YAML_A.replace("name", "generateName"),
    'line 4: metadata.name must be text: write it in quotes, "010"': YAML_A.replace(": a", ": 010"),
    "line 4: metadata.name must be text; is this a template": YAML_A.replace(
        ": a", ": {{ .Name }}"
    ),
    "line 1: '../a' cannot be the name": YAML_A.replace(": a", ": ../a"),
    "line 1: '$NS' cannot be the name of a namespace": YAML_B.replace(": x", ": $NS"),
    "line 1: this is no Kubernetes object": "Error: chart not found".replace(":", ""),
    "line 1: this is a kustomization": "apiVersion: kustomize.config.k8s.io/v1\nkind: Component",
    "line 3: it is not valid JSON": json.dumps(A) + "\n\n" + json.dumps(B)[:-3],
    "line 2: the object has no kind": f'[{json.dumps(A)},\n{{"apiVersion": "v1"}}]',
    "line 4 has a no-break space": YAML_A.replace("name: a", "name:\xa0a"),
    "line 7: metadata is given twice": YAML_A + "metadata: {name: b}",
    "line 1: name is given twice": json.dumps(A).replace('"a"', '"a", "name": "b"'),
    "line 5: `<<` contradicts the name": YAML_A.replace("  name: a", "  name: a\n  <<: {name: z}"),
    "line 4: found undefined alias": YAML_A.replace("name: a", "name: *a"),
    "metadata.name is over 512": json.dumps(A).replace('"a"', f'"{"a" * 9000}"'),
    "line 6: a value is over 16 MiB": YAML_A.replace("é", "x" * (17 << 20)),
    "line 6: YAML allows no character '\\x1b'": YAML_A.replace("é", "\x1b"),
    "line 1: it is nested more than 200": "- " * 1_000_000,
    "line 7: ": YAML_A + "x: " + "[" * 1_000_000,
    "is nested too deeply": '{"a":' * 1_000_000,
    "line 10: its aliases expand": BOMB,
    "line 1: its aliases expand": "items: &a [*a]",
    "there is no manifest in": "# nothing\n---\n",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_named_with_its_line(tmp_path, message):
    with pytest.raises(InputError) as error:
        read(tmp_path, BROKEN[message])
    assert "m.yaml" in str(error.value)
    assert message in str(error.value)


def test_aliases_cannot_multiply_objects_across_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_OBJECTS", 100)
    document = f"a: &a {json.dumps(A, ensure_ascii=False)}\nkind: List\nitems: [{'*a, ' * 30}]\n"
    assert len(read(tmp_path, "---\n".join([document] * 3))) == 90
    with pytest.raises(InputError, match=r"m\.yaml, line 13: the input names over 100 objects"):
        read(tmp_path, "---\n".join([document] * 4))


@pytest.mark.parametrize("dump", [json.dumps, yaml.dump])
def test_a_list_takes_little_more_memory_than_its_text(dump):
    item = A | {"data": {f"k{n}": "v" for n in range(100)}}
    data = dump({"kind": "List", "items": json.loads(json.dumps([item] * 100))}).encode()
    tracemalloc.start()
    try:
        assert len(files.named_in([("list", data)])) == 100
        assert tracemalloc.get_traced_memory()[1] < 3 * len(data)
    finally:
        tracemalloc.stop()


def test_a_selector_goes_by_the_labels_in_the_manifests():
    labelled = "x: &l {app: shop, n: 1}\n" + YAML.replace("  name: a", "  name: a\n  labels: *l")
    for selector, expected in {"app=shop": ["a"], "!app": ["b"], "app in (x)": []}.items():
        assert [n.name for n in files.named_in([("m", labelled.encode())], selector)] == expected


@pytest.mark.parametrize(("value", "selector"), [("true", "k!=true"), ("1", "k!=1"), ("", "!k")])
def test_a_label_without_quotes_still_spares_its_object(value, selector):
    labelled = YAML.replace("  name: a", f"  name: a\n  labels:\n    k: {value}")
    assert [n.name for n in files.named_in([("m", labelled.encode())], selector)] == ["b"]


def test_a_mark_to_keep_is_read(tmp_path):
    marked = YAML.replace("  name: a", "  name: a\n  annotations: {helm.sh/resource-policy: keep}")
    assert [named.mark for named in read(tmp_path, marked)] == [
        "helm.sh/resource-policy: keep",
        None,
    ]


def test_patterns_commas_and_urls(tmp_path):
    for name, text in {"a.yaml": YAML_A, "b.yaml": YAML_B, "c,[d].yml": YAML_B}.items():
        (tmp_path / name).write_text(text)

    def names(source):
        return "".join(named.name for named in read_manifests([source]))

    assert names(f"{tmp_path}/*.yaml") == names(f"{tmp_path}/a.yaml,{tmp_path}/b.yaml") == "ab"
    assert names(f"{tmp_path}/c,[d].yml") == "b"
    assert names(f"{tmp_path}/[^a].yaml") == "b"
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            host = f"127.0.0.1:{server.server_port}"
            assert names(f"http://{host}/a.yaml") == "a"
            with pytest.raises(InputError) as error:
                names(f"http://me:hunter2@{host}/nope?token=hunter2")
            assert str(error.value) == f"cannot download http://{host}/nope: HTTP 404"
        finally:
            server.shutdown()


def test_the_login_in_a_kustomizations_url_is_not_shown(tmp_path, monkeypatch):
    (tmp_path / "kubectl").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"kustomization https://127\.0\.0\.1/shop;"):
        read_manifests([], kustomization="https://me:hunter2@127.0.0.1/shop?ref=main")


def test_an_empty_list_names_nothing(tmp_path):
    assert read(tmp_path, "apiVersion: v1\nkind: List\nitems: []\n") == []


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "big.yaml").open("wb") as file:
        file.truncate((256 << 20) + 1)
    with pytest.raises(InputError, match=r"big\.yaml is over 256 MiB"):
        read_manifests([str(tmp_path)])


def test_folders(tmp_path):
    for name, content in {
        "sub/b.YML": YAML_B,
        ".git/x.yaml": "[",
        "._a.yaml": "[",
        "a.md": "[",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="-R also reads"):
        read_manifests([str(tmp_path)])
    (tmp_path / "a.yaml").write_text(YAML_A)
    assert [named.name for named in read_manifests([str(tmp_path)])] == ["a"]
    assert [named.name for named in read_manifests([str(tmp_path)], recursive=True)] == ["a", "b"]
    with pytest.raises(InputError, match=r"cannot read .*nope: No such file"):
        read_manifests([str(tmp_path / "nope")])
