"""`finis topic`, and the two commands that its Pods run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from finis._base.errors import InputError
from finis.cli import output
from finis.cli.connection import Connection
from finis.cli.options import DURATION, connection_options
from finis.cli.serving import Serving, checked_by, serving_options_for_namespaces

if TYPE_CHECKING:
    from finis.controllers.topic import Endpoints
    from finis.controllers.topic._programs import Target
    from finis.controllers.topic._pubsub import Action

_Command = Callable[..., None]


def _variable(
    flag: str, envvar: str, metavar: str, help: str, **more: Any
) -> Callable[[_Command], _Command]:
    return click.option(flag, envvar=envvar, show_envvar=True, metavar=metavar, help=help, **more)


def endpoint_options(function: _Command) -> _Command:
    for option in (
        _variable("--emulator-host", "PUBSUB_EMULATOR_HOST", "HOST:PORT", "Use an emulator."),
        _variable("--token-endpoint", "PUBSUB_TOKEN_ENDPOINT", "URL", "Where keys get tokens."),
        _variable("--endpoint", "PUBSUB_ENDPOINT", "URL", "Pub/Sub's address."),
    ):
        option(function)
    return function


def take_endpoints(params: dict[str, Any]) -> Endpoints:
    from finis.controllers.topic import Endpoints

    names = {"pubsub": "endpoint", "token": "token_endpoint", "emulator_host": "emulator_host"}
    given = {field: params.pop(name) for field, name in names.items()}
    return Endpoints(**{field: value for field, value in given.items() if value is not None})


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND]")
@_variable("--publisher-image", "PUBSUB_PUBLISHER_IMAGE", "IMAGE", "The publishers' image.")
@click.option(
    "--publisher",
    type=click.Choice(["auto", "knative", "deployment"]),
    help="What runs a publisher.  [default: auto, which is Knative where it is installed]",
)
@click.option("--cluster-domain", metavar="DOMAIN", help="For addresses.  [default: cluster.local]")
@click.option("--project", metavar="ID", help="For Topics that name none.  [default: the key's]")
@click.option(
    "--verify-every",
    type=DURATION,
    help="How often to check that each topic is still there.  [default: 10m]",
)
@click.option(
    "--ops",
    type=click.Choice(["process", "jobs"]),
    help="Call Pub/Sub from here, or from Jobs and never read a key.  [default: process]",
)
@_variable("--job-image", "PUBSUB_TOPIC_IMAGE", "IMAGE", "The Jobs' image.")
@click.option(
    "--allow-delete-in-process",
    is_flag=True,
    help="With --ops jobs: read the key and delete from here when a namespace is terminating.",
)
@click.option(
    "--allow-own-identity",
    is_flag=True,
    help="Use Application Default Credentials where the default Secret does not exist.",
)
@endpoint_options
@serving_options_for_namespaces
@connection_options
def command(serving: Serving, connection: Connection, **params: Any) -> None:
    """Run the Pub/Sub Topic controller.

    Each Topic gets a Google Pub/Sub topic, and an HTTP endpoint that publishes CloudEvents to it.
    'finis manifests topic' prints what to install. Without -n it runs for every namespace.
    """
    ctx = click.get_current_context()
    if ctx.invoked_subcommand:
        for param in ctx.command.params:
            # Ignoring a misplaced --emulator-host would send the request to Google itself.
            if ctx.get_parameter_source(param.name or "") is ParameterSource.COMMANDLINE:
                ctx.fail(f"{param.opts[-1]} before '{ctx.invoked_subcommand}' would have no effect")
        return
    from finis.controllers.topic import Settings, controller

    try:
        endpoints = take_endpoints(params)
        given = {name: value for name, value in params.items() if value is not None}
        given.setdefault("publisher_image", "")
        settings = Settings(endpoints=endpoints, **given)
    except InputError as error:
        ctx.fail(str(error))
    serving.run(connection, [controller(settings)])


def _target_options(function: _Command) -> _Command:
    """Add what names a topic and the way to it, passed to the command as `target`."""

    @_variable("--project", "PROJECT_ID", "ID", "The topic's project.", required=True)
    @_variable("--topic", "PUBSUB_TOPIC_ID", "ID", "The topic's id.", required=True)
    @_variable(
        "--key",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "FILE",
        "A service-account key.",
        type=click.Path(readable=False, path_type=Path),
    )
    @click.option(
        "--own-identity", is_flag=True, help="Without a key, use Application Default Credentials."
    )
    @endpoint_options
    @functools.wraps(function)
    def run(project: str, topic: str, key: Path | None, own_identity: bool, **params: Any) -> None:
        from finis.controllers.topic._programs import Target
        from finis.controllers.topic._pubsub import TopicName

        try:
            target = Target(TopicName(project, topic), take_endpoints(params), key, own_identity)
        except InputError as error:
            raise click.UsageError(str(error)) from None
        function(target, **params)

    return run


@command.command()
@_target_options
@click.argument("action", envvar="ACTION", type=click.Choice(["create", "exists", "delete"]))
def op(target: Target, action: Action) -> None:
    """Create, look for or delete one topic, as a Job does.

    The action may also be given as $ACTION. Each may be repeated.
    """
    import asyncio

    from finis.controllers.topic._programs import operate

    asyncio.run(operate(action, target))
    output.say(f"{target.topic} {'is gone' if action == 'delete' else 'exists'}")


@command.command()
@_target_options
@click.option(
    "--host",
    default="",
    metavar="ADDRESS",
    callback=checked_by("finis._run.addresses", "check_host"),
    help="Listen here.  [default: everywhere]",
)
@_variable(
    "--port",
    "PORT",
    "N",
    "Listen on this port.",
    type=click.IntRange(0, 65535),
    default=8080,
    show_default=True,
)
def publish(target: Target, host: str, port: int) -> None:
    """Publish CloudEvents, posted over HTTP, to one topic."""
    import asyncio

    from finis.controllers.topic import _programs

    def listening(port: int) -> None:
        output.note(f"publishing to {target.topic} from port {port}")

    Serving().set_up_logging()
    asyncio.run(_programs.publish(target, host, port, listening))
