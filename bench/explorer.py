"""Run the crash explorer on every example, and time it: `python bench/explorer.py [NAME...]`."""

import asyncio
import contextlib
import os
import runpy
import sys
import tempfile
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

import yaml

import finis
from finis.controllers.metacontroller import crds, metacontroller
from finis.testing import ControlPlane, explore

EXAMPLES = Path(__file__).parents[1] / "examples"
SAMPLE = {"metadata": {"name": "sample"}}


def buckets(plane, stack):
    os.environ["BUCKETS_ROOT"] = root = stack.enter_context(tempfile.TemporaryDirectory())
    controller = runpy.run_path(EXAMPLES / "buckets.py")["buckets"]
    return {"controller": controller, "sample": SAMPLE, "outside": Path(root).iterdir}


def expiry(plane, stack):
    sample = {"metadata": {"name": "sample", "labels": {"example.com/ttl": "0"}}}
    return {"controller": runpy.run_path(EXAMPLES / "expiry.py")["expiry"], "sample": sample}


def release(plane, stack):
    names = runpy.run_path(EXAMPLES / "release.py")
    return {"controller": [names["databases"], names["members"]], "sample": SAMPLE}


def crews(plane, stack):
    sample = {"apiVersion": "example.com/v1", "kind": "Crew", "spec": {"size": 1, "image": "a"}}
    return {"controller": hooked("crews", 8002, plane, stack), "sample": {**SAMPLE, **sample}}


def tenants(plane, stack):
    metadata = {"name": "tenant", "labels": {"example.com/size": "small"}}
    return {
        "controller": hooked("tenants", 8001, plane, stack),
        "sample": {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata},
        "all_namespaces": True,
        # Kubernetes itself takes five seconds or more to delete a namespace.
        "patience": 60,
    }


def hooked(name, port, plane, stack):
    """Serve an example's hooks on a free port, and install its controller object."""
    handler = runpy.run_path(EXAMPLES / "metacontroller" / f"{name}.py")["Handler"]
    handler.log_message = lambda *_: None
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
    threading.Thread(target=server.serve_forever).start()
    stack.callback(server.shutdown)
    text = (EXAMPLES / "metacontroller" / f"{name}.yaml").read_text()
    for manifests in (yaml.safe_dump_all(crds()), text.replace(str(port), str(server.server_port))):
        plane.kubectl("apply", "--server-side", "-f", "-", input=manifests)
        plane.kubectl("wait", "crd", "--all", "--for=condition=Established")
    return lambda: metacontroller(selector=f"example.com/example={name}")


def main():
    cases = {case.__name__: case for case in (buckets, expiry, release, crews, tenants)}
    failed = False
    with ControlPlane() as plane:
        for name in sys.argv[1:] or cases:
            with contextlib.ExitStack() as stack:
                options = {"outside": None, **cases[name](plane, stack)}
                start = time.monotonic()
                try:
                    done = asyncio.run(explore(**options, kubeconfig=plane.kubeconfig))
                    said = f"{len(done.steps)} steps, {done.faults} faults, {done.missed} missed"
                except finis.Error as error:
                    said, failed = str(error), True
                print(f"{name:<8} {time.monotonic() - start:6.1f} s  {said}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
