import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import finis
from finis.kinds import Job, Secret
from finis.testing import run_cleanup, run_reconcile
from tests.controller.rig import Widget, config_map, controller
from tests.controller.test_jobs import end, next_pod
from tests.support import ROOT
from tests.support.pages import blocks


def test_the_tutorial_word_for_word(tmp_path, control_plane):
    (tmp_path / "notes.py").write_text(*blocks("docs/tutorial.md", "python"))
    tidy = "trap 'kill $operator; finis plane down .' ERR"
    script = "\n".join(["set -e", tidy, *blocks("docs/tutorial.md", "sh")])
    path = os.pathsep.join([str(Path(sys.executable).parent), control_plane.environment()["PATH"]])
    done = subprocess.run(
        ["bash", "-c", script],
        cwd=tmp_path,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for text in ("Hello", "example.com/note-file", "exit code 3", "remove the label", "no file is"):
        assert text in done.stdout


async def test_the_references_example(rig):
    names = {}
    exec(*blocks("docs/controllers.md", "python"), names)
    login = await rig.kube.create({**config_map("admin-login"), "kind": "Secret"})
    async with rig.running(dataclasses.replace(names["databases"], kind=Widget)):
        database = await rig.make()
        creating = await next_pod(rig)
        await rig.kube.delete(login)
        await rig.kube.delete(database)
        await rig.gone(creating)
        dropping = await next_pod(rig)
        (_, made), (verb, dropped) = (p.spec["containers"][0]["args"] for p in (creating, dropping))
        assert (verb, dropped) == ("drop", made)
        assert await rig.find(Secret, "admin-login") and await rig.find(Secret, "w")
        await end(rig, dropping)
        await rig.gone(login)
    assert not await rig.kube.list(Job)


def test_the_idempotent_cleanup(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"finis": finis, "Path": Path}
    exec(*blocks("docs/finalizers.md", "python"), names)
    disks, new = controller(names["provide"], names["remove"]), {"metadata": {"name": "data"}}
    made = run_reconcile(disks, new).object
    assert list(tmp_path.iterdir())
    assert all(run_cleanup(disks, obj).done for obj in (new, made, made))
    assert not list(tmp_path.iterdir())


def test_the_reference_names_every_member_and_option():
    page = (ROOT / "docs/controllers.md").read_text()
    members = [name for cls in (finis.Context, finis.Object) for name in vars(cls)]
    options = [field.name for field in dataclasses.fields(finis.Controller)]
    assert [n for n in members + options if n[0] != "_" and f"`{n}" not in page] == []


def test_every_stored_name_is_listed():
    page = (ROOT / "docs/names.md").read_text()
    stored = [value for name, value in vars(finis.names).items() if name.isupper()]
    assert [value for value in stored if f"`{value}" not in page] == []
