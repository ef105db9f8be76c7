import asyncio
import base64
import os
import subprocess

import finis

REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}


def b64(data):
    return base64.b64encode(data).decode()


def config_map(name, **metadata):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, **metadata}}


async def user_of(kube):
    return (await kube.create(REVIEW)).status["userInfo"]


async def whoami(kubeconfig=None, **options):
    async with finis.connect(kubeconfig, **options) as kube:
        return (await user_of(kube))["username"]


async def both(plane, kubeconfig=None):
    """Who finis is with this kubeconfig and environment, having checked that kubectl agrees."""
    command = [plane.binaries / "kubectl", "auth", "whoami", "-ojsonpath={.status..username}"]
    kubectl = await asyncio.to_thread(
        subprocess.run,
        command,
        env=os.environ | ({"KUBECONFIG": str(kubeconfig)} if kubeconfig else {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    name = await whoami(kubeconfig)
    assert kubectl.stdout == name, kubectl.stderr
    return name
