"""The examples in docs/sweep.md, docs/release.md and docs/retire.md."""

import re
import shlex
from importlib import import_module

import pytest

from finis.controllers import sweep
from tests.support import ROOT, start_python
from tests.sweep.scene import entries, owned_by

PAGES = {name: (ROOT / f"docs/{name}.md").read_text() for name in ("sweep", "release", "retire")}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def test_the_plan_the_python_and_the_journal_are_as_described(scene, cli, kubeconfig, tmp_path):
    def here(text):
        return text.replace("shop", scene.namespace)

    scene.add("backups", "example.com/cleanup")
    uploads = scene.add("uploads", "example.com/cleanup", deleting=True)
    scene.add("uploads-key", plural="secrets", ownerReferences=owned_by(uploads))
    command, _, shown = here(blocks("sweep", "console")[0]).partition("\n")
    assert cli(*shlex.split(command)[2:]).stdout == shown

    [example] = blocks("sweep", "python")
    state = {"XDG_STATE_HOME": tmp_path}
    with start_python("-c", here(example), kubeconfig=kubeconfig, env=state) as script:
        assert script.wait() == 0
    assert script.output.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)

    [entry] = entries(*(tmp_path / "finis").iterdir())
    table = PAGES["sweep"].partition("format version 1")[2].partition("For a Secret")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == list(entry)
    assert [
        name for name in sweep.__all__ if not re.search(rf"[` ]{name}[`(]", PAGES["sweep"])
    ] == []


@pytest.mark.parametrize("line", [line.strip() for page in PAGES for line in blocks(page, "sh")])
def test_a_command_parses(line):
    _, name, *arguments = shlex.split(line)
    assert import_module(f"finis.cli.{name}").command.make_context(name, arguments).params


def test_the_release_snippet_makes_a_loop():
    names = {}
    exec(*blocks("release", "python"), names)
    assert names["members"].name == "finis-release"
