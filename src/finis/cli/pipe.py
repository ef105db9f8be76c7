"""Ending cleanly when standard output fails: its reader has gone, or its disk is full."""

import io
import os
import sys

# What a shell reports for a program that SIGPIPE ended.
CLOSED_PIPE = 141


class _Output(io.FileIO):
    def write(self, data: bytes, /) -> int:  # type: ignore[override]
        try:
            return super().write(data)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise OSError(f"cannot write the output: {error.strerror}") from None


def name_output_in_errors() -> None:
    """Have a failed write say that it was the output, and not a journal or a socket."""
    old = sys.stdout
    if old is sys.__stdout__ and old is not None and not old.isatty():
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(_Output(old.fileno(), "w", closefd=False)),
            old.encoding,
            line_buffering=getattr(old, "write_through", False),
        )


def write_last(text: str = "", *, quiet: bool = False) -> int:
    """Write and flush standard output for the last time. Returns 0, or an exit code."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        # Python flushes again on exit, and would report that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return CLOSED_PIPE
        if not quiet:
            print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
