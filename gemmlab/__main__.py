"""The `gemmlab` command as a process of its own, whose settings it may change."""

import gc
import sys

from gemmlab.cli import main


def run() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    # Python's collector would spend seconds on torch's objects, as they load and again at exit.
    gc.set_threshold(50_000)
    status = main()
    gc.collect()
    gc.freeze()
    return status


if __name__ == "__main__":
    sys.exit(run())
