import pytest

import finis
from tests.support import create, eventually, get, path_of, unique, until
from tests.support.cluster import aggregated_discovery
from tests.support.healing import healed_afterwards


def test_a_cluster_with_a_broken_api_is_healed(control_plane, namespace):
    group = f"{unique('down')}.example.com"
    spec = {"group": group, "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100}
    service = {
        "apiVersion": "apiregistration.k8s.io/v1",
        "kind": "APIService",
        "metadata": {"name": f"v1.{group}"},
        "spec": {**spec, "service": {"name": "absent", "namespace": namespace}},
    }

    def discovered():
        return group in [found["metadata"]["name"] for found in aggregated_discovery(control_plane)]

    with healed_afterwards(control_plane):
        create(control_plane, service)
        eventually(discovered)
    assert not discovered()
    assert get(control_plane, path_of(control_plane, service)) is None


async def test_a_wait_that_times_out_says_what_it_last_saw():
    def never():
        raise AssertionError("three are left")

    with pytest.raises(AssertionError, match=r"for none to be left.*three are left"):
        eventually(never, "none to be left", timeout=0)
    with pytest.raises(AssertionError, match="three are left"):
        await until(never, timeout=0)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_condition_is_not_taken_for_true():
    async def false():
        return False

    with pytest.raises(finis.InputError, match="await until"):
        eventually(false)
