"""Opens a rank's GPU, checks that it works, and describes it."""

import ctypes

import torch

from lockstep.collectives import nccl
from lockstep.collectives.nccl_log import NcclLog, transports
from lockstep.errors import BadInput, DeviceFault

_PREFIX = "the job asks for GPUs, but"


class Gpu:
    """The GPU of this process. Making it fails if it cannot be used: there is no fall-back."""

    def __init__(self, index: int, *, joins_again: bool) -> None:
        nccl.set_environment(joins_again=joins_again)
        self._log, self._is_announced = NcclLog(), index > 0
        self.device = torch.device("cuda", index)
        if problem := _unusable(index):
            raise BadInput(f"{_PREFIX} {problem}")
        torch.cuda.set_device(self.device)
        try:
            self.probe()
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                raise  # such as a device that is busy, which a retry may cure
            raise BadInput(
                f"{_PREFIX} torch {torch.__version__} has no kernels for the"
                f" {torch.cuda.get_device_name(self.device)}: build the image with the"
                " TORCH_INDEX_URL of a CUDA version that supports it"
            ) from None

    def probe(self) -> None:
        """Raises if the CUDA context is broken. Such an error lasts as long as the process."""
        torch.cuda.synchronize(self.device)
        torch.ones(1, device=self.device).item()

    def announce(self, ranks: int) -> str | None:
        """Call when a group has formed. The first process of a worker describes its hardware."""
        if self._is_announced:
            return None
        self._is_announced = ranks > 1  # or there is no transport to name yet
        memory = torch.cuda.get_device_properties(self.device).total_memory / 2**30
        version = ".".join(map(str, torch.cuda.nccl.version()))
        unknown = "unknown (see NCCL's log)" if ranks > 1 else "none (one rank)"
        return (
            f"GPU: {torch.cuda.get_device_name(self.device)} ({memory:.0f} GiB),"
            f" driver {driver_version() or 'unknown'}, {_toolkit()}, NCCL {version},"
            f" transport {transports(self._log.read()) or unknown}"
        )

    def show_warnings(self) -> None:
        self._log.read()


def _toolkit() -> str:
    return f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"


def _unusable(index: int) -> str | None:
    """What no other machine would cure. Raises DeviceFault for what one might."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built for CPUs: use an image built for CUDA or ROCm"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        cure = (
            f"the driver is {driver}. If that is too old for {_toolkit()}, update it, or build the"
            " image with the TORCH_INDEX_URL of an older CUDA"
            if (driver := driver_version())
            else "no NVIDIA driver is mounted. Check the node's device plugin and the pod's"
            " runtimeClassName"
        )
        raise DeviceFault(f"{_PREFIX} CUDA does not start ({cause}): {cure}") from None
    if (count := torch.cuda.device_count()) <= index:
        return (
            f"torch finds only {count}, and each process needs its own:"
            " check CUDA_VISIBLE_DEVICES, and the node's device plugin"
        )
    return None


def driver_version() -> str | None:
    """From NVML, which comes with the driver. torch does not tell."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    version = ctypes.create_string_buffer(96)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(version, len(version))
        nvml.nvmlShutdown()
    return version.value.decode() or None
