"""What a Topic's Events may say."""

import finis
from finis.controllers.topic._status import report
from finis.kinds import Event


async def test_only_the_type_of_a_librarys_exception_is_shown(kube):
    obj = await kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "t"}})
    await report(finis.PassOutcome(obj, obj, ValueError("hunter2"), finis.Error("no room")), kube)
    assert sorted(event["message"] for event in await kube.list(Event)) == ["ValueError", "no room"]
