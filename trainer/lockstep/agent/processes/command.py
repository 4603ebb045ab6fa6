"""Reads `spec.command`: which Python script it runs, if it is a launcher that Lockstep knows."""

import argparse
import contextlib
import os
import re
import shutil
from typing import NamedTuple, NoReturn

_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_SHEBANG = re.compile(rf"#!\s*(?:/usr/bin/env +)?((?:\S*/)?{_PYTHON.pattern})")
_FLAG = re.compile(r"-[uBOqb]+|-[WX].+")
_TORCHRUN_MODULES = "torch.distributed.run", "torch.distributed.launch"
# Lockstep's rounds take the place of these.
_IGNORED = (
    "nnodes node-rank master-addr master-port rdzv-backend rdzv-endpoint rdzv-id rdzv-conf"
    " max-restarts monitor-interval start-method local-addr role"
)


class Script(NamedTuple):
    """What a fork server is to run."""

    python: list[str]
    """The interpreter, with its options."""
    kind: str
    """`script` or `module`; or `accelerate`, whose options only Accelerate itself can read."""
    words: list[str]
    ranks: int | None = None
    """In each worker, if the command says so."""


class Opaque(Exception):
    """Why the command has to be run as it is, once in each worker."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Opaque(f"torchrun's options are not all known to Lockstep ({message})")


def parse(command: list[str], workers: int, ranks: int) -> Script:
    """`ranks` is how many the spec gives each worker."""
    program, *rest = command
    name = os.path.basename(program)
    if _PYTHON.fullmatch(name):
        return _python([program], rest, workers)
    if name == "torchrun":
        return _torchrun([_interpreter_of(program)], rest, workers)
    if name == "accelerate" and rest[:1] == ["launch"]:
        return _accelerate([_interpreter_of(program)], rest[1:], workers)
    # A tool's command may train, or may launch. With one rank in a worker it runs once either way.
    if ranks == 1 and (path := shutil.which(program)) and (python := _first_line_of(path)):
        return Script([python], "script", [path, *rest])
    raise Opaque(f"{name} calls none of torchrun, accelerate launch and deepspeed")


def parse_python(command: list[str], workers: int) -> Script:
    """What a launcher runs for each rank."""
    program, *rest = command
    if not _PYTHON.fullmatch(name := os.path.basename(program)):
        raise Opaque(f"the launcher runs {name}, and not a Python script")
    return _python([program], rest, workers)


def _python(python: list[str], words: list[str], workers: int) -> Script:
    match words:
        case ["-W" | "-X" as option, value, *rest]:
            return _python([*python, option, value], rest, workers)
        case [flag, *rest] if _FLAG.fullmatch(flag):
            return _python([*python, flag], rest, workers)
        case ["-m", "torch.distributed.run", *rest]:
            return _torchrun(python, rest, workers)
        case ["-m", "accelerate.commands.launch", *rest]:
            return _accelerate(python, rest, workers)
        case ["-m", module, *rest] if module not in _TORCHRUN_MODULES:
            return Script(python, "module", [module, *rest])
        case [path, *_] if not path.startswith("-"):
            return Script(python, "script", words)
    raise Opaque(f"{' '.join([*python, *words[:2]])[:60]} names no script or module of yours")


def _torchrun(python: list[str], words: list[str], workers: int) -> Script:
    parser = _Parser(add_help=False)
    for name in ("nproc-per-node", *_IGNORED.split()):
        parser.add_argument(*{f"--{name}": 0, f"--{name.replace('-', '_')}": 0})
    parser.add_argument("--standalone", action="store_true")
    parser.add_argument("-m", "--module", action="store_true")
    parser.add_argument("words", nargs=argparse.REMAINDER)
    options = parser.parse_args(words)
    if options.standalone and workers > 1:
        raise Opaque("torchrun --standalone keeps each worker to itself")
    if not options.words:
        raise Opaque("torchrun names no script")
    count = options.nproc_per_node or ""
    kind = "module" if options.module else "script"
    return Script(python, kind, options.words, int(count) if count.isdecimal() else None)


def _accelerate(python: list[str], words: list[str], workers: int) -> Script:
    """Its `--num_processes` counts over all machines."""
    if unfit := {"--tpu", "--no_python", "--no-python"} & set(words):
        raise Opaque(f"accelerate launch is given {min(unfit)}")
    total = re.search(r"(?:^|\0)--num[_-]processes[=\0](\d+)", "\0".join(words))
    return Script(python, "accelerate", words, max(int(total[1]) // workers, 1) if total else None)


def _first_line_of(path: str) -> str | None:
    """The Python that a console script names there."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if found := _SHEBANG.fullmatch(os.fsdecode(file.readline(4096)).strip()):
            return found[1]
    return None


def _interpreter_of(program: str) -> str:
    """From the first line of a console script, or else from beside it."""
    if (path := shutil.which(program)) is None:
        raise Opaque(f"{program} is not on the PATH")
    if first := _first_line_of(path):
        return first
    if beside := shutil.which("python3", path=os.path.dirname(path)):
        return beside
    raise Opaque(f"{program} does not say which Python runs it")
