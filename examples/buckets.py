"""An operator for Buckets. Each one is a directory on this machine, with a ConfigMap that names it.

finis manifests examples/buckets.py --crds | kubectl apply -f -
finis run examples/buckets.py
"""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import finis
from finis.kinds import ConfigMap

ROOT = Path(os.environ.get("BUCKETS_ROOT") or Path(tempfile.gettempdir(), "buckets"))


@dataclass
class BucketSpec:
    region: str = "north"


Bucket = finis.Kind("example.com/v1", "Bucket", spec=BucketSpec, crd=finis.Crd(own=True))


def directory_of(bucket: finis.Object[BucketSpec]) -> Path:
    # By UID, so that a new Bucket of the same name never inherits an old one's files.
    return ROOT / f"{bucket.name[:100]}-{bucket.uid}"


def provision(bucket: finis.Object[BucketSpec], ctx: finis.Context) -> None:
    directory = directory_of(bucket)
    directory.mkdir(parents=True, exist_ok=True)
    ctx.child(
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": f"{bucket.name}-access"},
            "data": {"url": directory.absolute().as_uri(), "region": bucket.spec.region},
        }
    )
    ctx.status["url"] = directory.absolute().as_uri()
    ctx.condition("Ready", True, "Provisioned")


def remove(bucket: finis.Object[BucketSpec], ctx: finis.Context) -> finis.Done:
    directory = directory_of(bucket)
    if (directory / "LOCK").exists():
        raise finis.Wait(f"{directory} is locked by a writer", seconds=2)
    # Cleanup runs at least once, so "already gone" is success.
    if directory.exists():
        shutil.rmtree(directory)
    return finis.DONE


buckets = finis.Controller(
    "buckets",
    Bucket,
    reconcile=provision,
    owns=[ConfigMap],
    finalizers=[finis.Finalizer("example.com/storage", remove)],
)

if __name__ == "__main__":
    finis.run(buckets)
