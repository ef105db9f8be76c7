import re
import signal

import pytest

from tests.support import get, run_finis, start_finis
from tests.support.pages import blocks

CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/buckets.example.com"
NAMESPACE = "/api/v1/namespaces/finis-demo"


@pytest.mark.plane
def test_the_demo_tells_its_story_and_leaves_nothing(tmp_path):
    (temporary := tmp_path / "a folder").mkdir()
    env = {"TMPDIR": temporary, "KUBECONFIG": tmp_path / "never read"}
    done = run_finis("demo", env=env, cwd=tmp_path, timeout=290)
    assert done.returncode == 0, done.stdout + done.stderr
    story = [
        r"configmap/logs-access",
        r"--dry-run\n.*ConfigMap finis-demo/logs-access",
        r"\$ kill -9 \d+",
        r"waiting for Bucket finis-demo/logs",
        r"\$ ls storage\nlogs-\S+\nphotos-",
        r"Bucket finis-demo/logs deleted",
        r"\$ ls storage \| wc -l\n0\n",
        r"\$ finis why bucket/backups\n.*terminating",
        r"Removed 1 finalizer",
        r"file://\S+/backups-",
        r"namespace/shop --dry-run\n.*orders-disk",
        r"\$ kubectl delete namespace shop\n.*orders-disk +Bound",
        r"Nothing is left",
    ]
    assert re.search(".*".join(story), done.stdout, re.DOTALL), done.stdout
    assert "the only copy of the orders" in done.stderr
    said = (done.stdout + done.stderr).replace(" &\n", "\n").splitlines()
    shown = blocks("README.md", "console")[0].splitlines()
    assert [line for line in shown if line not in said] == []
    assert list(tmp_path.rglob("*")) == [temporary]


def test_on_a_cluster_of_the_users_it_takes_nothing_and_tidies_up_after_ctrl_c(own_plane):
    arguments = ("demo", "--kubeconfig", own_plane.kubeconfig)
    with start_finis(*arguments, env=own_plane.environment()) as demo:
        demo.wait_for("2. A delete that waits", timeout=200)
        demo.process.send_signal(signal.SIGSTOP)
        second = run_finis(*arguments, env=own_plane.environment())
        assert (second.returncode, "exists already" in second.stderr) == (2, True)
        assert get(own_plane, CRD)
        demo.process.send_signal(signal.SIGINT)
        demo.process.send_signal(signal.SIGCONT)
        assert demo.wait(200) == 130
    assert (get(own_plane, CRD), get(own_plane, NAMESPACE)) == (None, None)
