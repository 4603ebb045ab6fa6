"""The command's entry point. A subcommand's module is imported only once it is chosen."""

import importlib
import os
import sys

from lockstep_cli import errors
from lockstep_cli.grammar import build_parser, parse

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
        module = importlib.import_module(f"lockstep_cli.{options.command}")
        code = int(getattr(module, options.command)(options))
        sys.stdout.flush()
        return code
    except errors.CommandError as error:
        _complain(str(error))
        return error.code
    except ModuleNotFoundError as error:
        if error.name not in _IN_CLI_EXTRA:
            raise
        _complain(f"{error.name} is not installed: install Lockstep with its [cli] extra")
        return errors.BAD_INPUT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return errors.SUCCEEDED
    except KeyboardInterrupt:
        return errors.INTERRUPTED
