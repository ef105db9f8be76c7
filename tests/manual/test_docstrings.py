"""What an editor shows for each public name."""

import doctest
import functools
import importlib
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import finis
import finis.kinds
from finis.controllers.sweep import Sweep
from finis.testing import ControlPlane, run_cleanup, run_reconcile
from tests.support import ROOT
from tests.test_public_api import EXPORTS

#: What the examples take for granted.
GIVEN = """\
# mypy: allow-untyped-defs, allow-untyped-calls
import asyncio
from pathlib import Path
from typing import Any

import finis, finis.kinds, finis.sync
from finis.controllers.metacontroller import metacontroller
from finis.controllers.release import Release, loop
from finis.controllers.sweep import Sweep
from finis.controllers.topic import Settings, controller
from finis.kinds import ConfigMap, Pod
from finis.testing import ControlPlane, FaultProxy, run_reconcile

kube: finis.Client
plane: ControlPlane
disks: finis.Controller
image: finis.Finalizer
Disk: finis.Kind
Database: finis.Kind
cloud: Any
connect: Any
make_image: Any
remove_image: Any
"""


def public():
    """Each exported class and function, and each public method and property of those classes."""
    for module, names in EXPORTS.items():
        for name in names.split():
            value = getattr(importlib.import_module(module), name)
            if inspect.isclass(value) or inspect.isfunction(value):
                yield f"{module}.{name}", value
            for base in value.__mro__ if inspect.isclass(value) else ():
                for key, member in vars(base).items():
                    ours = base.__module__.startswith("finis.") and not key.startswith("_")
                    computed = isinstance(member, property | functools.cached_property)
                    if ours and (computed or inspect.isroutine(member)):
                        yield f"{module}.{name}.{key}", member


def example(value):
    """The indented lines of a docstring, which Markdown shows as code."""
    lines = inspect.cleandoc(value.__doc__ or "").splitlines()
    return textwrap.dedent("\n".join(line for line in lines if re.match("    |$", line))).strip()


def test_every_public_name_has_a_docstring():
    # A dataclass or a NamedTuple without one gets its signature instead.
    made_up = re.compile(r"[A-Z]\w+\(|$")
    assert [name for name, value in public() if made_up.match(value.__doc__ or "")] == []


def test_the_main_names_show_an_example():
    main = [finis.Controller, finis.Finalizer, finis.Loop, finis.connect, finis.run]
    main += [finis.Client.delete_and_wait, finis.Client.why, ControlPlane, Sweep]
    assert [value for value in main if not example(value)] == []


def test_the_examples_that_need_no_cluster_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"finis": finis, "Path": Path, "Sweep": Sweep}
    for value in (finis.Finalizer, finis.Controller, finis.Loop, Sweep):
        exec(example(value), names)
    assert (names["labels"].name, names["stale"].prefix) == ("labels", "old.example.com/")
    made = run_reconcile(names["disks"], {"metadata": {"name": "data"}}).object
    assert list(tmp_path.iterdir())
    assert run_cleanup(names["disks"], made).done
    assert not list(tmp_path.iterdir())
    session = doctest.DocTestFinder().find(finis.known_finalizer)[0]
    assert tuple(doctest.DocTestRunner().run(session)) == (0, 1)


def test_every_example_passes_the_type_checker(tmp_path):
    examples = dict.fromkeys(filter(None, (example(value) for _, value in public())))
    # The last one shows that the checker sees finis's types.
    functions = [
        f"async def example_{number}() -> None:\n{textwrap.indent(text, '    ')}\n"
        for number, text in enumerate([*examples, "kube.misspelt()"])
    ]
    file = tmp_path / "docstring_examples.py"
    file.write_text(GIVEN + "".join(functions))
    command = [sys.executable, "-m", "mypy", file]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    errors = re.findall(rf"{file.name}:\d+: error: (.*)", said.stdout)
    assert len(errors) == 1 and "misspelt" in errors[0], said.stdout + said.stderr
