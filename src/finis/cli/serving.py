"""The flags that every controller command takes, and the call that runs controllers under them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from finis._base.errors import InputError
from finis.cli.connection import Connection
from finis.cli.options import DURATION, check_namespace

if TYPE_CHECKING:
    from finis._run.program import Source

T = TypeVar("T")


class Serving(NamedTuple):
    """The controller flags as given."""

    workers: int = 16
    lease: str | None = None
    no_lease: bool = False
    lease_duration: float = 15
    listen: str | None = None
    log_format: str | None = None
    log_level: str | None = None
    # Only where there are several. One is in `Connection`, as for every other command.
    namespaces: tuple[str, ...] = ()

    def set_up_logging(self) -> None:
        from finis._run import logs

        logs.set_up(self.log_format, self.log_level)

    def run(self, connection: Connection, source: Source, **overrides: Any) -> None:
        """Run controllers until a signal, or exit with the code of the failure that ends them.

        `source` is a list of Controllers and Loops, or `async (kube) -> list`. `overrides` are
        options of `finis.serve`; its `namespace` is that of `-n`, and None without.
        """
        from finis._run.program import main

        self.set_up_logging()
        options = {
            "namespace": self.namespaces or connection.namespace,
            "workers": self.workers,
            "lease": False if self.no_lease else self.lease,
            "lease_duration": self.lease_duration,
            "listen": self.listen,
            **overrides,
        }
        # Without `-n` for the client, whose namespace is then the Pod's or the context's.
        opened = functools.partial(connection.open, namespace=None, on_warning=None)
        if code := main(source, opened, **options):
            raise click.exceptions.Exit(code)


def checked_by(module: str, name: str) -> Callable[[click.Context, click.Parameter, T], T]:
    """A callback that makes a usage error of what that function refuses. It imports it late."""

    def check(ctx: click.Context, param: click.Parameter, value: T) -> T:
        if value is not None:
            try:
                getattr(import_module(module), name)(value)
            except InputError as error:
                raise click.BadParameter(str(error)) from None
        return value

    return check


_ADDRESSES = "finis._run.addresses"
_OPTIONS = (
    click.option(
        "--workers",
        type=click.IntRange(1, 10_000),
        metavar="N",
        help="How many objects each controller works on at once.  [default: 16]",
    ),
    click.option(
        "--lease",
        metavar="[NS/]NAME",
        callback=checked_by(_ADDRESSES, "parse_lease"),
        help="Act only while holding this Lease.  [default: one named after the controller]",
    ),
    click.option("--no-lease", is_flag=True, help="Take no Lease, and act even beside a copy."),
    click.option(
        "--lease-duration",
        type=DURATION,
        callback=checked_by(_ADDRESSES, "check_lease_duration"),
        help="How long a standby waits for a silent leader.  [default: 15s]",
    ),
    click.option(
        "--listen",
        metavar="HOST:PORT",
        callback=checked_by(_ADDRESSES, "parse_listen"),
        help="Serve /healthz, /readyz and /metrics here.",
    ),
    click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text]"),
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"]),
        help="[default: info]",
    ),
)


def serving_options(
    function: Callable[..., T], *, several_namespaces: bool = False
) -> Callable[..., T]:
    """Add the controller flags, passed to the command as `serving: Serving`.

    It goes above `connection_options`, whose `-n` it replaces: there the last of two would win, as
    in kubectl, and the first namespace would go unserved without a word.
    """

    @functools.wraps(function)
    def command(*args: Any, **params: Any) -> T:
        given = {name: params.pop(name) for name in Serving._fields}
        serving = Serving(**{name: value for name, value in given.items() if value is not None})
        if len(serving.namespaces) > 1 and not several_namespaces:
            raise click.UsageError("this command takes one -n: start it once for each namespace")
        if serving.lease and serving.no_lease:
            raise click.UsageError("--lease and --no-lease contradict each other: give one")
        first = serving.namespaces[0] if serving.namespaces else None
        if len(serving.namespaces) == 1:
            serving = serving._replace(namespaces=())
        return function(*args, serving=serving, namespace=first, **params)

    declared = vars(command)["__click_params__"]
    (index,) = (index for index, option in enumerate(declared) if option.name == "namespace")
    single = declared[index]
    declared[index] = click.Option(
        ["-n", "--namespace", "namespaces"],
        multiple=True,
        metavar="NAME",
        callback=_namespaces,
        shell_complete=lambda ctx, param, text: single.shell_complete(ctx, text),
        help="A namespace to work in; repeat it for several."
        if several_namespaces
        else single.help,
    )
    for option in reversed(_OPTIONS):
        option(command)
    return command


serving_options_for_namespaces = functools.partial(serving_options, several_namespaces=True)


def _namespaces(ctx: click.Context, param: click.Parameter, values: Any) -> tuple[str | None, ...]:
    return tuple(dict.fromkeys(check_namespace(ctx, param, value) for value in values))
