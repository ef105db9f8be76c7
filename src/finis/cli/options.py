"""The options that commands share. Importing this stays cheap: `--help` comes through here."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from finis._base.errors import InputError
from finis.cli.connection import Connection

if TYPE_CHECKING:
    pass

T = TypeVar("T")

# What may also stand before the command's name: options with a value, and flags.
LEADING_OPTIONS = frozenset(
    ("--kubeconfig", "--context", "-n", "--namespace", "--as", "--as-group", "--request-timeout")
) | {"-l", "--selector", "-o", "--output"}
LEADING_FLAGS = frozenset(("-A", "--all-namespaces"))

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?|\.[0-9]+"
_TERM = rf"({_NUMBER})(ms|[smhd])"


class Duration(click.ParamType):  # type: ignore[type-arg]
    """`90s`, `5m`, `1h30m`, or a bare number of seconds; as seconds."""

    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        if not isinstance(value, str):
            return float(value)
        text = f"{value}s" if re.fullmatch(_NUMBER, value) else value
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_TERM, text))
        # Go's limit too, about 290 years. Far beyond it, dates overflow.
        if not re.fullmatch(f"(?:{_TERM})+", text) or seconds > 9e9:
            self.fail(f"{value!r} is no duration, such as 90s, 5m or 1h30m", param, ctx)
        return seconds


DURATION = Duration()


def _short_value(value: str) -> str:
    # kubectl reads `-n=shop` as `-n shop`; click keeps the sign.
    return value.removeprefix("=")


def check_namespace(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    value = _short_value(value)
    # An empty one is mostly an unset shell variable, and must not fall back to another namespace.
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", value):
        raise click.BadParameter(f"{value!r} is no namespace: use a-z, 0-9 and '-'")
    return value


def _not_empty(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value == "":
        raise click.BadParameter("it is empty")
    return value


def _selector(ctx: click.Context, param: click.Parameter, value: str | None) -> str:
    if value is None:
        return ""
    from finis._base.selectors import Selector

    try:
        selector = str(Selector(_short_value(value)))
    except InputError as error:
        raise click.BadParameter(str(error)) from None
    if not selector:
        raise click.BadParameter("it is empty, and would match everything")
    return selector


def _wants_json(ctx: click.Context, param: click.Parameter, value: str | None) -> bool:
    if value is not None and _short_value(value) != "json":
        raise click.BadParameter(f"{value!r} is no output format; there is 'json'")
    return value is not None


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
        callback=_not_empty,
        help="Use this file, not $KUBECONFIG or ~/.kube/config.",
    ),
    click.option(
        "--context",
        metavar="NAME",
        callback=_not_empty,
        shell_complete=_completer("contexts"),
        help="Use this context, not the current one.",
    ),
    click.option("--as", "as_user", metavar="USER", callback=_not_empty, help="Act as this user."),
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
dry_run_option = click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
