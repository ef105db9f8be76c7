"""Kubernetes deletions that finish, and operators that clean up before they let go."""

# Exports are lazy: importing aiohttp, or even typing, costs more than `finis --help` may take.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from finis import kinds as kinds
    from finis import names as names
    from finis import sync as sync
    from finis._audit.result import Audit, Finding
    from finis._base.builtin import is_builtin_finalizer
    from finis._base.errors import (
        ApiError,
        Blocked,
        ConfigError,
        Conflict,
        Error,
        Forbidden,
        InputError,
        Invalid,
        InvalidSpec,
        NamespaceTerminating,
        NotFound,
        NotServed,
        Refused,
        Unauthorized,
        Unreachable,
        Wait,
    )
    from finis._base.kind import Crd, Kind, optional
    from finis._base.known_finalizers import known_finalizer
    from finis._base.objects import Change, Object, OwnerReference, Ref
    from finis._base.resource import Resource, Unseen
    from finis._base.selectors import Selector
    from finis._client.client import Client
    from finis._client.connect import connect
    from finis._client.errors import ExecFailed
    from finis._controller.context import Context
    from finis._controller.controller import DONE, Controller, Done, Finalizer, PassOutcome
    from finis._controller.errors import JobFailed, NotOwned
    from finis._controller.tasks import TaskContext
    from finis._deletion.errors import Stuck
    from finis._deletion.result import DeletePlan
    from finis._deletion.rules.cost import Impact
    from finis._diagnosis.result import (
        Blocker,
        Diagnosis,
        FinalizerOwner,
        Remedy,
        Said,
        StuckReport,
    )
    from finis._graph.protection import Protection
    from finis._loop.cache import Cache
    from finis._loop.context import LoopContext
    from finis._loop.key import Key
    from finis._loop.loop import Loop, Watch
    from finis._loop.record.cleanup import Cleanup
    from finis._protect.result import ProtectionChange
    from finis._run.program import run
    from finis._run.serve import serve

__version__ = "0.2.0"

__all__ = [
    "DONE",
    "ApiError",
    "Audit",
    "Blocked",
    "Blocker",
    "Cache",
    "Change",
    "Cleanup",
    "Client",
    "ConfigError",
    "Conflict",
    "Context",
    "Controller",
    "Crd",
    "DeletePlan",
    "Diagnosis",
    "Done",
    "Error",
    "ExecFailed",
    "Finalizer",
    "FinalizerOwner",
    "Finding",
    "Forbidden",
    "Impact",
    "InputError",
    "Invalid",
    "InvalidSpec",
    "JobFailed",
    "Key",
    "Kind",
    "Loop",
    "LoopContext",
    "NamespaceTerminating",
    "NotFound",
    "NotOwned",
    "NotServed",
    "Object",
    "OwnerReference",
    "PassOutcome",
    "Protection",
    "ProtectionChange",
    "Ref",
    "Refused",
    "Remedy",
    "Resource",
    "Said",
    "Selector",
    "Stuck",
    "StuckReport",
    "TaskContext",
    "Unauthorized",
    "Unreachable",
    "Unseen",
    "Wait",
    "Watch",
    "connect",
    "is_builtin_finalizer",
    "known_finalizer",
    "optional",
    "run",
    "serve",
]

_HOMES = {
    "_audit.result": "Audit Finding",
    "_protect.result": "ProtectionChange",
    "_graph.protection": "Protection",
    "_diagnosis.result": "Blocker Diagnosis FinalizerOwner Remedy Said StuckReport",
    "_base.errors": (
        "ApiError Blocked ConfigError Conflict Error Forbidden InputError Invalid "
        "InvalidSpec NamespaceTerminating NotFound NotServed Refused "
        "Unauthorized Unreachable Wait"
    ),
    "_base.kind": "Crd Kind optional",
    "_base.known_finalizers": "known_finalizer",
    "_base.objects": "Change Object OwnerReference Ref",
    "_base.resource": "Resource Unseen",
    "_base.selectors": "Selector",
    "_client.client": "Client",
    "_client.errors": "ExecFailed",
    "_client.connect": "connect",
    "_controller.context": "Context",
    "_controller.controller": "DONE Controller Done Finalizer PassOutcome",
    "_run.program": "run",
    "_run.serve": "serve",
    "_controller.errors": "JobFailed NotOwned",
    "_controller.tasks": "TaskContext",
    "_deletion.errors": "Stuck",
    "_deletion.result": "DeletePlan",
    "_deletion.rules.cost": "Impact",
    "_loop.key": "Key",
    "_loop.record.cleanup": "Cleanup",
    "_loop.cache": "Cache",
    "_loop.context": "LoopContext",
    "_loop.loop": "Loop Watch",
    "_base.builtin": "is_builtin_finalizer",
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name):
        from importlib import import_module

        if name in ("kinds", "names", "sync"):
            return import_module(f"finis.{name}")
        for home, exports in _HOMES.items():
            if name in exports.split():
                value = globals()[name] = getattr(import_module(f"finis.{home}"), name)
                return value
        raise AttributeError(f"module 'finis' has no attribute {name!r}")

    def __dir__():
        return __all__
