"""Gives a script the settings that `accelerate launch` would, from its options and its config."""

import importlib
import os

from lockstep.errors import BadInput

_OURS = "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"


def apply(options: list[str]) -> tuple[str, list[str]]:
    """Returns whether it names a `script` or a `module`, and that with its arguments."""
    launch = importlib.import_module("accelerate.commands.launch")
    arguments = launch.launch_command_parser().parse_args(options)
    # Lockstep supplies the ranks and their addresses, whatever the config says.
    arguments.num_processes = max(int(os.environ["WORLD_SIZE"]), 2 * arguments.multi_gpu)
    arguments.quiet = True
    arguments, defaults, has_precision = launch._validate_launch_command(arguments)
    arguments.num_machines, arguments.machine_rank, arguments.main_process_port = 1, 0, 0
    if arguments.tpu:
        raise BadInput(
            "spec.command: with TPUs, wrap accelerate launch in sh -c, which runs it once in each"
            " pod"
        )
    is_distributed = arguments.multi_gpu or arguments.use_fsdp or arguments.use_megatron_lm
    if arguments.use_deepspeed and not arguments.cpu:
        fields = [*(defaults.deepspeed_config if defaults else ())]
        fields += ["mixed_precision"] * has_precision
        arguments.deepspeed_fields_from_accelerate_config = ",".join(fields)
        variables = launch.prepare_deepspeed_cmd_env(arguments)[1]
    elif is_distributed and not arguments.cpu:
        variables = launch.prepare_multi_gpu_env(arguments)
    else:
        variables = launch.prepare_simple_launcher_cmd_env(arguments)[1]
    os.environ.update({name: value for name, value in variables.items() if name not in _OURS})
    kind = "module" if arguments.module else "script"
    return kind, [arguments.training_script, *arguments.training_script_args]
