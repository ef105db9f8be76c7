"""`finis run` and `finis.run`: loading, logs, signals and exit codes."""

import json
import signal
import socket
import sys
from textwrap import dedent

import pytest

import finis
from finis._run.load import load
from tests.support import run_finis, start_finis, start_python

HEAD = """
import asyncio, logging, sys, time
import finis
from finis.kinds import ConfigMap

async def handle(key, ctx):
    pass

def loop(name, handle=handle):
    return finis.Loop(name, [ConfigMap], handle)
"""

TALKATIVE = r"""
async def talk(key, ctx):
    logging.info("in %s", "\x1b[31mred\nERROR forged", extra={"order": 7})
    await asyncio.to_thread(logging.warning, "from a thread")
    with open("seen", "w") as seen:
        print("imported:", {"aiohttp.web", "prometheus_client"} & set(sys.modules), file=seen)
    raise ValueError("bad\n2030-01-01T00:00:00.000Z INFO forged")

talker = loop("talker", talk)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, text, head=HEAD):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(head + dedent(text))
        return name

    yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


def names(target):
    return [found.name for found in load(target)]


def test_a_file_a_module_a_name_a_list_and_a_function_are_loaded(write):
    write("pkg/__init__.py", "")
    write("pkg/ops.py", "a = b = loop('a')\nmore = [loop('c'), a]\ndef make(): return loop('d')")
    assert names("pkg/ops.py") == names("pkg.ops") == ["a", "c"]
    assert names("pkg/ops.py:more") == ["c", "a"]
    assert names("pkg.ops:make") == ["d"]


@pytest.mark.parametrize("name", ["shop.py", "operator.py", "my operator.v2.py"])
def test_dataclasses_and_sibling_imports_work_whatever_the_file_is_called(write, name):
    write("folder/sibling.py", "NAME = 'from-sibling'")
    text = """
        from __future__ import annotations
        import dataclasses, operator, finis, sibling

        @dataclasses.dataclass
        class Inner:
            size: int = operator.add(1, 2)

        @dataclasses.dataclass
        class Spec:
            inner: Inner

        shops = finis.Controller(sibling.NAME, finis.Kind("example.com/v1", "Shop", spec=Spec))
    """
    (shops,) = load(write(f"folder/{name}", text, head=""))
    assert shops.name == "from-sibling"
    assert finis.Object.from_dict({"spec": {"inner": {}}}, shops.kind).spec.inner.size == 3


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("", "absent.py", "'absent.py' does not exist"),
        ("", "./", "is a folder"),
        ("", "absent.module", "No module named 'absent'"),
        ("", "broken.py", "broken.py has no Controller or Loop"),
        ("a = loop('a')", "broken.py:b", "no Controller or Loop 'b'; it has a"),
        ("def (", "broken.py", r"broken.py, line 11: invalid syntax"),
        ("{}['TOKEN']", "broken.py", r"broken.py, line 11: KeyError: 'TOKEN'"),
        ("finis.Kind('v1', '')", "broken.py", r"broken.py, line 11: '' is no kind"),
        ("sys.exit(0)", "broken.py", "line 11: SystemExit"),
        ("finis.run(loop('a'))", "broken.py", "line 11: it calls finis.run on import"),
    ],
)
def test_what_cannot_be_loaded_is_named_with_its_line(write, text, target, message):
    write("broken.py", text)
    with pytest.raises(finis.InputError, match=message):
        load(target)


def test_text_logs_name_the_object_and_cannot_be_forged(write, kubeconfig, namespace, tmp_path):
    script = write("talker.py", TALKATIVE)
    with start_finis("run", script, "-n", namespace, kubeconfig=kubeconfig) as operator:
        operator.wait_for("ValueError")
        assert operator.terminate() == 0
    about = f"[talker] ConfigMap {namespace}/kube-root-ca.crt: "
    assert rf"INFO    {about}in \x1b[31mred\nERROR forged" in operator.output
    assert f"WARNING {about}from a thread" in operator.output
    assert f"ERROR   {about}ValueError: bad" in operator.output
    assert not any(line.startswith(("ERROR", "2030")) for line in operator.output.splitlines())
    assert (tmp_path / "seen").read_text() == "imported: set()\n"


def test_json_logs_and_ctrl_c(write, kubeconfig, namespace):
    call = f"finis.run(talker, namespace={namespace!r}, log_format='json')"
    with start_python(write("talker.py", TALKATIVE + call), kubeconfig=kubeconfig) as operator:
        operator.wait_for("ValueError")
        operator.process.send_signal(signal.SIGINT)
        assert operator.wait() == 130
    records = [json.loads(line) for line in operator.output.splitlines()]
    own = next(record for record in records if "order" in record)
    assert own.pop("ts").endswith("Z")
    assert own == {
        "level": "info",
        "logger": "root",
        "msg": "in \x1b[31mred\nERROR forged",
        "controller": "talker",
        "kind": "ConfigMap",
        "namespace": namespace,
        "name": "kube-root-ca.crt",
        "order": 7,
    }
    assert any("in talk" in record.get("stacktrace", "") for record in records)


def test_it_exits_though_a_thread_hangs(write, kubeconfig, namespace):
    text = """
        async def hang(key, ctx):
            await asyncio.to_thread(time.sleep, 3600)

        hanging = finis.Loop("hanging", [ConfigMap], hang, timeout=0.1)
    """
    with start_finis(
        "run", write("a.py", text), "-n", namespace, kubeconfig=kubeconfig
    ) as operator:
        operator.wait_for("the pass took longer")
        assert operator.terminate() == 0
    assert "exiting while a handler still runs" in operator.output


def test_failures_exit_1_and_wrong_usage_2(write, kubeconfig, tmp_path):
    script = write("a.py", "a = loop('a')")
    done = run_finis("run", script, "--shard", "3/3")
    assert (done.returncode, "'3/3' is no shard" in done.stderr) == (2, True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{closed.getsockname()[1]}"
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": server}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        done = run_finis("run", script, "--log-format=json", kubeconfig=tmp_path / "config")
    assert done.returncode == 1
    assert f"{server}: connection refused" in json.loads(done.stderr)["msg"]


async def test_run_inside_an_event_loop_points_to_serve():
    with pytest.raises(finis.Error, match=r"use `await finis\.serve"):
        finis.run()
