"""The controller is killed, or loses a reply, at every point that the crash explorer finds.

FINIS_TOPIC_OPS=jobs explores that mode instead, in which each life waits for two real Jobs.
"""

import os
from subprocess import CompletedProcess

import pytest

from finis.controllers.topic import Endpoints, Settings, controller
from finis.testing import explore
from tests.support import unique
from tests.topic.kubelet import Kubelet
from tests.topic.pubsub import PROJECT


class QuickKubelet(Kubelet):
    """Does a Job's work itself, since hundreds of processes would take too long."""

    def execute(self, arguments, env):
        method = {"create": "PUT", "delete": "DELETE"}[env["ACTION"]]
        self.pubsub.call(method, f"topics/{env['PUBSUB_TOPIC_ID']}", {})
        return CompletedProcess(arguments, 0, "", "")


@pytest.mark.long
async def test_no_crash_leaks_a_topic(site, google, tmp_path):
    site.secret()
    settings = Settings(
        publisher_image="finis:1",
        job_image="finis:1",
        ops=os.environ.get("FINIS_TOPIC_OPS", "process"),
        publisher="deployment",
        project=PROJECT,
        endpoints=Endpoints(pubsub=google.url, token=f"{google.url}/token"),
    )
    spec = {"topic": unique("explored"), "propagationPolicy": "CreateDelete"}
    kubelet = QuickKubelet(site.plane, site.namespace, tmp_path)
    kubelet.pubsub = google
    explored = await explore(
        lambda: controller(settings),
        {"metadata": {"generateName": "explored-"}, "spec": spec},
        lambda: set(google.topics),
        kubeconfig=site.plane.kubeconfig,
        namespace=site.namespace,
        meanwhile=kubelet.run_jobs,
        patience=90,
    )
    print(f"{explored.faults} faults, {explored.missed} missed", *explored.steps, sep="\n")
    assert explored.faults >= 20
