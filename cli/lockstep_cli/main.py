"""The command's entry point. A subcommand's module is imported only once it is chosen."""

import importlib
import os
import sys

from lockstep_api import missing_extra
from lockstep_cli import exit_codes
from lockstep_cli.grammar import build_parser, parse
from lockstep_client import LockstepError, UsageError

_CONTROLS = ("suspend", "resume", "delete", "wait", "exec")
_IN_CLI_EXTRA = ("kubernetes", "urllib3", "websocket", "argcomplete", "plotille", "fsspec")


def _complain(text: str) -> None:
    from lockstep_api.text import printable

    print(f"lockstep: {printable(text)}", file=sys.stderr)


def main() -> int:
    parser = build_parser()
    try:
        if "_ARGCOMPLETE" in os.environ:
            importlib.import_module("lockstep_cli.completion").answer(parser)
        options = parse(parser, sys.argv[1:])
        name = "control" if options.command in _CONTROLS else options.command
        module = importlib.import_module(f"lockstep_cli.{name}")
        code = int(getattr(module, options.command)(options))
        sys.stdout.flush()
        return code
    except LockstepError as error:
        _complain(str(error))
        return exit_codes.BAD_INPUT if isinstance(error, UsageError) else exit_codes.FAILED
    except ModuleNotFoundError as error:
        if error.name not in _IN_CLI_EXTRA:
            raise
        _complain(missing_extra(error.name, "cli"))
        return exit_codes.BAD_INPUT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return exit_codes.SUCCEEDED
    except KeyboardInterrupt:
        return exit_codes.INTERRUPTED
