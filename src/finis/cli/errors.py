"""Exit codes, and the message that goes with each way of ending."""

from __future__ import annotations

from contextlib import suppress

import click

from finis._base.errors import Error, Refused
from finis._deletion.errors import Stuck
from finis.cli.output import complain, note
from finis.cli.pipe import CLOSED_PIPE

FAILED = 1
REFUSED = 2
STILL_THERE = 3
INTERRUPTED = 130


def report(error: BaseException) -> int:
    """Say what ended the command, and return the exit code. Anything else is a bug: re-raised."""
    with suppress(BrokenPipeError):
        return _report(error)
    return CLOSED_PIPE


def _report(error: BaseException) -> int:
    match error:
        case BaseExceptionGroup():
            # Tasks that fail together mostly share one cause.
            distinct = {(type(inner), str(inner)): inner for inner in error.exceptions}
            return max(_report(inner) for inner in distinct.values())
        case click.exceptions.Exit():
            return error.exit_code
        case click.exceptions.NoArgsIsHelpError():
            error.show()
            return REFUSED
        case click.ClickException():
            complain("error", error.format_message())
            if isinstance(error, click.UsageError) and error.ctx:
                note(f"See '{error.ctx.command_path} --help'.")
            return error.exit_code
        case KeyboardInterrupt() | click.Abort():
            note("interrupted")
            return INTERRUPTED
        case BrokenPipeError():
            raise error
        case Error() | OSError():
            complain("error", str(error) or type(error).__name__)
            if isinstance(error, Refused):
                return REFUSED
            return STILL_THERE if isinstance(error, Stuck) else FAILED
    raise error
