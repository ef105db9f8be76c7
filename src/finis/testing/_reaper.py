"""A script that leads a process group, and kills the group when the process that started it ends.

A process that gets SIGKILL cannot clean up, so another has to. Arguments: the parent's process
ID, then folders to remove.
"""

import os
import select
import shutil
import signal
import sys
import time


def main() -> None:
    parent, *folders = sys.argv[1:]
    # The parent's end closes standard input at once, unless a fork of it still has the pipe.
    while os.getppid() == int(parent) and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    group = os.getpgrp()
    if os.fork():
        os.wait()
        return
    os.setsid()  # Step out of the group, to outlive it.
    os.killpg(group, signal.SIGKILL)
    time.sleep(0.2)  # A dying server may still finish creating a file.
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
