"""The short examples that open a page, where no test of a feature runs them."""

import shlex
from importlib import import_module

import pytest

from finis.cli.spelling import respell
from tests.support.pages import blocks


@pytest.mark.parametrize("page", ["pins", "children"])
def test_an_excerpt_is_from_the_example_that_runs(page):
    (whole,), (excerpt,) = (blocks(f"docs/{name}.md", "python") for name in ("controllers", page))
    assert set(excerpt.splitlines()) <= {line.strip() for line in whole.splitlines()}


@pytest.mark.parametrize("page", ["cli", "kubectl"])
def test_the_commands_parse(page):
    (text,) = blocks(f"docs/{page}.md", "sh")
    for line in text.splitlines():
        _, name, *arguments = shlex.split(line.removeprefix("kubectl "))
        command = import_module(f"finis.cli.{name}").command
        assert command.make_context(name, respell(command, arguments)).params
