"""What a Loop that adds finalizers declares about them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from finis._base.errors import InputError
from finis._base.objects import Object

if TYPE_CHECKING:
    from finis._loop.context import LoopContext


@dataclass(frozen=True)
class Cleanup:
    """A Loop's finalizers, and its cleanup for an object that went in spite of them.

        async def handle(key, ctx):
            disk = ctx.cache(Disk).get(key.name, namespace=key.namespace)
            if disk and disk.deleting:
                await remove_image(disk, ctx)
                await ctx.kube.remove_finalizer(disk, "example.com/image")
            elif disk and (disk := await ctx.kube.add_finalizer(disk, "example.com/image")):
                await ctx.record(disk)
                await make_image(disk)

        cleanup = finis.Cleanup(["example.com/image"], remove_image)
        disks = finis.Loop("disks", [Disk], handle, cleanup=cleanup)

    `finalizers` are their names, or a function that gives those of an object's that are the Loop's.
    `await run(obj, ctx)` is given the last state of an object that a DELETE removed although it had
    one, before any pass on a namesake. It ends as `handle` does, and None means done. An object
    that lost one in another way is kept as an orphan, and only `finis orphans` runs its cleanup.
    Raises `InputError` for a single name that is not in a list.
    """

    finalizers: Collection[str] | Callable[[Object], Collection[str]]
    run: Callable[[Object, LoopContext], Awaitable[float | None]]
    # A state less whatever its editors may have forged, for a cleanup that runs without the object.
    _believed: Callable[[Object], Object] = field(default=lambda obj: obj, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.finalizers, str):
            raise InputError(f"Cleanup takes a list of finalizers: [{self.finalizers!r}]")

    def _on(self, obj: Object) -> tuple[str, ...]:
        if not obj.finalizers:
            return ()
        ours = self.finalizers(obj) if callable(self.finalizers) else self.finalizers
        return tuple(name for name in obj.finalizers if name in ours)
