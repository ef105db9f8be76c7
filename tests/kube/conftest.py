import base64
import itertools

import pytest
import yaml

import finis


@pytest.fixture
def configure(control_plane, tmp_path):
    """Write a kubeconfig for the plane. Keywords change its cluster; None removes a field."""
    numbers = itertools.count()

    def write(user=None, *, ca=None, **changes):
        cluster = {
            "server": control_plane.server,
            "certificate-authority-data": base64.b64encode(
                ca or control_plane.ca_file.read_bytes()
            ).decode(),
            **{key.replace("_", "-"): value for key, value in changes.items()},
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "x",
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": control_plane.token}}],
        }
        path = tmp_path / f"kubeconfig-{next(numbers)}"
        path.write_text(yaml.safe_dump(config))
        return path

    return write


@pytest.fixture
async def faulty(proxy):
    """A client behind the fault proxy, with discovery done and nothing on the record."""
    async with finis.connect(proxy.kubeconfig, request_timeout=90) as kube:
        await kube.resources()
        proxy.forget()
        yield kube
