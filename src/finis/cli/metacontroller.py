"""`finis metacontroller`, which also takes the Go program's flags so that its manifests start."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from typing import TYPE_CHECKING, Any

import click

from finis.cli import errors, go_flags, output
from finis.cli.connection import Connection
from finis.cli.options import connection_options
from finis.cli.serving import Serving, checked_by, serving_options

if TYPE_CHECKING:
    from finis._client.client import Client

_check_listen = checked_by("finis._run.addresses", "parse_listen")
_check_lease = checked_by("finis._run.addresses", "parse_lease")


def _address(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value == "":
        # To controller-runtime, no address turns the probes off but is its default for metrics.
        return ":8080" if param.name == "metrics_address" else "0"
    return value if value == "0" else _check_listen(ctx, param, value)


def _interval(ctx: click.Context, param: click.Parameter, value: str) -> float:
    if not (seconds := go_flags.interval(ctx, param, value)):
        raise click.BadParameter("it must be longer than 0s")
    return seconds


_option = functools.partial(click.option, show_default=True)


@click.command(cls=go_flags.GoCommand)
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
    type=click.Choice(["dynamic-apply", "server-side-apply", ""]),
    metavar="dynamic-apply|server-side-apply",
    default="dynamic-apply",
)
@_option("--apply-strategy-ssa-field-manager", metavar="NAME", default="metacontroller")
@_option(
    "--discovery-interval",
    metavar="DURATION",
    default="30s",
    callback=_interval,
    help="The longest wait before a missing CRD is looked for again.",
)
@_option(
    "--cache-flush-interval",
    metavar="DURATION",
    default="30m",
    callback=go_flags.interval,
    help="Sync every parent at least this often; 0 for never.",
)
@click.option(
    "--client-go-qps",
    type=float,
    metavar="N",
    help="Limit requests a second. Without this and the next, there is no limit.",
)
@click.option("--client-go-burst", type=int, metavar="N", help="Requests at once.")
@click.option(
    "--events-qps",
    type=float,
    metavar="N",
    help="Events a second on one object.  [default: one in 5m]",
)
@click.option("--events-burst", type=int, metavar="N", help="Events at once.  [default: 25]")
@click.option(
    "--leader-election",
    type=bool,
    default=False,
    metavar="",
    help="Share the Go program's Lease, so that the two never act at once.",
)
@_option("--leader-election-id", metavar="NAME", default="metacontroller")
@click.option("--leader-election-namespace", metavar="NAME", help="[default: the Pod's]")
@click.option("--leader-election-resource-lock", hidden=True)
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
@click.option(
    "--zap-log-level", metavar="LEVEL", callback=go_flags.log_level, help="As --log-level."
)
@click.option(
    "--zap-encoder",
    type=click.Choice(["json", "console"], case_sensitive=False),
    help="[default: json with any --zap flag but --zap-devel]",
)
@click.option("--zap-devel", type=bool, default=None, hidden=True)
@click.option("--zap-time-encoding", type=click.Choice(go_flags.TIME_ENCODINGS), hidden=True)
@click.option("--zap-stacktrace-level", hidden=True)
@click.option("--pprof-address", default="0", hidden=True)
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
        apply_manager=flags["apply_strategy_ssa_field_manager"] or "metacontroller",
        discovery_interval=flags["discovery_interval"],
        resync_interval=flags["cache_flush_interval"] or None,
        # To client-go, 0 is the default.
        events_per_second=max(flags["events_qps"] or 1 / 300, 0),
        events_burst=flags["events_burst"] or 25,
    )
    serving = _with_logs(serving._replace(lease=_lease(serving, flags)), flags)
    if go_flags.logging_for(flags)[0] and not serving.lease:
        # With the Go program's own arguments, to leave --leader-election out is to ask for none.
        serving = serving._replace(no_lease=True)
    if serving.workers < 1:
        logging.getLogger("finis").warning("--workers is %d: no controller runs", serving.workers)
        serving, loop = serving._replace(workers=1), dataclasses.replace(loop, handle=_idle)
    return serving.run(_throttled(connection, flags), [loop], listen=_listeners(serving, flags))


for _param in command.params:
    if isinstance(_param, click.Option) and _param.name == "workers":
        _param.default, _param.type = 5, click.IntRange(max=10_000)
        _param.help = "How many parents each controller works on at once.  [default: 5]"


async def _idle(key: object, ctx: object) -> None:
    """What the Go program does without workers."""


def _with_logs(serving: Serving, flags: dict[str, Any]) -> Serving:
    log_format, level = go_flags.logging_for(flags)
    log_format, level = serving.log_format or log_format, serving.log_level or level
    serving._replace(log_format=log_format, log_level=level).set_up_logging()
    if log_format == "json":
        go_flags.use_time_encoding(flags["zap_time_encoding"])
    log = logging.getLogger("finis")
    if unread := click.get_current_context().meta.get(go_flags.UNREAD):
        log.warning("ignored as by the Go program, since %r is no flag: %s", unread[0], unread)
    if flags["pprof_address"] != "0":
        log.warning("--pprof-address is ignored: pprof profiles only Go programs")
    # Without a format, the handler that is there now stays.
    return serving._replace(log_format=None, log_level=level)


def _lease(serving: Serving, flags: dict[str, Any]) -> str | None:
    if not flags["leader_election"]:
        return serving.lease
    if serving.no_lease:
        raise click.UsageError("--no-lease and --leader-election exclude each other: give one")
    if serving.lease:
        raise click.UsageError("--lease and --leader-election both name a Lease: give one")
    if (lock := flags["leader_election_resource_lock"]) not in (None, "", "leases"):
        raise click.UsageError(f"--leader-election-resource-lock is {lock!r}; use leases")
    if not flags["leader_election_id"]:
        raise click.UsageError("--leader-election needs a --leader-election-id")
    parts = flags["leader_election_namespace"], flags["leader_election_id"]
    return _check_lease(
        click.get_current_context(), command.params[0], "/".join(filter(None, parts))
    )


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
            return super().open(qps=qps or 5, burst=max(burst or 10, 1), **overrides)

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
        output.note(
            "Delete those parents or remove the finalize hook while finis runs; then retry."
        )
        raise click.exceptions.Exit(errors.FAILED)
