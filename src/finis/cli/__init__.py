"""The command line. Its flags and output are public; these modules are not."""

import gc
import sys

from finis.cli.pipe import name_output_in_errors, write_last
from finis.cli.table import HELP_FLAGS, overview


def main() -> int:
    args = sys.argv[1:]
    name_output_in_errors()
    # Importing click takes longer than kubectl takes to start, and the overview needs none of it.
    if len(args) == 1 and args[0] in HELP_FLAGS:
        return write_last(overview())

    # By default a collection starts every 700 objects, and a command's imports make 50,000.
    gc.set_threshold(100_000)
    from finis.cli.root import run

    code = run(args)
    # The collections at exit would go through all that was imported, for a tenth of a second.
    gc.freeze()
    return code
