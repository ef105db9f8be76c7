"""The scan of many kinds."""

import pytest

from finis._deletion.scan import scan
from finis.kinds import ConfigMap, Event
from tests.delete.scene import config_map


async def test_a_kind_that_two_groups_serve_counts_once(scene, watched, proxy):
    scene.add(config_map("a"))
    await watched.event(await watched.get(ConfigMap, "a"), "Seen", "once")
    found, unseen = await scan(watched._api, None, scene.namespace)
    assert [obj.kind for obj in found if obj.kind.kind == "Event"] == [Event]
    assert (unseen, proxy.count(verb="list", resource="events")) == ([], 1)

    both = [await watched.resource(name) for name in ("events", "events.events.k8s.io")]
    assert len((await scan(watched._api, both, scene.namespace))[0]) == 1


async def test_a_kind_that_fails_is_reported_and_stops_nothing(scene, watched, proxy):
    scene.add(config_map("a"))
    proxy.fail(403, times=None, verb="list", resource="secrets")
    proxy.fail(410, verb="list", resource="configmaps")
    found, unseen = await scan(watched._api, None, scene.namespace, keep=lambda o: o.name == "a")
    assert [obj.kind for obj in found] == [ConfigMap]
    assert [entry.resource for entry in unseen] == ["secrets"]


async def test_any_other_error_is_raised_as_itself(scene, kube):
    with pytest.raises(ZeroDivisionError):
        await scan(kube._api, None, scene.namespace, keep=lambda obj: 1 / 0)
