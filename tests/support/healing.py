"""Undo what a test marked `alone` did to the whole cluster."""

import contextlib

from finis.testing import eventually
from tests.support.cluster import aggregated_discovery, get

ADMISSION = "/apis/admissionregistration.k8s.io/v1"
API_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


@contextlib.contextmanager
def healed_afterwards(plane):
    before = _dialling_out(plane)
    try:
        yield
    finally:
        for path in _dialling_out(plane) - before:
            if path.startswith(CRDS):
                plane.request("PATCH", path, {"spec": {"conversion": None}})
            elif get(plane, path):
                plane.request("PATCH", path, {"metadata": {"finalizers": None}})
                plane.request("DELETE", path)
        eventually(lambda: _discovery_is_current(plane), "discovery to recover")


def _dialling_out(plane):
    """The objects that make the API server depend on another server."""
    tests = {
        API_SERVICES: lambda item: item["spec"].get("service"),
        CRDS: lambda item: item["spec"]["conversion"]["strategy"] == "Webhook",
        f"{ADMISSION}/validatingwebhookconfigurations": bool,
        f"{ADMISSION}/mutatingwebhookconfigurations": bool,
    }
    return {
        f"{path}/{item['metadata']['name']}"
        for path, test in tests.items()
        for item in plane.request("GET", path)["items"]
        if test(item)
    }


def _discovery_is_current(plane):
    return all(
        version.get("freshness") != "Stale"
        for group in aggregated_discovery(plane)
        for version in group["versions"]
    )
