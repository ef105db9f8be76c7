"""The `finis` command itself: finding the subcommand, and turning its end into an exit code."""

from __future__ import annotations

import io
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

import click

from finis.cli.errors import report
from finis.cli.options import LEADING_FLAGS, LEADING_OPTIONS
from finis.cli.pipe import write_last
from finis.cli.spelling import respell
from finis.cli.table import COMMANDS, HELP_FLAGS, overview

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

COMPLETE_VARIABLE = "_FINIS_COMPLETE"


class _Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"finis.cli.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            from difflib import get_close_matches

            close = " or ".join(get_close_matches(args[0], COMMANDS))
            ctx.fail(f"no such command: {args[0]!r}" + (close and f"; did you mean {close}?"))
        name, command, rest = super().resolve_command(ctx, args)
        return name, command, respell(command, rest) if command else rest

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        moved = _command_first(args)
        if ctx.resilient_parsing and not moved and args and args[-1] in LEADING_OPTIONS:
            moved = ["delete", *args]  # It has every shared option, so it can complete the value.
        return super().parse_args(ctx, moved)

    def get_help(self, ctx: click.Context) -> str:
        return overview().rstrip()

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        # From the table: click would import every command for its summary.
        from click.shell_completion import CompletionItem

        named = [CompletionItem(n, help=t) for n, t in COMMANDS.items() if n.startswith(incomplete)]
        return named + click.Command.shell_complete(self, ctx, incomplete)


def _command_first(args: list[str]) -> list[str]:
    """Move shared options from before the command's name to after it, where it judges them."""
    index = 0
    while index < len(args):
        word = args[index]
        joined = word.partition("=")[0] if word.startswith("--") else word[:2]
        if word in LEADING_OPTIONS:
            index += 2
        elif joined in LEADING_FLAGS | LEADING_OPTIONS:
            index += 1
        else:
            return [word, *args[:index], *args[index + 1 :]]
    return []


@click.group(cls=_Root, name="finis", context_settings={"help_option_names": list(HELP_FLAGS)})
@click.version_option(package_name="finis", message="finis %(version)s")
def root() -> None:
    pass


def run(args: list[str]) -> int:
    """Run a command line, and return its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A name that the terminal's encoding lacks must not end a command half-way.
            stream.reconfigure(errors="backslashreplace")
    code = 0
    try:
        if instruction := os.environ.get(COMPLETE_VARIABLE):
            from click.shell_completion import shell_complete

            return shell_complete(root, {}, "finis", COMPLETE_VARIABLE, instruction)
        # Not `root.main`: it would turn Ctrl-C and a closed pipe into exit code 1.
        with root.make_context("finis", args) as ctx:
            root.invoke(ctx)
    except BaseException as error:
        code = report(error)
    return write_last(quiet=code != 0) or code
