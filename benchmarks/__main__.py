"""`make bench ARGS="recovery soak"`. Each benchmark needs the machine to itself."""

import argparse
import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NAMES = [
    "large_state",
    "upload",
    "throughput",
    "crowd",
    "recovery",
    "loss_plot",
    "goodput",
    "soak",
    "script_recovery",
    "fine_tuning",
    "commit_cost",
    "chaos",
    "sharded_soak",
    "zero",
    "awkward_parts",
    "protocol",
    "operator_speed",
    "operator_size",
    "fsdp",
    "spares",
    "faults",
]

parser = argparse.ArgumentParser("benchmarks")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"there is no {min(unknown)}: choose from {', '.join(NAMES)}")
if len(names) == 1:
    benchmark = importlib.import_module(f"benchmarks.{names[0]}")
    print(f"\n{names[0]}: {benchmark.__doc__.splitlines()[0]}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        benchmark.main(Path(folder))
    print(f"  ({(time.monotonic() - began) / 60:.1f} minutes)")
else:
    # A process for each, so that one neither ends the rest nor leaves them its memory and settings.
    command = sys.executable, "-u", "-m", "benchmarks"
    if failed := [name for name in names if subprocess.call([*command, name])]:
        sys.exit(f"\nfailed: {', '.join(failed)}")
