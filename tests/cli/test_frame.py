"""What holds for every command."""

import os
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import click
import pytest

import finis
from finis.cli import delete, errors, options, output
from finis.cli.connection import Connection
from finis.cli.root import run
from finis.cli.spelling import respell
from finis.cli.table import COMMANDS
from finis.cli.targets import parse_targets
from tests.support import ROOT, create, run_finis
from tests.support.command import FINIS
from tests.support.terminal import Terminal

HEAVY = {"asyncio", "aiohttp", "httptools", "rich", "msgspec", "yaml"}


def imported_by(script):
    script = f"import sys\nfrom finis.cli import main\n{script}\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_the_overview_lists_every_command_and_imports_nothing_slow():
    overview = run_finis("--help").stdout
    assert all(f"\n  {name} " in overview for name in COMMANDS)
    assert not imported_by("sys.argv = ['finis', '--help']; main()") & {"click", "typing", *HEAVY}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_imports_nothing_slow(name):
    assert not imported_by(f"sys.argv = ['finis', {name!r}, '-h']; assert main() == 0") & HEAVY


def test_version_and_unknown_commands(capsys):
    assert run(["--version"]) == 0
    assert capsys.readouterr().out == f"finis {version('finis')}\n"
    assert run([]) == run(["delte"]) == run(["-n"]) == 2
    assert "did you mean delete?" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "-n shop --context c delete cm/a",
        "-nshop --context=c delete cm/a",
        "-n=shop delete --context c cm/a",
        "--namespace other delete cm/a --context c -n shop",
    ],
)
def test_shared_options_stand_anywhere(line, monkeypatch):
    seen = []
    monkeypatch.setattr(Connection, "run", lambda self, work: seen.append(self))
    assert run(line.split()) == 0
    assert seen == [Connection(namespace="shop", context="c")]


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("-l=a=b -l =a -la", "-l a=b -l =a -l a"),
        ("-Rf=a -Rf -n=x", "-R -f a -R -f -n=x"),
        ("--all=true --wait=false -i -A=1 --interactive=false", "--all --no-wait -A"),
        ("--dry-run none --cascade a", "--dry-run client none --cascade background a"),
        ("--cascade orphan -- -n=x", "--cascade orphan -- -n=x"),
    ],
)
def test_kubectls_spellings(line, meant):
    assert respell(delete.command, line.split()) == meant.split()


@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_takes_the_name_of_a_connection_flag(name):
    command = import_module(f"finis.cli.{name}").command
    for each in (command, *getattr(command, "commands", {}).values()):
        flags = [flag for param in each.params for flag in param.opts]
        assert len(flags) == len(set(flags))


@pytest.mark.parametrize("args", [["--help"], ["delete", "--help"]])
def test_a_full_disk_is_one_error(args):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([FINIS, *args], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == "error: cannot write the output: No space left on device\n"


def test_without_a_kubeconfig_nothing_is_guessed():
    done = run_finis("delete", "cm/a")
    assert done.returncode == 1
    assert done.stderr.startswith("error: there is no kubeconfig")


def test_durations():
    seconds = {"90s": 90, "5m": 300, "1h30m": 5400, "1.5h": 5400, "250ms": 0.25, "7": 7, "0": 0}
    assert {text: options.DURATION(text) for text in seconds} == seconds
    for text in ("", "m", "-5s", "5 m", "5min", "1h30", "inf", "nan", "1e3", "9" * 400):
        with pytest.raises(click.BadParameter):
            options.DURATION(text)


def test_targets():
    assert parse_targets(["cm/a", "deploy/b", "cm/a"]) == [("cm", "a"), ("deploy", "b")]
    assert parse_targets(["cm,secret", "a"]) == [("cm", "a"), ("secret", "a")]
    assert parse_targets(["cm,secret"]) == [("cm", None), ("secret", None)]
    for args in (["cm/"], ["/a"], ["cm/a/b"], ["cm", ""], ["cm", ".."], ["cm,/a"], ["cm", "cm/a"]):
        with pytest.raises(click.UsageError):
            parse_targets(args)


@pytest.mark.parametrize(
    ("error", "code", "text"),
    [
        (finis.InputError("a\x1b[2J\nerror: b"), 1, "error: a\\x1b[2J\n  error: b\n"),
        (finis.Refused("no"), 2, "error: no\n"),
        (ExceptionGroup("", [finis.Unreachable("down")] * 2), 1, "error: down\n"),
        (KeyboardInterrupt(), 130, "interrupted\n"),
        (BrokenPipeError(), 141, ""),
    ],
)
def test_each_way_of_ending(error, code, text, capsys):
    assert errors.report(error) == code
    assert capsys.readouterr() == ("", text)


def test_json_holds_no_control_characters(capsys):
    output.print_json("\x1b\x9b\u202e")
    assert capsys.readouterr().out == '"\\u001b\\u009b\\u202e"\n'


@pytest.mark.parametrize("args", [["--help"], ["delete", "--help"]])
def test_a_closed_pipe_ends_it_quietly(args):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([FINIS, *args], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal_unless_it_is_declined(env, coloured):
    with Terminal("delete", env=env) as terminal:
        assert terminal.wait() == 2
    assert ("\x1b[" in terminal.output) == coloured


def test_completion_in_bash(control_plane, kubeconfig, namespace, tmp_path):
    for name in ("web", "worker", "w$(x)"):
        role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role"}
        create(control_plane, {**role, "metadata": {"name": name}}, namespace)
    context = control_plane.kubectl("config", "current-context").strip()
    expected = {
        "del": "delete",
        "delete --casc": "--cascade",
        "delete cm,deploym": "cm,deployments.apps",
        f"-n {namespace} delete role/w": "role/web role/worker",
        f"delete -n {namespace} role web w": "worker",
        f"delete -n {namespace[:-1]}": namespace,
        f"-n {namespace[:-1]}": namespace,
        f"delete --context {context[:1]}": context,
        f"delete --kubeconfig {tmp_path}/none role/": "",
    }
    setup = "source <(finis completion bash)"
    assert setup in (ROOT / "docs/cli.md").read_text()
    script = f"{setup}\n" + "".join(
        f"COMP_WORDS=(finis {line}); COMP_CWORD={len(line.split())}; COMPREPLY=()\n"
        '_finis_completion finis; echo "${COMPREPLY[*]}"\n'
        for line in expected
    )
    env = {**os.environ, "KUBECONFIG": kubeconfig, "PATH": f"{FINIS.parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert done.stderr == ""
    assert dict(zip(expected, done.stdout.splitlines(), strict=True)) == expected
