"""Databases whose Pods are drained before they go, and a release that needs no drain at the end.

A member's Pod carries a finalizer, so that its data can move to the others before it is replaced.
When the whole Database is deleted there is nowhere to move it to: the release takes the finalizers
off, and ends the Pods at once.

finis manifests examples/release.py --crds | kubectl apply -f -
finis run examples/release.py
"""

from dataclasses import dataclass

import finis
from finis.controllers import release
from finis.kinds import Pod

DRAIN = "example.com/drain"


@dataclass
class DatabaseSpec:
    members: int = 2
    image: str = "postgres:17"


Database = finis.Kind("example.com/v1", "Database", spec=DatabaseSpec, crd=finis.Crd(own=True))


def run_members(database: finis.Object[DatabaseSpec], ctx: finis.Context) -> None:
    if finis.names.RELEASE_FINALIZER not in database.finalizers:
        # A Database deleted now would vanish at once, and nothing would release its Pods.
        raise finis.Wait("the release does not hold it yet")
    for number in range(database.spec.members):
        metadata = {
            "name": f"{database.name}-{number}",
            "labels": {"example.com/database": database.name},
            "finalizers": [DRAIN],
        }
        spec = {"containers": [{"name": "member", "image": database.spec.image}]}
        ctx.child(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, once=True
        )


databases = finis.Controller("databases", Database, reconcile=run_members, owns=[Pod])

members = release.loop(
    release.Release(
        parent=Database,
        children=[Pod],
        finalizers=[DRAIN],
        match_label="example.com/database",
        force_delete=[Pod],
    )
)

if __name__ == "__main__":
    finis.run(databases, members)
