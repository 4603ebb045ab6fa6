"""`lockstep completion`: shell completion of commands, options and job names."""

import argparse
from typing import Any

import argcomplete
from argcomplete.completers import FilesCompleter

from lockstep_cli import exit_codes
from lockstep_client import LockstepError


def completion(options: argparse.Namespace) -> int:
    print(argcomplete.shellcode(["lockstep"], shell=options.shell))
    return exit_codes.SUCCEEDED


def _complete(action: argparse.Action, parsed_args: argparse.Namespace, **rest: Any) -> list[str]:
    if action.dest not in ("job", "jobs"):
        return list(FilesCompleter()(**rest))
    from lockstep_cli.options import jobs_of

    try:
        return [job.name for job in jobs_of(parsed_args).jobs()]
    except LockstepError:
        return []


def answer(parser: argparse.ArgumentParser) -> None:
    """For the shell, which has called with a half-typed line. It exits."""
    argcomplete.autocomplete(parser, default_completer=_complete)  # type: ignore[arg-type]
