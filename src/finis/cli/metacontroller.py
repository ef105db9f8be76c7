"""`finis metacontroller`, which also takes the Go program's flags so that its manifests start."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from finis.cli import errors, output
from finis.cli.connection import Connection
from finis.cli.options import DURATION, connection_options
from finis.cli.serving import Serving, checked_by, serving_options

if TYPE_CHECKING:
    from finis._client.client import Client

_GO_BOOLEANS = ("--leader-election", "--zap-devel")
_IGNORED = ("zap-encoder", "zap-stacktrace-level", "zap-time-encoding", "pprof-address")
_LEVELS = {"debug": "debug", "info": "info", "error": "error", "panic": "error"}
# From this verbosity on, the Go program logs each pass.
_DEBUG_VERBOSITY = 5
_check_listen = checked_by("finis._run.addresses", "parse_listen")
_check_lease = checked_by("finis._run.addresses", "parse_lease")


class _GoFlags(click.Command):
    """Long options with one dash or two, and booleans that are bare or take `=true`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = {name for param in self.get_params(ctx) for name in param.opts}

        def spelled_out(word: str) -> str:
            if word.startswith("-") and f"-{word}".partition("=")[0] in known:
                word = f"-{word}"
            return f"{word}=true" if word in _GO_BOOLEANS else word

        return super().parse_args(ctx, list(map(spelled_out, args)))


def _address(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    return "0" if value in ("0", "") else _check_listen(ctx, param, value)


def _log_level(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is not None and value.isdecimal():
        return "debug" if int(value) >= _DEBUG_VERBOSITY else "info"
    if value is not None and value.lower() not in _LEVELS:
        raise click.BadParameter(f"{value!r} is not debug, info, error or a number")
    return value and _LEVELS[value.lower()]


def _interval(ctx: click.Context, param: click.Parameter, value: float) -> float:
    if value <= 0:
        raise click.BadParameter("it must be longer than 0s")
    return value


def _ignored_options(function: Callable[..., None]) -> Callable[..., None]:
    for name in (*_IGNORED, "zap-devel"):
        click.option(f"--{name}", hidden=True, expose_value=False)(function)
    return function


_option = functools.partial(click.option, show_default=True)


@click.command(cls=_GoFlags)
@click.option(
    "--hand-back",
    is_flag=True,
    help="Take finis's finalizer off the controller objects and exit. Stop finis first.",
)
@click.option("--dry-run", is_flag=True, help="With --hand-back: show what it would do.")
@click.option(
    "--target-label-selector",
    metavar="SELECTOR",
    default="",
    callback=checked_by("finis", "Selector"),
    help="Run only the controller objects with these labels.",
)
@_option(
    "--apply-strategy",
    type=click.Choice(["dynamic-apply", "server-side-apply"]),
    default="dynamic-apply",
)
@_option("--apply-strategy-ssa-field-manager", metavar="NAME", default="metacontroller")
@_option(
    "--discovery-interval",
    type=DURATION,
    default="30s",
    callback=_interval,
    help="The longest wait before a missing CRD is looked for again.",
)
@_option(
    "--cache-flush-interval",
    type=DURATION,
    default="30m",
    help="Sync every parent at least this often; 0 for never.",
)
@click.option(
    "--client-go-qps",
    type=float,
    metavar="N",
    help="Limit requests a second. Without this and the next, there is no limit.",
)
@click.option("--client-go-burst", type=click.IntRange(1), metavar="N", help="Requests at once.")
@click.option(
    "--events-qps",
    type=click.FloatRange(0),
    default=1 / 300,
    metavar="N",
    help="Events a second on one object.  [default: one in 5m]",
)
@_option("--events-burst", type=click.IntRange(1), default=25, metavar="N", help="Events at once.")
@click.option(
    "--leader-election",
    type=bool,
    default=False,
    metavar="",
    help="Share the Go program's Lease, so that the two never act at once.",
)
@_option("--leader-election-id", metavar="NAME", default="metacontroller", callback=_check_lease)
@click.option(
    "--leader-election-namespace",
    metavar="NAME",
    callback=_check_lease,
    help="[default: the Pod's]",
)
@click.option(
    "--leader-election-resource-lock",
    type=click.Choice(["leases"]),
    hidden=True,
    expose_value=False,
)
@click.option(
    "--health-probe-bind-address",
    metavar="HOST:PORT",
    callback=_address,
    help="As --listen; 0 for none.  [default in a Pod: :8081]",
)
@click.option(
    "--metrics-address",
    metavar="HOST:PORT",
    callback=_address,
    help="As --listen; 0 for none.  [default in a Pod: :9999]",
)
@click.option("--zap-log-level", metavar="LEVEL", callback=_log_level, help="As --log-level.")
@_ignored_options
@serving_options
@connection_options
def command(serving: Serving, connection: Connection, **flags: Any) -> None:
    """Run DecoratorControllers and CompositeControllers, in place of the Go Metacontroller.

    Existing controller objects, webhooks and flags work unchanged. SIGTERM ends it cleanly.
    """
    if flags["hand_back"]:
        return _hand_back(connection, flags["target_label_selector"], flags["dry_run"])
    if flags["dry_run"]:
        raise click.UsageError("--dry-run goes with --hand-back")
    from finis.controllers.metacontroller import metacontroller

    loop = metacontroller(
        selector=flags["target_label_selector"],
        server_side_apply=flags["apply_strategy"] == "server-side-apply",
        apply_manager=flags["apply_strategy_ssa_field_manager"],
        discovery_interval=flags["discovery_interval"],
        resync_interval=flags["cache_flush_interval"] or None,
        events_per_second=flags["events_qps"],
        events_burst=flags["events_burst"],
    )
    serving = serving._replace(
        lease=_lease(serving, flags),
        log_level=serving.log_level or flags["zap_log_level"],
    )
    return serving.run(_throttled(connection, flags), [loop], listen=_listeners(serving, flags))


for _param in command.params:
    if isinstance(_param, click.Option) and _param.name == "workers":
        _param.default = 5
        _param.help = "How many parents each controller works on at once.  [default: 5]"


def _lease(serving: Serving, flags: dict[str, Any]) -> str | None:
    if not flags["leader_election"]:
        return serving.lease
    if serving.lease:
        raise click.UsageError("--lease and --leader-election both name a Lease: give one")
    parts = flags["leader_election_namespace"], flags["leader_election_id"]
    return "/".join(filter(None, parts))


def _listeners(serving: Serving, flags: dict[str, Any]) -> list[str]:
    # A manifest written for the Go program has probes that count on its ports.
    implied = "KUBERNETES_SERVICE_HOST" in os.environ and not serving.listen
    addresses = (
        serving.listen,
        flags["health_probe_bind_address"] or (":8081" if implied else None),
        flags["metrics_address"] or (":9999" if implied else None),
    )
    return [address for address in dict.fromkeys(addresses) if address and address != "0"]


def _throttled(connection: Connection, flags: dict[str, Any]) -> Connection:
    qps, burst = flags["client_go_qps"], flags["client_go_burst"]
    # To client-go, a negative rate is no limit, and 0 is the default.
    if (qps is None and burst is None) or (qps or 0) < 0:
        return connection

    class Throttled(Connection):
        def open(self, **overrides: Any) -> Any:
            return super().open(qps=qps or 5, burst=burst or 10, **overrides)

    return Throttled(*connection)


def _hand_back(connection: Connection, selector: str, dry_run: bool) -> None:
    from finis.controllers.metacontroller._handback import hand_back

    async def work(kube: Client) -> bool:
        outcomes = []
        async for controller, obstacle in hand_back(
            kube, selector, connection.namespace, dry_run=dry_run
        ):
            outcomes.append(not obstacle)
            if obstacle:
                output.complain("error", f"{controller} is kept: {obstacle}")
            else:
                output.say(f"{controller} {'would be' if dry_run else 'is'} handed back")
        if not outcomes:
            output.say("No controller object has finis's finalizer.")
        return all(outcomes)

    if not connection.run(work):
        output.note("Let `finis metacontroller` finish with those parents, and try again.")
        raise click.exceptions.Exit(errors.FAILED)
