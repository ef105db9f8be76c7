import pytest

from tests.support import run_finis
from tests.sweep.scene import Scene


@pytest.fixture
def scene(control_plane, namespace):
    return Scene(control_plane, namespace)


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal.jsonl"


@pytest.fixture
def cli(kubeconfig, tmp_path):
    def run(*arguments, code=0, kubeconfig=kubeconfig):
        done = run_finis(*arguments, kubeconfig=kubeconfig, env={"XDG_STATE_HOME": tmp_path})
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run
