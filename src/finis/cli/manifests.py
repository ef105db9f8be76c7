"""`finis manifests`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import click

from finis._base.errors import InputError
from finis.cli import output
from finis.cli.options import check_namespace

if TYPE_CHECKING:
    from finis._manifests.build import Program

_READY_MADE = ("audit", "metacontroller", "topic")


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
@click.argument("target", metavar="(FILE.py|MODULE[:NAME] | audit | metacontroller | topic)")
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
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="Set an environment variable.")
@click.option(
    "--env-secret",
    multiple=True,
    metavar="SECRET|NAME=SECRET/KEY",
    help="Take variables from a Secret: all its keys, or one.",
)
@click.option(
    "--mount-secret", multiple=True, metavar="SECRET:PATH", help="Mount a Secret as a folder."
)
@click.option(
    "--requests",
    multiple=True,
    metavar="cpu=Q,memory=Q",
    help="Resource requests.  [default: cpu=50m,memory=128Mi]",
)
@click.option("--limits", multiple=True, metavar="cpu=Q,memory=Q", help="Resource limits.")
def command(
    target: str,
    image: str | None,
    namespace: str | None,
    namespaced: bool,
    name: str | None,
    crds: bool | None,
    shards: int | None,
    **settings: tuple[str, ...],
) -> None:
    """Print a controller's CRDs, RBAC and Deployment. It needs no cluster.

    \b
        finis manifests buckets.py --image example.com/buckets:1.0 | kubectl apply -f -
    """
    from finis._manifests.build import build
    from finis._manifests.container import parse_container
    from finis._manifests.yaml import as_yaml

    if shards and target in _READY_MADE:
        raise click.UsageError(f"{target} cannot be sharded: leave out --shards")
    if namespaced and target == "metacontroller":
        raise click.UsageError(
            "Metacontroller's own kinds are cluster-wide: leave out --namespaced"
        )
    try:
        container = parse_container(**settings)
    except InputError as error:
        raise click.UsageError(str(error)) from None
    program = _program(target, wanted=crds)
    for warning in program.warnings:
        output.warn(warning)
    documents = program.crds
    if crds and not documents:
        raise click.ClickException(f"{target} has no CRD to print: give its Kind a spec= type")
    if not crds:
        name = name or program.name
        documents, warnings = build(
            program,
            name=name,
            image=image,
            namespace=namespace or (name if target == "metacontroller" else f"{name}-system"),
            new_namespace=not namespace,
            namespaced=namespaced,
            shards=shards,
            container=container,
        )
        for warning in warnings:
            output.warn(warning)
    click.echo(as_yaml(documents), nl=False)


def _program(target: str, *, wanted: bool | None) -> Program:
    import sys
    from contextlib import redirect_stdout

    from finis._manifests.build import Program, program_of
    from finis._run.load import in_image, load

    if target == "audit":
        return Program("finis-audit", [], [], [target, "--watch"], observer=True)
    if target == "metacontroller":
        from finis.controllers.metacontroller import crds, metacontroller

        return Program(target, [metacontroller()], [] if wanted is False else crds(), [target])
    if target == "topic":
        from finis.controllers.topic import Settings, controller

        topic = controller(Settings(publisher_image="unused"))
        images = ("PUBSUB_TOPIC_IMAGE", "PUBSUB_PUBLISHER_IMAGE")
        return program_of([topic], [target], crds=wanted, image_variables=images)
    # What the author's code prints on import must not end up in the YAML.
    with redirect_stdout(sys.stderr):
        controllers = load(target)
    return program_of(controllers, ["run", in_image(target)], crds=wanted)
