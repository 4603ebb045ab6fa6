"""`lockstep download`: a run's folder, from the cluster to this machine."""

import argparse
from pathlib import Path

from lockstep_api.stores import scheme_of
from lockstep_api.text import plural, printable
from lockstep_cli import exit_codes
from lockstep_cli.options import jobs_of, run_of


def download(options: argparse.Namespace) -> int:
    source = options.job
    target = options.output or Path(source.rstrip("/").rpartition("/")[2])
    choice = {"only": options.only, "force": options.force}
    if scheme_of(source):
        files = run_of(options, source).download(target, **choice)
    elif "://" in source:
        files = jobs_of(options).download_claim(source, target, options.image, **choice)
    else:
        files = jobs_of(options).job(source).download(target, image=options.image, **choice)
    megabytes = sum(path.stat().st_size for path in files) / 1e6
    print(printable(f"{plural(len(files), 'file')}, {megabytes:.1f} MB, in {target}"))
    return exit_codes.SUCCEEDED
