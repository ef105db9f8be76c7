"""The scan of many kinds."""

import pytest

import finis
from finis._kube.scan import scan
from finis.kinds import ConfigMap, CustomResourceDefinition, Event
from tests.deletion.scene import config_map
from tests.support import crd_name, drop_version, install_crd, unique, until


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


async def test_a_version_that_was_dropped_after_discovery_hides_nothing(kube, control_plane):
    kind = install_crd(control_plane, "scan.example.com/v1", unique("Old").replace("-", ""))
    head = {"apiVersion": kind.api_version, "kind": kind.kind}
    obj = await kube.create({**head, "metadata": {"name": "a"}})
    discovered = await kube.resource(kind)
    drop_version(control_plane, kind)

    async def refused():
        try:
            await kube.list(kind)
        except finis.NotServed:
            return True

    await until(refused)
    found, unseen = await scan(kube._api, [discovered], kube.namespace)
    assert ([each.uid for each in found], unseen) == ([obj.uid], [])
    await kube.delete(CustomResourceDefinition, crd_name(kind))
