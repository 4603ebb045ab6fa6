"""The command line's grammar. It imports little, so that help and completion are quick."""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lockstep_api import SCRIPT_SUFFIXES

_JOB_COMMANDS = {"run", "verify", "submit"}


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata

        print(metadata.version("lockstep"))
        parser.exit()


def _add_list(command: ArgumentParser, option: str, metavar: str, meaning: str) -> None:
    help = f"{meaning}; repeatable"
    command.add_argument(option, action="append", default=[], metavar=metavar, help=help)


def _add_manifest(command: ArgumentParser) -> None:
    command.add_argument(
        "manifest",
        nargs="?",
        metavar="JOB.yaml|SCRIPT",
        help="a TrainingJob, or - for standard input; or a .py or .sh script, with its arguments"
        " after --; or none, with any command after --",
    )
    command.add_argument(
        "-m", dest="module", help="run this Python module, with its arguments after --"
    )
    command.add_argument("--name", help="the job's name (default: after its script)")
    _add_list(command, "--env", "NAME=value", "a variable; with no =, this shell's own")
    command.add_argument("--workers", type=int, metavar="N", help="set spec.workers")
    command.add_argument("--gpus", type=int, metavar="N", help="set spec.gpusPerWorker")
    _add_list(command, "--set", "spec.path=value", "change a field; an empty value removes it")
    command.add_argument(
        "--files",
        type=Path,
        metavar="DIR",
        help="the project's folder; credentials and what .gitignore lists are left out",
    )
    _add_list(command, "--include", "NAME", "a file or folder that would be left out")


def _add_cluster(command: ArgumentParser, default: str | None = SUPPRESS) -> None:
    """As with kubectl, these may stand before the subcommand or after it."""
    add = command.add_argument_group("cluster").add_argument
    add("-n", "--namespace", default=default, help="default: the context's")
    add("--context", default=default, help="default: the kubeconfig's current one")
    add("--kubeconfig", metavar="FILE", default=default, help="default: as for kubectl")


def _add_format(command: ArgumentParser, *formats: str) -> None:
    command.add_argument("-o", "--output", dest="format", choices=formats, help="print the object")


def _add_run(command: ArgumentParser) -> None:
    _add_manifest(command)
    command.add_argument(
        "--output",
        metavar="DIR",
        help="the run's folder or its URL; a run in it is resumed (default: new, under runs/)",
    )
    command.add_argument(
        "--metrics-port", type=int, metavar="PORT", help="serve /metrics there, on 127.0.0.1"
    )
    command.add_argument(
        "--json", action="store_true", help="print only the final object on standard output"
    )
    command.add_argument(
        "--debug", action="store_true", help="train in one process, where breakpoint() works"
    )


def _add_steps(command: ArgumentParser) -> None:
    command.add_argument(
        "--steps", type=int, default=30, metavar="N", help="how long to verify for (default: 30)"
    )


def _add_verify(command: ArgumentParser) -> None:
    _add_manifest(command)
    _add_steps(command)


def _add_submit(command: ArgumentParser) -> None:
    _add_manifest(command)
    command.add_argument("--image", help="set spec.image")
    _add_list(
        command,
        "--secret",
        "NAME",
        "a variable of this shell, sent in a Secret; or all keys of that Secret; or VAR=SECRET:KEY",
    )
    _add_list(command, "--mount", "CLAIM[/DIR]:/path[:ro]", "mount a PersistentVolumeClaim")
    command.add_argument(
        "--storage", metavar="CLAIM[/DIR]|URL", help="where checkpoints and results are kept"
    )
    command.add_argument(
        "--resume",
        metavar="NAME",
        help="stop that job between two steps, and continue its run with this code and arguments",
    )
    command.add_argument("--follow", action="store_true", help="show its progress until it ends")
    command.add_argument("--dry-run", action="store_true", help="only have the cluster check it")
    command.add_argument(
        "--verify", action="store_true", help="only do what lockstep verify does, on the cluster"
    )
    _add_steps(command)
    _add_format(command, "json", "yaml", "name")
    _add_cluster(command)


def _add_status(command: ArgumentParser) -> None:
    command.add_argument(
        "jobs", nargs="*", metavar="NAME", help="jobs or runs' folders (default: list the jobs)"
    )
    command.add_argument(
        "-f", "--follow", action="store_true", help="show its progress until it ends"
    )
    _add_format(command, "json", "yaml")
    _add_cluster(command)


def _add_logs(command: ArgumentParser) -> None:
    command.add_argument("job", metavar="NAME", help="a job, or a run's folder")
    command.add_argument("-f", "--follow", action="store_true", help="stream until the job ends")
    command.add_argument("--worker", type=int, metavar="INDEX", help="only this worker's")
    command.add_argument(
        "--tail", type=int, metavar="LINES", help="only the last lines of each pod"
    )
    command.add_argument("--timestamps", action="store_true", help="start each line with its time")
    _add_cluster(command)


def _add_download(command: ArgumentParser) -> None:
    command.add_argument("job", metavar="NAME", help="a job, or a status.runFolder")
    command.add_argument("--output", type=Path, metavar="DIR", help="default: the job's name")
    _add_list(command, "--only", "FILE", "such as model.pt")
    command.add_argument("--force", action="store_true", help="replace files that are there")
    command.add_argument("--image", help="with tar, to read a claim (default: the job's)")
    _add_cluster(command)


def _add_job(command: ArgumentParser) -> None:
    command.add_argument("job", metavar="NAME")
    _add_cluster(command)


def _add_suspend(command: ArgumentParser) -> None:
    _add_job(command)
    command.add_argument("--force", action="store_true", help="even if steps would be lost")


def _add_delete(command: ArgumentParser) -> None:
    command.add_argument("jobs", nargs="+", metavar="NAME")
    command.add_argument("-y", "--yes", action="store_true", help="do not ask")
    _add_cluster(command)


def _add_wait(command: ArgumentParser) -> None:
    _add_job(command)
    command.add_argument("--timeout", type=float, metavar="SECONDS", help="default: none")


def _add_exec(command: ArgumentParser) -> None:
    _add_job(command)
    command.add_argument("--worker", type=int, default=0, metavar="INDEX", help="default: 0")


def _add_convert(command: ArgumentParser) -> None:
    command.add_argument(
        "manifest",
        metavar="JOB.yaml",
        help="a PyTorchJob, TrainJob, JobSet or Indexed Job; - for standard input",
    )
    _add_format(command, "json", "yaml")


def _add_doctor(command: ArgumentParser) -> None:
    command.add_argument(
        "manifest",
        nargs="?",
        metavar="JOB.yaml",
        help="check for this job's needs (default: check what the namespace has)",
    )
    _add_cluster(command)


def _add_completion(command: ArgumentParser) -> None:
    command.add_argument("shell", choices=["bash", "zsh", "fish"])


def _add_evaluate(command: ArgumentParser) -> None:
    command.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder or its URL")
    command.add_argument(
        "--weights", default="model.pt", metavar="FILE", help="model.pt (the default) or best.pt"
    )
    command.add_argument(
        "--average",
        choices=["logits", "probabilities"],
        default="logits",
        help="what an ensemble averages (default: logits)",
    )
    _add_list(command, "--param", "name=value", "change a recipe parameter, such as its data")
    command.add_argument(
        "--files", type=Path, metavar="DIR", help="where the recipe's module is (default: here)"
    )
    command.add_argument("--json", action="store_true", help="print one JSON object")


def _add_export(command: ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN", help="a run's folder or its URL")
    command.add_argument("--step", type=int, metavar="N", help="default: the newest checkpoint's")
    command.add_argument(
        "--output", type=Path, default="state.pt", metavar="FILE", help="default: state.pt"
    )
    command.add_argument("--force", action="store_true", help="replace a file that is there")


_COMMANDS: dict[str, tuple[Callable[[ArgumentParser], None], str]] = {
    "run": (_add_run, "run a TrainingJob, a script or a command on this machine"),
    "verify": (_add_verify, "check that a script ends the same with and without kills"),
    "submit": (_add_submit, "create a TrainingJob on the cluster"),
    "status": (_add_status, "show a job's progress or what it waits for, or compare several runs"),
    "logs": (_add_logs, "print the logs of all workers, merged"),
    "download": (_add_download, "copy a run's folder from its claim or its bucket"),
    "wait": (_add_wait, "wait for a job's end; exit with 0 if it has succeeded"),
    "suspend": (_add_suspend, "stop a job between two steps, and keep it"),
    "resume": (_add_job, "let a suspended job go on"),
    "exec": (_add_exec, "open a shell in a worker, or run the command after --"),
    "delete": (_add_delete, "delete jobs, after saying what goes with them"),
    "evaluate": (_add_evaluate, "score one run, or several as an ensemble"),
    "export": (_add_export, "write a checkpoint as one file that torch.load reads"),
    "convert": (_add_convert, "turn a Kubeflow job, a JobSet or a Job into a TrainingJob"),
    "doctor": (_add_doctor, "check that a cluster and a namespace can run jobs"),
    "completion": (_add_completion, "print shell code: source <(lockstep completion bash)"),
}


def parse(parser: ArgumentParser, words: list[str]) -> Namespace:
    """For a command that takes a job, what follows `--` is a script's own, or a whole command."""
    end = words.index("--") if "--" in words else len(words)
    if {"exec", *_JOB_COMMANDS}.isdisjoint(words[:end]):
        end = len(words)
    options, unknown = parser.parse_known_args(words[:end])
    options.arguments = words[end + 1 :]
    if unknown:
        first = getattr(options, "manifest", None) or ""
        hint = ""
        if getattr(options, "module", None) or first.endswith(SCRIPT_SUFFIXES):
            hint = "; a script's own arguments go after --"
        elif options.command == "exec":
            hint = "; the command goes after --"
        elif options.command in _JOB_COMMANDS and first and not Path(first).is_file():
            hint = f"; a command goes after --, as in lockstep {options.command} -- {first} ..."
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    return options


def build_parser() -> ArgumentParser:
    # No abbreviations: a later option would break the scripts that use one.
    about = "PyTorch training that loses no step."
    parser = ArgumentParser("lockstep", description=about, allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    _add_cluster(parser, default=None)
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, (add_arguments, summary) in _COMMANDS.items():
        add_arguments(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser
