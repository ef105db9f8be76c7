import inspect
import re
import subprocess
import sys

import pytest

import finis
from tests.support import ROOT

PAGE = (ROOT / "docs/client.md").read_text()


@pytest.mark.parametrize(
    "example", re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), ids=["async", "sync"]
)
def test_an_example_prints_what_it_says(example, control_plane, proxy):
    done = subprocess.run(
        [sys.executable, "-c", example],
        env=control_plane.environment() | {"KUBECONFIG": str(proxy.kubeconfig)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)


def test_every_method_and_option_is_described():
    methods = [name for name in dir(finis.Client) if not name.startswith("_")]
    assert [name for name in methods if f"`{name}(" not in PAGE] == []
    options = inspect.signature(finis.connect).parameters
    assert [name for name in options if f"`{name}`" not in PAGE] == []
