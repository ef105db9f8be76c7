"""A controller that runs in the test's own event loop, behind the fault proxy."""

import asyncio
import dataclasses
from contextlib import asynccontextmanager, suppress

import finis
from finis._controller.rules.conditions import reason_of
from finis._run.serve import loops_of
from finis.kinds import ConfigMap
from tests.support import until

API = "controller.example.com/v1"
Widget = finis.Kind(API, "Widget")
# No status subresource.
Plain = finis.Kind(API, "Plain")
# Its schema keeps only status.phase.
Strict = finis.Kind(API, "Strict")
# Its status keeps any field, and status.phase is text.
Disk = finis.Kind(API, "Disk")
# Cluster-scoped.
Zone = finis.Kind(API, "Zone")
FINALIZER = "example.com/cleanup"


def config_map(name, namespace=None, **data):
    metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


async def done(obj, ctx):
    return finis.DONE


def controller(reconcile=None, cleanup=done, *, kind=Widget, name="test", **options):
    options.setdefault("owns", [ConfigMap])
    options.setdefault("finalizers", [finis.Finalizer(FINALIZER, cleanup)] if cleanup else [])
    return finis.Controller(name, kind, reconcile=reconcile, **options)


class Rig:
    def __init__(self, kube, proxy):
        self.kube = kube
        self.proxy = proxy
        self.namespace = kube.namespace
        self._runner = None

    @asynccontextmanager
    async def running(self, controller, *, wait=True, **options):
        main, *others = loops_of([controller])

        def lifespan(ctx):
            self._runner = ctx._runner
            return main.lifespan(ctx)

        self._runner = None
        options = {"kubeconfig": self.proxy.kubeconfig, "namespace": self.namespace, **options}
        options.setdefault("lease", False)
        serving = finis.serve(dataclasses.replace(main, lifespan=lifespan), *others, **options)
        task = asyncio.create_task(serving)
        try:
            if wait:
                await until(lambda: task.done() or (self._runner and self._runner.synced))
            yield
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def make(self, name="w", kind=Widget, *, spec=None, **metadata):
        head = {"apiVersion": kind.api_version, "kind": kind.kind}
        return await self.kube.create(
            {**head, "metadata": {"name": name, **metadata}, "spec": spec or {}}
        )

    async def find(self, kind, name, namespace=None):
        with suppress(finis.NotFound):
            return await self.kube.get(kind, name, namespace=namespace)

    async def exists(self, kind, name, namespace=None):
        return await until(lambda: self.find(kind, name, namespace), f"{kind.kind} {name}")

    async def when(self, obj, condition):
        """The object, once `condition(it)` holds."""

        async def reached():
            fresh = await self.kube.refresh(obj)
            assert fresh and condition(fresh), fresh and fresh.to_dict()
            return fresh

        return await until(reached)

    async def held(self, obj):
        return await self.when(obj, lambda o: FINALIZER in o.finalizers)

    async def says(self, obj, reason, text=""):
        def shown(fresh):
            said = reason_of(fresh, "test")
            return said and said.reason == reason and text in said.message

        return await self.when(obj, shown)

    async def gone(self, obj):
        async def absent():
            return await self.kube.refresh(obj) is None

        await until(absent, f"{obj} to go")

    async def poke(self, obj):
        """Change the object in a way that means nothing."""
        fresh = await self.kube.refresh(obj)
        note = {"poke": fresh.resource_version}
        return await self.kube.patch(obj, {"metadata": {"annotations": note}})

    async def idle(self):
        """Return once no pass runs or is due."""
        await until(self._is_idle, "the controller to be idle")

    async def settled(self):
        """Return once the controller has seen all that the server has, and is done with it."""

        async def caught_up():
            for informer in list(self._runner.runtime.informers):
                kind, namespace, selector, *_ = informer.source
                if informer.resource:
                    live = await self.kube.list(
                        kind, namespace=namespace, all_namespaces=not namespace, selector=selector
                    )
                    assert _states(live) == _states(informer.store.all())
                    assert not informer.store._ahead
            return self._is_idle()

        await until(caught_up, "the controller to settle")

    def sent(self, **match):
        """The controller's requests so far, but for watches, discovery, Events and the record."""
        return [
            request
            for request in self.proxy.requests(**match)
            if request.verb not in ("watch", "discovery")
            and request.resource != "events"
            and not is_record(request)
        ]

    def _is_idle(self):
        runners = self._runner.runtime.runners.values()
        return not any(runner.passes or len(runner.queue) for runner in runners)


def is_record(request):
    """Whether it is about the record of young objects, or reads the records at the start."""
    young = b"finis-test-" in request.body or (request.name or "").startswith("finis-test-")
    return young or (request.verb, request.resource) == ("list", "controllerrevisions")


def _states(objects):
    return {(obj.uid, obj.resource_version) for obj in objects}


def engine_of(rig):
    return rig._runner.loop.handle.__self__


def overtake(rig, obj):
    """The event of a DELETE that overtook the finalizer, which cannot be had on demand."""
    rig._runner.ledger.saw(finis.Change("DELETED", obj, obj))
