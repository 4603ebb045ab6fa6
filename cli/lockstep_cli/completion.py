"""`lockstep completion`: shell completion of commands, options and job names."""

import argparse
from typing import Any

import argcomplete
from argcomplete.completers import FilesCompleter

from lockstep_cli import errors


def completion(options: argparse.Namespace) -> int:
    print(argcomplete.shellcode(["lockstep"], shell=options.shell))
    return errors.SUCCEEDED


def _complete(action: argparse.Action, parsed_args: argparse.Namespace, **rest: Any) -> list[str]:
    if action.dest != "job":
        return list(FilesCompleter()(**rest))
    from lockstep_cli.cluster import Cluster

    try:
        return [job["metadata"]["name"] for job in Cluster(parsed_args).jobs()]
    except errors.CommandError:
        return []


def answer(parser: argparse.ArgumentParser) -> None:
    """For the shell, which has called with a half-typed line. It exits."""
    argcomplete.autocomplete(parser, default_completer=_complete)  # type: ignore[arg-type]
