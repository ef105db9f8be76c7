"""A Loop that keeps an image for each Disk, and a way to run it and to kill it."""

import asyncio
from contextlib import asynccontextmanager, suppress

import finis
from finis._loop.record.secrets import Record
from finis._orphans import orphans
from tests.support import until

Disk = finis.Kind("record.example.com/v1", "Disk")
IMAGE = "example.com/image"
FOREIGN = "other.example.com/keep"


class Site:
    def __init__(self, kube, proxy):
        self.kube, self.proxy = kube, proxy
        self.name = kube.namespace
        # By the Disk's name, its spec. A namesake shares its predecessor's image.
        self.images = {}
        self.removed = []
        self.attached = False
        self.ctx = None

    def loop(self, kind=Disk, **options):
        async def handle(key, ctx):
            self.ctx = ctx
            disk = ctx.cache(kind).get(key.name, namespace=key.namespace)
            if disk and disk.deleting and IMAGE in disk.finalizers:
                await self.remove(disk, ctx)
                await ctx.kube.remove_finalizer(disk, IMAGE)
            elif disk and not disk.deleting and (disk := await ctx.kube.add_finalizer(disk, IMAGE)):
                await ctx.record(disk)
                self.images[disk.name] = disk.spec

        cleanup = finis.Cleanup([IMAGE], self.remove)
        return finis.Loop(self.name, [kind], handle, cleanup=cleanup, **options)

    async def remove(self, disk, ctx):
        assert disk.deleting
        if self.attached:
            self.attached += 1
            raise finis.Wait("it is attached", seconds=0.05)
        self.images.pop(disk.name, None)
        self.removed.append(disk)

    @asynccontextmanager
    async def running(self, *, killed=False, loop=None, **options):
        """With `killed`, nothing that it sends on its way out arrives."""
        options = {"kubeconfig": self.proxy.kubeconfig, "namespace": self.name, **options}
        task = asyncio.create_task(finis.serve(loop or self.loop(), **{"lease": False, **options}))
        try:
            yield
        finally:
            with self.proxy.fail(403, times=None, where=lambda _: killed):
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task

    async def make(self, name="d", *, spec=None, **metadata):
        head = {"apiVersion": Disk.api_version, "kind": Disk.kind}
        metadata["name"] = name
        return await self.kube.create({**head, "metadata": metadata, "spec": spec or {"size": 1}})

    async def made(self, name="d", **options):
        disk = await self.make(name, **options)
        await until(lambda: name in self.images)
        return disk

    async def set_finalizers(self, disk, *names):
        await self.kube.patch(disk, {"metadata": {"finalizers": list(names)}})

    async def force_off(self, disk):
        """While it runs, and its cleanup waits."""
        self.attached = 1
        await self.kube.delete(disk)
        await until(lambda: self.attached > 1)
        await self.set_finalizers(disk)
        await until(lambda: self.has(disk, "orphan"))
        self.attached = False

    async def entries(self):
        record = Record(self.kube._api, self.name, self.name)
        await record.load()
        return list(record)

    async def has(self, disk, state):
        return any((e.uid, e.state) == (disk.uid, state) for e in await self.entries())

    async def states(self, *wanted):
        """Wait until the record has just these."""

        async def reached():
            assert sorted(entry.state for entry in await self.entries()) == sorted(wanted)
            return True

        await until(reached)

    async def orphans(self):
        return (await orphans.find(self.kube, orphans.Program([self.loop()]), None)).orphans

    def writes(self):
        sent = self.proxy.requests(resource="secrets")
        return [request for request in sent if request.verb in ("create", "update")]
