"""What a kubelet would do for one namespace: Pods run as local processes, from their own spec."""

import base64
import contextlib
import re
import threading
from pathlib import Path

from finis import ApiError
from tests.support import run_finis, start_finis

_RUNNING = "test.example/running"


class Kubelet:
    """Runs each Job's Pod, but for the actions in `paused`, and calls every other Pod ready."""

    def __init__(self, plane, namespace, folder):
        self.paused = set()
        # (action, topic id, exit code) for each Pod that ran.
        self.ran = []
        self._plane, self._namespace, self._folder = plane, namespace, Path(folder)
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def pods(self, selector=""):
        return self._plane.request("GET", f"{self._pods}?labelSelector={selector}")["items"]

    def claim(self, pod):
        """As a Pod on a node does, this one now outlasts its deletion until it has stopped."""
        self._patch(pod, {"finalizers": [_RUNNING]})

    def bind(self, pod):
        """Put it on a Node: Kubernetes soon marks a deleted Pod that is on none as Failed."""
        name, node = pod["metadata"]["name"], {"name": self._namespace}
        with contextlib.suppress(ApiError):
            self._plane.request("POST", "/api/v1/nodes", {"metadata": node})
        binding = {"metadata": {"name": name}, "target": node}
        self._plane.request("POST", f"{self._pods}/{name}/binding", binding)

    def confirm_stopped(self, pod):
        """Only its kubelet ends the deletion of a Pod on a Node."""
        path = f"{self._pods}/{pod['metadata']['name']}"
        with contextlib.suppress(ApiError):
            if "deletionTimestamp" in self._plane.request("GET", path)["metadata"]:
                self._plane.request("DELETE", path, {"gracePeriodSeconds": 0})

    def execute(self, arguments, env):
        return run_finis(*arguments, env=env)

    def run(self, pod):
        """Run a Job's Pod to its end."""
        arguments, env = self._process(pod)
        self.claim(pod)
        done = self.execute(arguments, env)
        self.ran.append((env["ACTION"], env["PUBSUB_TOPIC_ID"], done.returncode))
        if done.returncode:
            # Kubernetes would spend over a minute on the three retries.
            job = pod["metadata"]["ownerReferences"][0]["name"]
            path = f"/apis/batch/v1/namespaces/{self._namespace}/jobs/{job}"
            with contextlib.suppress(ApiError):
                self._plane.request("PATCH", path, {"spec": {"backoffLimit": 0}})
        [container] = pod["spec"]["containers"]
        ended = {"exitCode": done.returncode}
        if container["terminationMessagePolicy"] == "FallbackToLogsOnError":
            ended["message"] = done.stderr
        status = {"name": container["name"], "image": container["image"], "imageID": ""}
        status |= {"ready": False, "restartCount": 0, "state": {"terminated": ended}}
        phase = "Failed" if done.returncode else "Succeeded"
        self._report(pod, phase=phase, containerStatuses=[status])
        self._patch(pod, {"$deleteFromPrimitiveList/finalizers": [_RUNNING]})

    @contextlib.contextmanager
    def serving(self, pod):
        """Run a publisher's Pod, or its template, on loopback. Gives its URL."""
        arguments, env = self._process(pod)
        with start_finis(*arguments, "--host", "127.0.0.1", env={**env, "PORT": 0}) as server:
            server.wait_for("from port")
            yield "http://127.0.0.1:" + re.search(r"from port (\d+)", server.output)[1]

    def run_jobs(self):
        for pod in self._pending("Never"):
            # The Pod or its Secret may be deleted at any moment.
            with contextlib.suppress(ApiError):
                if environment(pod)["ACTION"] not in self.paused:
                    self.run(pod)

    def _work(self):
        while not self._stop.wait(0.2):
            self.run_jobs()
            for pod in self._pending("Always"):
                with contextlib.suppress(ApiError):
                    ready = [{"type": "Ready", "status": "True"}]
                    self._report(pod, phase="Running", conditions=ready)

    def _pending(self, restart_policy):
        query = f"fieldSelector=status.phase=Pending,spec.restartPolicy={restart_policy}"
        pods = self._plane.request("GET", f"{self._pods}?{query}")["items"]
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def _report(self, pod, **status):
        path = f"{self._pods}/{pod['metadata']['name']}/status"
        self._plane.request("PATCH", path, {"status": status})

    def _patch(self, pod, metadata):
        path = f"{self._pods}/{pod['metadata']['name']}"
        strategic = "application/strategic-merge-patch+json"
        self._plane.request("PATCH", path, {"metadata": metadata}, content_type=strategic)

    def _process(self, pod):
        [container] = pod["spec"]["containers"]
        program, *arguments = container["command"]
        env = environment(pod)
        # Nothing that runs here may look for this machine's identity, or call Google.
        assert program == "finis" and "--own-identity" not in arguments
        endpoints = [env.get("PUBSUB_ENDPOINT"), env.get("PUBSUB_TOKEN_ENDPOINT")]
        hosts = [env["PUBSUB_EMULATOR_HOST"]] if "PUBSUB_EMULATOR_HOST" in env else endpoints
        assert all(re.match(r"(http://)?127\.0\.0\.1:", host) for host in hosts)
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
        for mount in container.get("volumeMounts", []):
            if source := volumes[mount["name"]].get("secret"):
                folder = self._mount(source["secretName"])
                env = {k: v.replace(mount["mountPath"], str(folder)) for k, v in env.items()}
        return arguments, env

    def _mount(self, name):
        secret = self._plane.request("GET", f"/api/v1/namespaces/{self._namespace}/secrets/{name}")
        folder = self._folder / secret["metadata"]["resourceVersion"]
        if not folder.exists():
            folder.mkdir()
            for key, content in secret["data"].items():
                (folder / key).write_bytes(base64.b64decode(content))
        return folder


def environment(pod):
    return {entry["name"]: entry["value"] for entry in pod["spec"]["containers"][0]["env"]}
