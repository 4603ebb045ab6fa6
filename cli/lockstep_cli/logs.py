"""`lockstep logs`: the logs of a job's workers as one, in the order of time."""

import argparse

from lockstep_cli import exit_codes
from lockstep_cli.options import run_of


def logs(options: argparse.Namespace) -> int:
    run, follow = run_of(options, options.job), options.follow
    lines = run.logs(
        follow=follow, worker=options.worker, tail=options.tail, timestamps=options.timestamps
    )
    for line in lines:
        print(line, flush=follow)
    return exit_codes.SUCCEEDED
