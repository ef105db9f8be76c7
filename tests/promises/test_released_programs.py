"""Programs written from the docs of release 0.1 keep working. Never edit release_0_1/.

What that release stored is tested beside its readers: the journal in tests/sweep, and finalizers,
pins, holds and job records in tests/controller.
"""

import shutil
from pathlib import Path

import pytest

from tests.manifests.test_manifests import a_buckets_life, an_expiry
from tests.release.life import a_databases_life
from tests.support import eventually, get, run_finis, start_finis
from tests.testing.test_plugin import run_pytest

RELEASED = Path(__file__).with_name("release_0_1")


@pytest.mark.parametrize(
    ("example", "plural", "life"),
    [
        ("buckets.py", "buckets", a_buckets_life),
        ("release.py", "databases", a_databases_life),
        ("expiry.py", None, an_expiry),
    ],
)
def test_an_example_runs_as_its_docstring_says(
    example, plural, life, control_plane, kubeconfig, namespace, tmp_path
):
    if plural:
        crds = run_finis("manifests", RELEASED / example, "--crds").stdout
        control_plane.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", input=crds)
        eventually(lambda: get(control_plane, f"/apis/example.com/v1/{plural}"))
    command = ("run", RELEASED / example, "-n", namespace)
    with start_finis(*command, kubeconfig=kubeconfig, env={"BUCKETS_ROOT": tmp_path}):
        life(control_plane, namespace)
    assert not any(tmp_path.iterdir())


def test_the_tests_of_its_testing_page_pass(tmp_path, kubeconfig):
    shutil.copy(RELEASED / "buckets.py", tmp_path)
    source = (RELEASED / "testing_page.txt").read_text()
    # The page of today runs the crash explorer with the same call, and that takes a while.
    options = (f"--finis-kubeconfig={kubeconfig}", "-k", "not no_crash")
    assert "5 passed" in (said := run_pytest(tmp_path, source, *options)), said
