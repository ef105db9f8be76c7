"""A starting API server accepts connections at once, and refuses everyone until it knows RBAC."""

import asyncio

import pytest

import finis
from finis.kinds import ConfigMap, Secret
from finis.testing import FaultProxy
from tests.kube.common import config_map
from tests.support import rule, until, user_with_role

READINESS = {"where": lambda request: request.path == "/readyz"}


async def lose_a_connection(kube, proxy):
    with proxy.drop_reply(verb="list") as fault:
        await kube.list(ConfigMap)
    assert fault.hits == 1


async def test_a_watch_outlives_a_restart_in_which_no_attempt_to_connect_fails(faulty, proxy, kube):
    changes = faulty.watch(ConfigMap, selector="mine")
    await kube.create(config_map("before", labels={"mine": "yes"}))
    assert (await anext(changes)).object.name == "before"
    following = asyncio.ensure_future(anext(changes))
    await until(lambda: [r for r in proxy.requests(verb="watch") if r.status == 200])
    with proxy.fail(403, times=None) as starting:
        proxy.cut_watches()
        await until(lambda: following.done() or starting.hits > 6)
    await kube.create(config_map("after", labels={"mine": "yes"}))
    assert (await following).object.name == "after"
    await changes.aclose()


async def test_the_refusal_of_a_starting_server_is_an_outage(faulty, proxy):
    await lose_a_connection(faulty, proxy)
    with proxy.fail(403, times=None), pytest.raises(finis.ApiError, match="starting") as caught:
        await faulty.list(ConfigMap)
    assert (type(caught.value), caught.value.code) == (finis.ApiError, 503)


async def test_a_refusal_from_just_before_the_server_was_ready_is_not_believed(faulty, proxy):
    await lose_a_connection(faulty, proxy)
    with proxy.fail(403, verb="create") as refusal:
        assert (await faulty.create(config_map("a"))).name == "a"
    assert refusal.hits == 1


@pytest.mark.parametrize("gateway_hides_readiness", [False, True])
async def test_a_true_refusal_is_doubted_once_for_each_loss(
    control_plane, namespace, gateway_hides_readiness
):
    user = user_with_role(control_plane, namespace, rule("list", "configmaps"))
    with FaultProxy(user, namespace=namespace) as proxy:
        if gateway_hides_readiness:
            proxy.fail(403, times=None, **READINESS)
        async with finis.connect(proxy.kubeconfig) as kube:

            async def attempts():
                proxy.forget()
                with pytest.raises(finis.Forbidden, match="cannot list resource"):
                    await kube.list(Secret)
                return proxy.count(resource="secrets")

            assert await attempts() == 1
            await lose_a_connection(kube, proxy)
            assert [await attempts(), await attempts()] == [2, 1]
            assert proxy.count(**READINESS) == 0
