import asyncio

import pytest
from aiohttp import web

import finis
from finis.kinds import ConfigMap
from tests.kube.forwarders import gateway
from tests.support import create, install_crd, unique, until


@pytest.fixture(scope="module")
def namesakes(control_plane):
    install_crd(control_plane, "a.wire.test/v1", "Twin", shortNames=["tw"], categories=["twins"])
    install_crd(control_plane, "b.wire.test/v1", "Twin", categories=["twins"])
    install_crd(control_plane, "a.wire.test/v1", "Lease")


async def test_types_mean_what_they_do_to_kubectl(kube, namesakes):
    meanings = {
        "deploy Deployment deployment DEPLOYMENTS deployments.apps": "deployments.apps",
        "deploy.apps deployments.v1.apps Deployment.v1.apps": "deployments.apps",
        "po pods.v1.": "pods",
        "events ev": "events",
        "events.events.k8s.io": "events.events.k8s.io",
        "storageclass.storage": "storageclasses.storage.k8s.io",
        "lease": "leases.coordination.k8s.io",
        "lease.a.wire.test": "leases.a.wire.test",
        "tw twin.a.wire.test": "twins.a.wire.test",
    }
    for texts, name in meanings.items():
        for text in texts.split():
            assert (await kube.resource(text, writing=True)).name == name, text
    assert (await kube.resource("hpa")).kind.version == "v2"
    assert (await kube.resource("hpa.v1.autoscaling")).kind.version == "v1"
    assert (await kube.resource("twins")).kind.kind == "Twin"
    with pytest.raises(finis.Refused, match=r"twins\.a\.wire\.test or twins\.b\.wire\.test"):
        await kube.resource("twin", writing=True)
    with pytest.raises(finis.NotServed, match=r"did you mean deployments\.apps"):
        await kube.resource("deploymnt")
    for text in ("", ".", "pods.nowhere"):
        with pytest.raises(finis.NotServed):
            await kube.resource(text)


async def test_lists_and_categories_expand(kube):
    found = await kube._api.discovery.expand("cm,secret,configmaps,all")
    names = [resource.name for resource in found]
    assert names[:2] == ["configmaps", "secrets"]
    assert {"pods", "deployments.apps"} < set(names)
    assert len(names) == len(set(names))


async def test_versions(kube):
    discovery = kube._api.discovery
    versions = await discovery.versions("autoscaling", "HorizontalPodAutoscaler")
    assert [resource.kind.version for resource in versions] == ["v2", "v1"]
    assert (await discovery.any_version("batch", "CronJob")).kind.api_version == "batch/v1"
    assert await discovery.versions("absent.wire.test", "Thing") == []
    with pytest.raises(finis.NotServed, match="in no version"):
        await discovery.any_version("absent.wire.test", "Thing")
    assert "scale" in (await discovery.by_plural("apps/v1", "deployments")).subresources
    with pytest.raises(finis.NotServed, match="use batch/v1"):
        await kube.resource(finis.Kind("batch/v1beta1", "CronJob"))


async def test_hits_cost_nothing_and_misses_share_a_refresh(faulty, proxy, control_plane):
    await faulty.resource(ConfigMap)
    assert proxy.count() == 0
    kind = finis.Kind(f"{unique('new')}.wire.test/v1", "Late")
    misses = await asyncio.gather(
        *(faulty.resource(kind) for _ in range(50)), return_exceptions=True
    )
    assert all(isinstance(miss, finis.NotServed) for miss in misses)
    # The first caller's refresh, and one that began after the others had asked.
    assert proxy.count(where=lambda request: request.path == "/apis") == 2
    install_crd(control_plane, kind.api_version, kind.kind)
    assert await faulty.list(kind) == []
    control_plane.kubectl("delete", "crd", f"lates.{kind.group}")
    with pytest.raises(finis.NotServed):
        await faulty.get(kind, "any")


async def test_a_refresh_that_began_before_the_question_proves_nothing(
    faulty, proxy, control_plane
):
    with proxy.pause(after=True, where=lambda request: request.path == "/apis") as old:
        refresh = asyncio.ensure_future(faulty.resources())
        await until(lambda: old.hits)
        kind = install_crd(control_plane, f"{unique('new')}.wire.test/v1", "Later")
        question = asyncio.ensure_future(faulty.resource(kind))
        await asyncio.sleep(0)
    await refresh
    assert (await question).plural == "laters"
    control_plane.kubectl("delete", "crd", f"laters.{kind.group}", "--wait=false")


async def test_failed_discovery_is_not_absence(faulty, proxy):
    with proxy.fail(403, times=None), pytest.raises(finis.Forbidden):
        await faulty.resource("nothing")
    with pytest.raises(finis.NotServed):
        await faulty.resource("nothing")


async def test_a_server_that_is_not_ready_proves_no_absence(faulty, proxy):
    with proxy.fail(500, times=None, where=lambda request: request.path == "/readyz"):
        with pytest.raises(finis.ApiError, match="not ready"):
            await faulty.resource("nothing")
        assert await faulty.list(ConfigMap)
    assert "custom resources" not in str((await faulty._api.discovery.resources())[1])


async def test_readiness_refused_for_a_moment_or_for_good(faulty, proxy):
    readiness = {"where": lambda request: request.path == "/readyz"}
    with proxy.fail(403, **readiness), pytest.raises(finis.ApiError, match="not ready"):
        await faulty.resource("nothing")
    with proxy.fail(403, times=None, **readiness), pytest.raises(finis.NotServed):
        await faulty.resource("nothing")


async def test_a_gateways_404_is_not_absence(control_plane, configure):
    async with (
        gateway(control_plane) as front,
        finis.connect(configure(server=front.url, ca=front.ca)) as kube,
    ):
        obj = await kube.get(ConfigMap, "kube-root-ca.crt")
        front.intercept = lambda _: web.Response(status=404, text="404 page not found")
        with pytest.raises(finis.ApiError) as caught:
            await kube.refresh(obj)
        assert caught.value.code >= 500


@pytest.mark.alone
async def test_a_broken_group_hides_no_other(kube, control_plane, configure, namespace):
    group = f"{unique('broken')}.wire.test"
    service = {"namespace": namespace, "name": "absent"}
    spec = {"group": group, "version": "v1", "service": service, "insecureSkipTLSVerify": True}
    create(
        control_plane,
        {
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": f"v1.{group}"},
            "spec": spec | {"groupPriorityMinimum": 1, "versionPriority": 1},
        },
    )

    async def noticed():
        return f"{group}/v1" in [unseen.resource for unseen in (await kube.resources())[1]]

    await until(noticed)
    assert await kube.list(ConfigMap)
    for question in (
        kube.resource(finis.Kind(f"{group}/v1", "Thing")),
        kube.resource(f"things.{group}"),
        kube._api.discovery.any_version(group, "Thing"),
    ):
        with pytest.raises(finis.ApiError, match="unavailable") as caught:
            await question
        assert caught.value.code == 503

    async with (
        gateway(control_plane, accept="application/json") as front,
        finis.connect(configure(server=front.url, ca=front.ca)) as unaggregated,
    ):
        resources, unseen = await unaggregated.resources()
        assert "/apis/apps/v1" in front.paths
    assert f"{group}/v1" in [entry.resource for entry in unseen]

    def built_in(found):
        return {resource for resource in found if not resource.kind.group.endswith("test")}

    assert built_in(resources) == built_in((await kube.resources())[0])
