"""The options that commands share. Importing this stays cheap: `--help` comes through here."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from finis._base.durations import parse_duration
from finis._base.errors import InputError
from finis.cli.connection import Connection

T = TypeVar("T")

# kubectl's rarer connection flags, which would crowd a command's own out of its help.
_RARE = (
    "--cluster", "--user", "--token", "--username", "--password", "--as-uid", "--tls-server-name",
    "--certificate-authority", "--client-certificate", "--client-key", "--kuberc",
)  # fmt: skip
_RARE_FLAGS = ("--insecure-skip-tls-verify", "--disable-compression", "--warnings-as-errors")
# Scripts carry these, and they change no outcome.
_IGNORED = (("--cache-dir",), ("-v", "--v"))

# What may also stand before the command's name: options with a value, and flags.
LEADING_OPTIONS = frozenset(
    ("--kubeconfig", "--context", "-n", "--namespace", "-s", "--server", "--request-timeout")
).union(
    ("--as", "--as-group", "--as-user-extra", "-l", "--selector", "-o", "--output"),
    _RARE,
    *_IGNORED,
)
LEADING_FLAGS = frozenset(("-A", "--all-namespaces", *_RARE_FLAGS))


class Duration(click.ParamType):  # type: ignore[type-arg]
    """`90s`, `5m`, `1h30m`, or a bare number of seconds; as seconds."""

    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        if not isinstance(value, str):
            return float(value)
        try:
            seconds = parse_duration(
                f"{value}s" if re.fullmatch(r"[0-9]*\.?[0-9]+", value) else value
            )
        except InputError as error:
            self.fail(str(error), param, ctx)
        if seconds < 0:
            self.fail(f"{value!r} is negative", param, ctx)
        return seconds


DURATION = Duration()


def check_namespace(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    # An empty one is mostly an unset shell variable, and must not fall back to another namespace.
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", value):
        raise click.BadParameter(f"{value!r} is no namespace: use a-z, 0-9 and '-'")
    return value


def not_empty(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value == "":
        raise click.BadParameter("it is empty")
    return value


def _selector(ctx: click.Context, param: click.Parameter, value: str | None) -> str:
    if value is None:
        return ""
    from finis._base.selectors import Selector

    try:
        selector = str(Selector(value))
    except InputError as error:
        raise click.BadParameter(str(error)) from None
    if not selector:
        raise click.BadParameter("it is empty, and would match everything")
    return selector


def _wants_json(ctx: click.Context, param: click.Parameter, value: str | None) -> bool:
    if value is not None and value != "json":
        raise click.BadParameter(f"{value!r} is no output format; there is 'json'")
    return value is not None


def _effects(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> frozenset[str]:
    known = click.Choice(["data", "address", "cascade", "outside", "kept", "stranded"])
    words = (word.strip() for value in values for word in value.split(","))
    return frozenset(known.convert(word, param, ctx) for word in words)


def _completer(name: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
        from finis.cli import suggest

        return suggest.suggestions(name, Connection.take(dict(ctx.params)), ctx, param, incomplete)

    return complete


# For `shell_complete=` of an argument: TYPE/NAME… or TYPE NAME…; TYPE[/NAME]…; and TYPE….
complete_targets = _completer("targets")
complete_types_or_objects = _completer("types-or-objects")
complete_types = _completer("types")

_CONNECTION_OPTIONS = (
    click.option(
        "-n",
        "--namespace",
        metavar="NAME",
        callback=check_namespace,
        shell_complete=_completer("namespaces"),
        help="The namespace to work in.",
    ),
    click.option(
        "--kubeconfig",
        type=click.Path(readable=False),
        metavar="FILE",
        callback=not_empty,
        help="Use this file, not $KUBECONFIG or ~/.kube/config.",
    ),
    click.option(
        "--context",
        metavar="NAME",
        callback=not_empty,
        shell_complete=_completer("contexts"),
        help="Use this context, not the current one.",
    ),
    click.option(
        "-s",
        "--server",
        metavar="URL",
        callback=not_empty,
        help="Use this API server. --token, --user, --cluster and kubectl's other connection "
        "flags work too.",
    ),
    *(click.option(name, hidden=True, callback=not_empty) for name in _RARE),
    *(click.option(name, hidden=True, is_flag=True) for name in _RARE_FLAGS),
    *(click.option(*names, hidden=True, expose_value=False) for names in _IGNORED),
    click.option("--as-user-extra", hidden=True, multiple=True),
    click.option("--as", "as_user", metavar="USER", callback=not_empty, help="Act as this user."),
    click.option(
        "--as-group", "as_groups", metavar="GROUP", multiple=True, help="Act as this group, too."
    ),
    click.option(
        "--request-timeout",
        type=DURATION,
        default="30s",
        show_default=True,
        help="How long one request may take.",
    ),
)


def connection_options(function: Callable[..., T]) -> Callable[..., T]:
    """Add kubectl's connection options, passed to the command as `connection: Connection`."""

    @functools.wraps(function)
    def command(*args: Any, **params: Any) -> T:
        connection = Connection.take(params)
        if connection.namespace and params.get("all_namespaces"):
            raise click.UsageError("-n and -A contradict each other: give one")
        if params.get("dry_run") and params.get("yes"):
            raise click.UsageError("--dry-run and --yes contradict each other: give one")
        return function(*args, connection=connection, **params)

    for option in reversed(_CONNECTION_OPTIONS):
        option(command)
    return command


all_namespaces_option = click.option(
    "-A", "--all-namespaces", is_flag=True, help="Work in every namespace."
)
selector_option = click.option(
    "-l",
    "--selector",
    metavar="SELECTOR",
    callback=_selector,
    help="Only objects with these labels.",
)
json_option = click.option(
    "-o",
    "--output",
    "as_json",
    metavar="json",
    callback=_wants_json,
    shell_complete=lambda ctx, param, incomplete: ["json"],
    help="Print one JSON document.",
)
timeout_option = click.option(
    "--timeout",
    type=DURATION,
    default="5m",
    show_default=True,
    help="How long to wait in all; 0 for no limit.",
)
refuse_option = click.option(
    "--refuse",
    multiple=True,
    metavar="EFFECT,...",
    callback=_effects,
    help="Exit with 2, even with --yes, if the cost includes one of these: data, address, "
    "cascade, outside, kept, stranded.",
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
