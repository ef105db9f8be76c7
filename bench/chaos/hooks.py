"""The Metacontroller's targets, whose hooks keep a set of UIDs."""

from contextlib import AsyncExitStack

from aiohttp import web

from bench.chaos.admin import Admin
from bench.chaos.record import History, Record
from bench.chaos.targets import Json, Target
from finis.controllers import metacontroller

_API = "metacontroller.k8s.io/v1alpha1"
_IN_SCOPE = {"labelSelector": {"matchLabels": {"scope": "in"}}}


class Composite(Target):
    kind, child_kind, program = "Crew", "ConfigMap", "metacontroller"
    finalizer = "metacontroller.io/compositecontroller-composite"
    controller, method = "CompositeController", "InPlace"
    # What the hooks' messages call the object and its children.
    words = ("parent", "children")

    async def open(self, stack: AsyncExitStack, admin: Admin, record: Record) -> None:
        self._outside: set[str] = set()
        runner = web.ServerRunner(web.Server(self._hook, access_log=None), shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self._url = f"http://127.0.0.1:{runner.addresses[0][1]}/"

    def crds(self) -> list[Json]:
        return [*super().crds(), *metacontroller.crds()]

    def installs(self) -> list[tuple[str, Json]]:
        hook = {"webhook": {"url": self._url}}
        parents = {"apiVersion": self.api_version, "resource": self.plural, **_IN_SCOPE}
        children = {"apiVersion": "v1", "resource": "configmaps"}
        children["updateStrategy"] = {"method": self.method}
        spec = {**self._rules(parents, children), "hooks": {"sync": hook, "finalize": hook}}
        metadata = {"name": self.name, "labels": {"part": self.name}}
        manifest = {"apiVersion": _API, "kind": self.controller, "metadata": metadata, "spec": spec}
        return [(f"/apis/{_API}/{self.controller.lower()}s", manifest)]

    def arguments(self) -> list[str]:
        return ["metacontroller", "--target-label-selector", f"part={self.name}"]

    def exists(self, obj: History) -> bool:
        return obj.uid in self._outside

    def _rules(self, parents: Json, children: Json) -> Json:
        return {"generateSelector": True, "parentResource": parents, "childResources": [children]}

    async def _hook(self, request: web.BaseRequest) -> web.Response:
        try:
            asked = await request.json()
        except ConnectionError:
            return web.Response(status=400)
        if self._fails(late=False):
            return web.Response(status=503)
        reply = self._answer(asked)
        return web.Response(status=503) if self._fails(late=True) else web.json_response(reply)

    def _answer(self, asked: Json) -> Json:
        parent, children = (asked[word] for word in self.words)
        metadata = parent["metadata"]
        if asked["finalizing"]:
            self._outside.discard(metadata["uid"])
            return {"finalized": not any(children.values())}
        self._outside.add(metadata["uid"])
        child = {"apiVersion": "v1", "kind": "ConfigMap", "data": parent["spec"]}
        names = [f"{metadata['name']}-{number}" for number in range(self.size)]
        return {
            self.words[1]: [{**child, "metadata": {"name": name}} for name in names],
            "status": {"observedGeneration": metadata["generation"]},
        }


class Decorator(Composite):
    finalizer = "metacontroller.io/decoratorcontroller-decorator"
    controller, words = "DecoratorController", ("object", "attachments")

    def _rules(self, parents: Json, children: Json) -> Json:
        return {"resources": [parents], "attachments": [children]}


class Rolling(Composite):
    """Each edit rolls through three children, by way of ControllerRevisions."""

    finalizer = "metacontroller.io/compositecontroller-rolling"
    method, size = "RollingInPlace", 3

    def place_of(self, child: History) -> str | None:
        return child.name if child.kind == self.child_kind else None
