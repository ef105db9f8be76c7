"""The controllers under test: how to run each, what it promises, and what it keeps outside."""

import re
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from bench.chaos.admin import Admin
from bench.chaos.plan import DRAIN, FOREIGN, Life, Part
from bench.chaos.record import History, Record

Json = dict[str, Any]
STALE = "other.example.com/stale"


class Outage:
    """While the block lasts, the calls to a service in this process fail, and are counted."""

    def __init__(self, active: list["Outage"], late: bool) -> None:
        self.late, self.hits, self._active = late, 0, active

    def __enter__(self) -> None:
        self._active.append(self)

    def __exit__(self, *_: object) -> None:
        self._active.remove(self)


class _FileOutage:
    """The same for handlers in the replicas, which look for this file."""

    def __init__(self, file: Path) -> None:
        self.hits, self._file = 0, file

    def __enter__(self) -> None:
        self._file.touch()

    def __exit__(self, *_: object) -> None:
        # Two outages that overlap end with the first.
        if self._file.exists():
            self.hits = self._file.stat().st_size
            self._file.unlink()


class Target:
    kind: str
    # The finalizer with which the controller holds an object.
    finalizer = ""
    # The kind of the children that it keeps for an object, and their number.
    child_kind, size = "", 1
    # What `finis orphans` is given.
    program = ""
    shards = 1

    def __init__(self, part: Part, folder: Path) -> None:
        self.name, self.plant, self.folder = part.name, part.plant, folder / part.name
        self.api_version = f"{self.name}.example.com/v1"
        self.plural = f"{self.kind.lower()}s"
        # Only one of the planted bugs needs a standby to show.
        self.replicas = max(self.shards, 2 if part.plant in ("", "no-lease") else 1)
        self.folder.mkdir()
        self._outages: list[Outage] = []

    async def open(self, stack: AsyncExitStack, admin: Admin, record: Record) -> None:
        """Start whatever it calls outside the cluster."""

    def outage(self, late: bool) -> Any:
        """Fail the calls to that, with `late` after their effect. It has `hits` afterwards."""
        return Outage(self._outages, late)

    def _fails(self, *, late: bool) -> bool:
        outage = next((each for each in self._outages if each.late == late), None)
        if outage:
            outage.hits += 1
        return bool(outage)

    def children(self, obj: History, record: Record) -> list[History]:
        return [child for child in record.children[obj.uid] if child.kind == self.child_kind]

    def place_of(self, child: History) -> str | None:
        """An object has one child at a time in each place. None for those that come and go."""
        return "" if child.kind == self.child_kind else None

    def path(self, namespace: str) -> str:
        return f"/apis/{self.api_version}/namespaces/{namespace}/{self.plural}"

    def crds(self) -> list[Json]:
        return [crd(self.api_version, self.kind)]

    def installs(self) -> list[tuple[str, Json]]:
        """Paths and manifests to create once the CRDs are served."""
        return []

    def furniture(self, namespace: str) -> list[tuple[str, Json]]:
        """The same, for each new namespace."""
        return []

    def arguments(self) -> list[str]:
        raise NotImplementedError

    def environment(self) -> dict[str, str]:
        return {}

    def manifest(self, life: Life) -> Json:
        return {"metadata": {"finalizers": []}, "spec": {"region": "first"}}

    def edit(self, obj: History) -> Json:
        """A merge patch."""
        return {"spec": {"region": f"after-{obj.last.revision}"}}

    def settled(self, obj: History, record: Record) -> bool:
        """Whether the controller has done all that the object's last state asks for."""
        observed = obj.body.get("status", {}).get("observedGeneration")
        fitting = [c for c in self.children(obj, record) if not c.gone and self.fits(c, obj)]
        return (
            self.finalizer in obj.last.finalizers
            and observed == obj.body["metadata"]["generation"]
            and len(fitting) >= self.size
            and self.exists(obj)
        )

    def fits(self, child: History, obj: History) -> bool:
        return child.body.get("data", {}).get("region") == obj.body["spec"]["region"]

    def exists(self, obj: History) -> bool:
        """Whether the thing outside the cluster that the object stands for exists."""
        return False

    def left_behind(self, objects: list[History]) -> list[History]:
        return list(filter(self.exists, objects))


class Buckets(Target):
    kind, finalizer, child_kind = "Bucket", "example.com/storage", "ConfigMap"
    program = "bench.chaos.replica:buckets"

    def outage(self, late: bool) -> _FileOutage:
        return _FileOutage(self.folder / ("late-outage" if late else "outage"))

    def arguments(self) -> list[str]:
        return ["run", self.program]

    def environment(self) -> dict[str, str]:
        root = str(self.folder / "outside")
        return {"BUCKETS_ROOT": root, "CHAOS_PLANT": self.plant}

    def exists(self, obj: History) -> bool:
        return (self.folder / "outside" / f"{obj.name}-{obj.uid}").exists()


class Sharded(Buckets):
    shards = 3


class Sweep(Target):
    """Objects are born with a stale finalizer, and each edit puts it back."""

    kind = "Relic"

    def arguments(self) -> list[str]:
        return [
            *("sweep", f"relics.{self.name}.example.com", "-A", "--watch", "--yes"),
            *("--prefix", "other.example.com/", "--keep", FOREIGN),
            *("--journal", str(self.folder / "journal")),
        ]

    def manifest(self, life: Life) -> Json:
        return {"metadata": {"finalizers": [STALE]}}

    def edit(self, obj: History) -> Json:
        finalizers = list(dict.fromkeys([STALE, *obj.last.finalizers]))
        return {"metadata": {"resourceVersion": str(obj.last.revision), "finalizers": finalizers}}

    def settled(self, obj: History, record: Record) -> bool:
        return STALE not in obj.last.finalizers

    def left_behind(self, objects: list[History]) -> list[History]:
        """Without a line in the journal, nobody can find what a swept finalizer guarded."""
        journal = self.folder / "journal"
        text = journal.read_text() if journal.exists() else ""
        noted = set(re.findall(r'"uid": ?"([^"]+)"', text))
        return [obj for obj in objects if obj.losses(STALE) and obj.uid not in noted]


class Release(Target):
    """The workload plays the operator, and gives a parent its children once it is held."""

    kind, finalizer = "Database", "finis.dev/release-children"
    program = "bench.chaos.replica:release"

    def arguments(self) -> list[str]:
        return [
            *("release", f"databases.{self.name}.example.com", "--child", "configmaps"),
            *("--finalizer", DRAIN, "--match-label", "database"),
        ]

    def settled(self, obj: History, record: Record) -> bool:
        return self.finalizer in obj.last.finalizers


def crd(api_version: str, kind: str) -> Json:
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**served, "subresources": {"status": {}}}],
        },
    }
