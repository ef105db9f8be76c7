"""`finis manifests`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from finis.cli import output
from finis.cli.options import check_namespace

if TYPE_CHECKING:
    from finis._loop.loop import Loop

_READY_MADE = ("metacontroller", "topic")


class _Program(NamedTuple):
    name: str
    loops: list[Loop]
    crds: list[dict[str, Any]]
    arguments: list[str]
    image_variables: tuple[str, ...] = ()


def _matching(pattern: str, wanted: str) -> Any:
    def check(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
        if value is None:
            return None
        # kubectl reads `-n=shop` as `-n shop`.
        value = value.removeprefix("=")
        if not re.fullmatch(pattern, value):
            raise click.BadParameter(f"{value!r} is no {wanted}")
        return value

    return check


@click.command()
@click.argument("target", metavar="(FILE.py|MODULE[:NAME] | metacontroller | topic)")
@click.option(
    "--image",
    metavar="IMAGE",
    callback=_matching(r"[A-Za-z0-9][!-~]*", "image, such as registry.example.com/buckets:1.0"),
    help="The image to run, with `finis` on its PATH.  [default: NAME:dev]",
)
@click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    callback=check_namespace,
    help="Install into this existing namespace.  [default: a new one, NAME-system]",
)
@click.option(
    "--namespaced", is_flag=True, help="Work in that namespace alone, and with a Role if possible."
)
@click.option(
    "--name",
    metavar="NAME",
    callback=_matching("[a-z]([a-z0-9-]{0,38}[a-z0-9])?", "name: use up to 40 of a-z, 0-9 and '-'"),
    help="The name of the workload and its Lease.  [default: the first controller's]",
)
@click.option("--crds/--no-crds", default=None, help="Print the CRDs alone, or leave them out.")
@click.option(
    "--shards", type=click.IntRange(1, 999), metavar="N", help="Print a StatefulSet of N shards."
)
def command(
    target: str,
    image: str | None,
    namespace: str | None,
    namespaced: bool,
    name: str | None,
    crds: bool | None,
    shards: int | None,
) -> None:
    """Print a controller's CRDs, RBAC and Deployment. It needs no cluster.

    \b
        finis manifests buckets.py --image example.com/buckets:1.0 | kubectl apply -f -
    """
    from finis._manifests.install import Install
    from finis._manifests.yaml import as_yaml

    if shards and target in _READY_MADE:
        raise click.UsageError(f"{target} cannot be sharded: leave out --shards")
    if namespaced and target == "metacontroller":
        raise click.UsageError(
            "Metacontroller's own kinds are cluster-wide: leave out --namespaced"
        )
    program = _program(target, with_crds=crds is not False)
    documents = program.crds
    if crds and not documents:
        raise click.ClickException(f"{target} has no CRD to print: give its Kind a spec= type")
    if not crds:
        name = name or program.name
        if image is None:
            image = f"{name}:dev"
            output.warn(f"the image is {image}; --image names the real one")
        install = Install(
            name,
            namespace or (name if target == "metacontroller" else f"{name}-system"),
            image,
            program.arguments,
            dict.fromkeys(program.image_variables, image),
            namespaced,
            shards,
        )
        roles = list(install.rbac(program.loops))
        if any("*" in rule.get("resources", ()) for r in roles for rule in r.get("rules", ())):
            output.warn("the role covers every resource, Secrets included; narrow it if you can")
        # Never a namespace of the user's: deleting these manifests would delete it.
        home = [] if namespace else [install.namespace_object()]
        documents = [*documents, *home, *roles, *install.workload()]
    click.echo(as_yaml(documents), nl=False)


def _program(target: str, *, with_crds: bool) -> _Program:
    import sys
    from contextlib import redirect_stdout

    from finis._base.groups import is_custom
    from finis._manifests.install import crds_of, defined_kinds
    from finis._run.addresses import as_name
    from finis._run.load import in_image, load
    from finis._run.serve import Runnable, loops_of

    if target == "metacontroller":
        from finis.controllers.metacontroller import crds, metacontroller

        return _Program(target, [metacontroller()], crds() if with_crds else [], [target])
    controllers: list[Runnable]
    if target == "topic":
        from finis.controllers.topic import Settings, controller

        controllers = [controller(Settings(publisher_image="unused"))]
        arguments, variables = [target], ["PUBSUB_TOPIC_IMAGE", "PUBSUB_PUBLISHER_IMAGE"]
    else:
        # What the author's code prints on import must not end up in the YAML.
        with redirect_stdout(sys.stderr):
            controllers = load(target)
        arguments, variables = ["run", in_image(target)], []
    loops = loops_of(controllers)
    own = [kind for each in controllers for kind in loops_of([each])[0].kinds]
    defined = defined_kinds(loops, own) if with_crds else []
    for kind in dict.fromkeys(own if with_crds else ()):
        if is_custom(kind) and kind not in defined:
            output.warn(f"{kind} has no spec= type, so its CRD is taken to be installed already")
    name = as_name(controllers[0].name)
    return _Program(name, loops, crds_of(defined), arguments, tuple(variables))
