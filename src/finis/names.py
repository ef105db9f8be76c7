"""The finalizers, labels and annotations that finis writes into clusters.

They are stored data: a later release keeps reading every one of them.
"""

PREFIX = "finis.dev"

# Labels on a child: which controller made it, and for which object.
CONTROLLER_LABEL = f"{PREFIX}/controller"
OWNER_LABEL = f"{PREFIX}/owner-uid"
# Label on a Job that `ctx.job` started: the name that the handler gave it.
JOB_LABEL = f"{PREFIX}/job"

# Annotation on a Job that a cleanup started, and not a reconcile.
CLEANUP_ANNOTATION = f"{PREFIX}/cleanup"

# Annotation on a child: a digest of the manifest last applied.
DIGEST_ANNOTATION = f"{PREFIX}/digest"
# Annotation on a child that can have no owner reference: its object, as `namespace/name`.
OWNER_ANNOTATION = f"{PREFIX}/owner"

# Label on a ControllerRevision that has what a controller remembers of one object: the controller's
# name. The annotation has that record, as JSON: {"object", "sections"}.
RECORDS_LABEL = f"{PREFIX}/records-of"
MEMO_ANNOTATION = f"{PREFIX}/memo"
# Annotation with which a person accepts the pins of the object whose UID it ends in.
ACCEPT_ANNOTATION = f"accept.{PREFIX}/"

# The rest end in the controller's name, since several controllers may share an object.

# Annotation: {"uid", "values"} as JSON, the values that `ctx.pin` stored.
PINS_ANNOTATION = f"pins.{PREFIX}/"
# Annotation: {"uid", "values"} as JSON, the objects that `ctx.hold` keeps, by their UID.
HOLDS_ANNOTATION = f"holds.{PREFIX}/"
# Annotation: {"uid", "values"} as JSON, how the latest Job of each `ctx.job` name ended.
JOBS_ANNOTATION = f"jobs.{PREFIX}/"
# Annotation: {"uid", "values"} as JSON, the spec that `ctx.last_spec` gives.
SPEC_ANNOTATION = f"spec.{PREFIX}/"
# Annotation: the kinds of its children that the garbage collector alone would not remove.
KINDS_ANNOTATION = f"kinds.{PREFIX}/"
# Annotation: the `when` and the Lease of the installation that added the finalizers, as JSON.
INSTALLATION_ANNOTATION = f"installation.{PREFIX}/"
# Annotation on a held object: the kinds of its holders, as JSON.
HELD_ANNOTATION = f"held.{PREFIX}/"
# Annotation: {"reason", "message"} as JSON, why the last pass stopped short. It is used where the
# kind's status keeps no conditions.
REASON_ANNOTATION = f"reason.{PREFIX}/"
# Condition type, with status False, that says the same where the status keeps conditions.
REASON_CONDITION = f"{PREFIX}/"
# Finalizer on an object with children that the garbage collector will not remove.
CHILDREN_FINALIZER = f"children.{PREFIX}/"
# Finalizer on an object that another one holds through `ctx.hold`.
HOLD_FINALIZER = f"hold.{PREFIX}/"

# Label on the Secrets that record young objects and orphans: whose they are. Each has one key,
# with a list of entries as JSON.
RECORD_LABEL = f"{PREFIX}/record"
RECORD_KEY = "entries.json.gz"
# Finalizer on a child that is made once. It comes off after the cleanup of its owner.
ONCE_FINALIZER = f"once.{PREFIX}/"

# Annotation that a user sets to "true": no handler runs for the object, and its finalizers stay.
PAUSE_ANNOTATION = f"{PREFIX}/paused"

# The finalizer that `finis release` puts on parents unless it is given another.
RELEASE_FINALIZER = f"{PREFIX}/release-children"

# Annotation on a Lease: the controllers that its holder runs, as a JSON list.
RUNS_ANNOTATION = f"{PREFIX}/controllers"
# Annotation on a Lease: the kinds, `when` and namespaces that its holder acts on, as JSON.
CLAIMS_ANNOTATION = f"{PREFIX}/claims"
# Annotation on a Lease: a process that waits to take over, and when it last said so.
STANDBY_ANNOTATION = f"{PREFIX}/standby"

# Finalizer on a Metacontroller controller object whose own finalizer may be on parents, and the
# annotation beside it that lists their types. The second ends in the namespace given with `-n`.
METACONTROLLER_HOLD = f"{PREFIX}/metacontroller"
METACONTROLLER_NAMESPACE_HOLD = f"metacontroller.{PREFIX}/"
# Annotation on a ControllerRevision: the `fieldPaths` that its patch was taken at, as a JSON list.
FIELD_PATHS_ANNOTATION = f"{PREFIX}/field-paths"

# The ValidatingAdmissionPolicy of `finis protect`. Its bindings add `-0`, `-1` and so on.
PROTECT_POLICY = "finis-protect"
# Annotation on such a binding: its protections, as a JSON list of {"object", "type", "reason",
# "guards"}. An object there is [apiVersion, kind, namespace, name, uid].
PROTECTIONS_ANNOTATION = f"{PREFIX}/protections"
# Annotations beside it, made from it for the policy to read: `group/kind/namespace/name/` of each
# object whose deletion is refused, one to a line; and the same with the message after it.
GUARDED_ANNOTATION = f"{PREFIX}/guarded"
REFUSALS_ANNOTATION = f"{PREFIX}/refusals"
# Annotation on the policy: the names of its bindings with their UIDs, as a JSON object.
BINDINGS_ANNOTATION = f"{PREFIX}/bindings"

# The start of the name of a Secret that `finis uninstall` keeps in a release's namespace until it
# is done, and its key: a JSON list of [object, finalizers], for those that lose their controller.
UNINSTALL_SECRET = "finis-uninstall-"
UNINSTALL_KEY = "held.json.gz"
