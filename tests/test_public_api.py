"""What is exported stays for good, so a change here is a decision."""

import importlib
import subprocess
import sys

import pytest

import finis
from tests.support import ROOT

EXPORTS = {
    "finis": """
        ApiError Audit Blocked Blocker Cache Change Cleanup Client ConfigError Conflict Context
        Controller Crd DONE DeletePlan Diagnosis Done Error ExecFailed Finalizer FinalizerOwner
        Finding Forbidden Impact InputError Invalid InvalidSpec JobFailed Key Kind Loop LoopContext
        NamespaceTerminating NotFound NotOwned NotServed Object OwnerReference PassOutcome
        Protection ProtectionChange Ref Refused Remedy Resource Said Selector Stuck StuckReport
        TaskContext Unauthorized Unreachable Unseen Wait Watch connect is_builtin_finalizer
        known_finalizer optional run serve
    """,
    "finis.sync": "Client connect",
    "finis.testing": """
        ControlPlane Counterexample Exploration Fault FaultProxy PlaneError Request Result
        eventually explore run_cleanup run_reconcile running until
    """,
    "finis.controllers.metacontroller": "crds metacontroller",
    "finis.controllers.release": "ARANGODB Release loop",
    "finis.controllers.sweep": "ADMIRALTY Outcome Plan Removal Sweep carry_out loop plan restore",
    "finis.controllers.topic": "Endpoints Settings Topic controller",
}
KINDS = """
    APIService ClusterRole ClusterRoleBinding ConfigMap CronJob CustomResourceDefinition DaemonSet
    Deployment Event Ingress Job Lease MutatingWebhookConfiguration Namespace NetworkPolicy Node
    PersistentVolume PersistentVolumeClaim Pod PodDisruptionBudget ReplicaSet Role RoleBinding
    Secret Service ServiceAccount StatefulSet StorageClass ValidatingWebhookConfiguration
"""
# Clusters hold these.
NAMES = {
    "PREFIX": "finis.dev",
    "CONTROLLER_LABEL": "finis.dev/controller",
    "OWNER_LABEL": "finis.dev/owner-uid",
    "JOB_LABEL": "finis.dev/job",
    "DIGEST_ANNOTATION": "finis.dev/digest",
    "OWNER_ANNOTATION": "finis.dev/owner",
    "PINS_ANNOTATION": "pins.finis.dev/",
    "HOLDS_ANNOTATION": "holds.finis.dev/",
    "JOBS_ANNOTATION": "jobs.finis.dev/",
    "PAUSE_ANNOTATION": "finis.dev/paused",
    "SPEC_ANNOTATION": "spec.finis.dev/",
    "KINDS_ANNOTATION": "kinds.finis.dev/",
    "INSTALLATION_ANNOTATION": "installation.finis.dev/",
    "HELD_ANNOTATION": "held.finis.dev/",
    "ONCE_FINALIZER": "once.finis.dev/",
    "CLEANUP_ANNOTATION": "finis.dev/cleanup",
    "RECORDS_LABEL": "finis.dev/records-of",
    "MEMO_ANNOTATION": "finis.dev/memo",
    "ACCEPT_ANNOTATION": "accept.finis.dev/",
    "REASON_ANNOTATION": "reason.finis.dev/",
    "REASON_CONDITION": "finis.dev/",
    "CHILDREN_FINALIZER": "children.finis.dev/",
    "HOLD_FINALIZER": "hold.finis.dev/",
    "RECORD_LABEL": "finis.dev/record",
    "RECORD_KEY": "entries.json.gz",
    "RELEASE_FINALIZER": "finis.dev/release-children",
    "CLAIMS_ANNOTATION": "finis.dev/claims",
    "STANDBY_ANNOTATION": "finis.dev/standby",
    "FIELD_PATHS_ANNOTATION": "finis.dev/field-paths",
    "RUNS_ANNOTATION": "finis.dev/controllers",
    "METACONTROLLER_HOLD": "finis.dev/metacontroller",
    "METACONTROLLER_NAMESPACE_HOLD": "metacontroller.finis.dev/",
    "PROTECT_POLICY": "finis-protect",
    "PROTECTIONS_ANNOTATION": "finis.dev/protections",
    "GUARDED_ANNOTATION": "finis.dev/guarded",
    "REFUSALS_ANNOTATION": "finis.dev/refusals",
    "BINDINGS_ANNOTATION": "finis.dev/bindings",
    "UNINSTALL_SECRET": "finis-uninstall-",
    "UNINSTALL_KEY": "held.json.gz",
}


def public(module):
    return {name: value for name, value in vars(module).items() if name[0].isalpha()}


@pytest.mark.parametrize("name", EXPORTS)
def test_the_exports_are_these(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == EXPORTS[name].split()
    assert None not in [getattr(module, export) for export in module.__all__]


def test_every_exported_error_is_a_finis_error():
    exported = [getattr(finis, name) for name in finis.__all__]
    errors = [e for e in exported if isinstance(e, type) and issubclass(e, BaseException)]
    assert errors and all(issubclass(error, finis.Error) for error in errors)


def test_the_kinds_and_the_stored_names_are_these():
    kinds = public(finis.kinds)
    assert {name: kind.kind for name, kind in kinds.items()} == {k: k for k in KINDS.split()}
    assert public(finis.names) == NAMES


def test_declaring_a_controller_imports_no_http_client():
    code = "import sys, runpy; runpy.run_path('examples/buckets.py');"
    code += "print('httptools' in sys.modules or 'aiohttp' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")
