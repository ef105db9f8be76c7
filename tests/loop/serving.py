"""Run Loops inside a test's own event loop."""

import asyncio
from contextlib import asynccontextmanager

import finis
from finis._base import metrics


@asynccontextmanager
async def serving(kube, *loops, **options):
    """Serve in the client's namespace until the block ends. A failure fails the test."""
    options.setdefault("lease", None if "shard" in options else False)
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(
            finis.serve(*loops, kube=kube, namespace=kube.namespace, **options)
        )
        yield task
        task.cancel()


def config_map(name, data=None, **labels):
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def counted(count, *labels):
    """A counter's value. The process counts only from the first call, so call it beforehand."""
    named = dict(zip(count.labels, labels, strict=True))
    return metrics.registry().get_sample_value(count.name, named) or 0
