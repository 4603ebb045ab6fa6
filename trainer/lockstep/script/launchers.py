"""Has `torchrun`, `accelerate launch` and `deepspeed` leave their ranks to the agent.

However a command gets to its launcher, that has by then worked out what to run, how often and with
which variables. It tells the agent, and waits until the ranks have succeeded.
"""

import base64
import functools
import importlib
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep.protocol.rank_messages import LOCAL_RANK_MACRO, Launch
from lockstep.recovery import link
from lockstep.recovery.link import settings
from lockstep.script import session
from lockstep.script.imports import watcher

# With one device, TRL's command starts its script with no launcher.
_TRL_SCRIPT = re.compile(r".*/trl/scripts/\w+\.py")
_RANK_VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE"


def install() -> None:
    if sys.platform != "linux":
        return
    watcher.after("torch.distributed.launcher.api", _patch_torchrun)
    watcher.after("accelerate.utils.launch", _patch_accelerate)
    watcher.after("trl.cli", _patch_trl)
    if "deepspeed.launcher.launch" in sys.orig_argv:
        watcher.after("deepspeed.launcher", _launch_for_deepspeed)
    if _TRL_SCRIPT.fullmatch("".join(sys.orig_argv[1:2])) and _launch(sys.orig_argv, os.environ):
        os._exit(0)


def _launch(
    command: Sequence[str],
    variables: Mapping[str, str],
    ranks: int | None = None,
    obstacle: str | None = None,
) -> bool:
    """Returns once the agent's ranks have succeeded. False if it leaves them to the launcher."""
    session.catch_up()
    given = settings()
    if not (given and given["round"]):
        return False
    umask = os.umask(0)
    os.umask(umask)
    words = list(map(str, command))
    request = Launch(
        os.getpid(), given["round"], words, dict(variables), os.getcwd(), umask, ranks, obstacle
    )
    sys.stdout.flush()
    return link.ask_to_launch(given["socket"], request)


def _obstacle_in(config: Any) -> str | None:
    """Of torchrun's options, one that only torchrun itself can honour."""
    workers = (settings() or {}).get("workers", 1)
    if not config.min_nodes <= workers <= config.max_nodes:
        return f"torchrun's --nnodes is {config.max_nodes}, and spec.workers is {workers}"
    if not hasattr(config, "logs_specs"):
        return "torch is older than Lockstep supports"
    logs = config.logs_specs.root_log_dir
    if logs != os.devnull and not os.path.basename(logs).startswith("torchelastic_"):
        return "torchrun is given --log-dir"
    return "torchrun is given --numa-binding" if getattr(config, "numa_options", None) else None


def _patch_torchrun(api: Any) -> None:
    """Accelerate calls this too, for several GPUs."""
    launch_agent = api.launch_agent

    @functools.wraps(launch_agent)
    def launch(config: Any, entrypoint: Any, arguments: list[Any], *rest: Any, **more: Any) -> Any:
        ranks = config.nproc_per_node
        if isinstance(entrypoint, str) and _launch(
            [entrypoint, *arguments], os.environ, ranks, _obstacle_in(config)
        ):
            return dict.fromkeys(range(ranks))
        return launch_agent(config, entrypoint, arguments, *rest, **more)

    api.launch_agent = launch


def _patch_accelerate(utilities: Any) -> None:
    """For one process, or for CPUs. It goes on to run the command that it is given back."""
    prepare = utilities.prepare_simple_launcher_cmd_env

    @functools.wraps(prepare)
    def prepare_and_launch(options: Any) -> tuple[list[str], dict[str, str]]:
        command, variables = prepare(options)
        given = settings() or {}
        ranks = options.num_processes // given.get("workers", 1) if options.cpu else 0
        # In a pod with several GPUs it has been asked for one process, which is no training.
        is_for_job = options.cpu or "RANK" in os.environ or given.get("ranks") == 1
        if is_for_job and _launch(command, variables, ranks or None):
            command = [sys.executable, "-S", "-c", ""]
        return command, variables

    utilities.prepare_simple_launcher_cmd_env = prepare_and_launch


def _patch_trl(command_line: Any) -> None:
    """Its command builds the training's arguments to check them, and would take a rank's place."""
    main = command_line.main

    @functools.wraps(main)
    def main_without_rank(*arguments: Any, **options: Any) -> Any:
        for name in _RANK_VARIABLES:
            os.environ.pop(name, None)
        return main(*arguments, **options)

    command_line.main = main_without_rank


def _launch_for_deepspeed(_: Any) -> None:
    """In the process that `deepspeed` starts on each node."""
    options = importlib.import_module("deepspeed.launcher.launch").parse_args()
    hosts = list(json.loads(base64.urlsafe_b64decode(options.world_info)).values())
    devices = hosts[options.node_rank]
    command = [] if options.no_python else [sys.executable, "-u", *["-m"] * options.module]
    command.append(options.training_script)
    command += [] if options.no_local_rank else [f"--local_rank={LOCAL_RANK_MACRO}"]
    variables = os.environ | {
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, devices)),
        "CROSS_RANK": os.environ["NODE_RANK"],
        "CROSS_SIZE": os.environ["PET_NNODES"],
        "LOCAL_SIZE": str(len(devices)),
    }
    is_own = options.bind_cores_to_rank or options.enable_each_rank_log != "None"
    obstacle = "deepspeed is to bind its ranks to cores, or to log each" if is_own else None
    if _launch([*command, *options.training_script_args], variables, len(devices), obstacle):
        os._exit(0)
    del sys.modules["deepspeed.launcher.launch"]  # which is about to run as the main module
