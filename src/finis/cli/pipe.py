"""Ending quietly when the reader of our output has gone, as under `finis stuck | head`."""

import os
import sys

# What a shell reports for a program that SIGPIPE ended.
CLOSED_PIPE = 141


def write_last(text: str = "") -> int:
    """Write and flush standard output for the last time. Returns 0, or `CLOSED_PIPE`."""
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        # Python flushes again on exit, and would report that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE
    return 0
