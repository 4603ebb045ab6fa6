"""Starts the trainer's command, with the project and its packages on the search paths.

A pod's own variables could only replace the image's PATH and PYTHONPATH, not add to them.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

from lockstep_api import caches
from lockstep_api.search_paths import search_paths


def main() -> int:
    parser = argparse.ArgumentParser("lockstep.project.start")
    parser.add_argument("--sources", type=Path)
    parser.add_argument("--packages", type=Path)
    parser.add_argument("--keep-results", type=Path, metavar="REPORT", help="if there is no agent")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    _, *command = options.command  # after "--"
    os.environ.update(search_paths(os.environ, options.sources, options.packages))
    os.environ.update(caches.variables(os.environ))
    try:
        if options.keep_results:
            from lockstep.results.command import run  # an agent starts sooner without it

            return run(command, options.keep_results)
        # Python ignores these two, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"spec.command: cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127


if __name__ == "__main__":
    sys.exit(main())
