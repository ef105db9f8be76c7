"""All that `finis manifests` prints, as documents and warnings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from finis._base.groups import is_custom
from finis._loop.loop import Loop
from finis._loop.record.entries import empty_secret, record_name, secret_names
from finis._manifests.container import Container
from finis._manifests.install import Install, crds_of, defined_kinds
from finis._run.addresses import as_name
from finis._run.serve import Runnable, loops_of

Documents = list[dict[str, Any]]


class Program(NamedTuple):
    """What is to be installed. `image_variables` are set to its own image."""

    name: str
    loops: list[Loop]
    crds: Documents
    arguments: list[str]
    image_variables: tuple[str, ...] = ()
    warnings: Sequence[str] = ()
    observer: bool = False


def program_of(
    controllers: Sequence[Runnable],
    arguments: list[str],
    *,
    crds: bool | None,
    image_variables: tuple[str, ...] = (),
) -> Program:
    """`crds` is True for `--crds`, which vouches for typed kinds, and False for `--no-crds`."""
    loops = loops_of(controllers)
    handled = [kind for each in controllers for kind in loops_of([each])[0].kinds]
    defined = [] if crds is False else defined_kinds(loops, handled if crds else ())
    warnings = [
        f"the CRD of {kind} is taken to be installed already. If this operator defines the kind, "
        "say so with Kind(..., crd=finis.Crd(own=True))"
        for kind in dict.fromkeys(() if crds is False else handled)
        if is_custom(kind) and kind not in defined
    ]
    name = as_name(controllers[0].name)
    return Program(name, loops, crds_of(defined), arguments, image_variables, warnings)


def build(
    program: Program,
    *,
    name: str,
    image: str | None,
    namespace: str,
    new_namespace: bool,
    namespaced: bool,
    shards: int | None,
    container: Container,
) -> tuple[Documents, list[str]]:
    """The CRDs, RBAC and workload, and what to warn of."""
    warnings = []
    if image is None:
        image = f"{name}:dev"
        warnings.append(f"the image is {image}; --image names the real one")
    variables = dict.fromkeys(program.image_variables, image) | container.env
    container = container._replace(env=variables)
    install = Install(
        name, namespace, image, program.arguments, container, namespaced, shards, program.observer
    )
    roles = list(install.observer_rbac() if program.observer else install.rbac(program.loops))
    if any("*" in rule.get("resources", ()) for r in roles for rule in r.get("rules", ())):
        warnings.append("the role covers every resource, Secrets included; narrow it if you can")
    # Never a namespace of the user's: deleting these manifests would delete it.
    home = [install.namespace_object()] if new_namespace else []
    records = [
        empty_secret(record, namespace, secret)
        for record in dict.fromkeys(record_name(x.name) for x in program.loops if x.cleanup)
        for secrets in secret_names(record)
        for secret in secrets
    ]
    return [*program.crds, *home, *roles, *records, *install.workload()], warnings
