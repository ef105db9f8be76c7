"""ArangoDB's operator puts finalizers on Pods and claims that only it removes."""

import finis
from finis.controllers.release._rule import Release
from finis.kinds import PersistentVolumeClaim, Pod

_PARENT_FINALIZER = "database.arangodb.com/remove-child-finalizers"

ARANGODB = Release(
    parent=finis.Kind("database.arangodb.com/v1", "ArangoDeployment"),
    children=(Pod, PersistentVolumeClaim),
    finalizers=(
        _PARENT_FINALIZER,
        "database.arangodb.com/graceful-shutdown",
        "replication.database.arangodb.com/stop-sync",
        "agent.database.arangodb.com/agency-serving",
        "dbserver.database.arangodb.com/drain",
        "gateway.database.arangodb.com/tls-keyfile",
        "pod.database.arangodb.com/delay",
        "pvc.database.arangodb.com/member-exists",
    ),
    match_label="arango_deployment",
    match_also="app=arangodb",
    force_delete=(Pod,),
    parent_finalizer=_PARENT_FINALIZER,
)
