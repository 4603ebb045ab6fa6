"""The command line's grammar."""

import argparse
import sys
from importlib import metadata
from pathlib import Path

from lockstep_api.text import printable
from lockstep_cli import errors
from lockstep_cli.evaluate import evaluate
from lockstep_cli.run import run


def _add_run(command: argparse.ArgumentParser) -> None:
    command.set_defaults(action=run)
    command.add_argument("manifest", metavar="JOB.yaml", help="a TrainingJob; - for standard input")
    command.add_argument(
        "--output",
        metavar="DIR",
        help="the run's folder or s3:// URL; a run in it is resumed (default: new, under runs/)",
    )
    command.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="spec.path=value",
        help="change a field; an empty value removes it",
    )
    command.add_argument(
        "--files", type=Path, metavar="DIR", help="add its text files to spec.files"
    )
    command.add_argument(
        "--metrics-port", type=int, metavar="PORT", help="serve /metrics there, on 127.0.0.1"
    )
    command.add_argument(
        "--json", action="store_true", help="print only the final object on standard output"
    )


def _add_evaluate(command: argparse.ArgumentParser) -> None:
    command.set_defaults(action=evaluate)
    command.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder or s3:// URL")
    command.add_argument(
        "--weights", default="model.pt", metavar="FILE", help="model.pt (the default) or best.pt"
    )
    command.add_argument(
        "--average",
        choices=["logits", "probabilities"],
        default="logits",
        help="what an ensemble averages (default: logits)",
    )
    command.add_argument(
        "--param",
        action="append",
        default=[],
        metavar="name=value",
        help="change a recipe parameter, such as where the data are",
    )
    command.add_argument(
        "--files", type=Path, metavar="DIR", help="where the recipe's module is (default: here)"
    )
    command.add_argument("--json", action="store_true", help="print one JSON object")


def main() -> int:
    parser = argparse.ArgumentParser("lockstep", description="PyTorch training that loses no step.")
    parser.add_argument("--version", action="version", version=metadata.version("lockstep"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_run(commands.add_parser("run", help="run a TrainingJob on this machine"))
    _add_evaluate(commands.add_parser("evaluate", help="score one run, or several as an ensemble"))
    options = parser.parse_args()
    try:
        return int(options.action(options))
    except errors.UsageError as error:
        print(f"lockstep: {printable(str(error))}", file=sys.stderr)
        return errors.BAD_INPUT
    except KeyboardInterrupt:
        return errors.INTERRUPTED
