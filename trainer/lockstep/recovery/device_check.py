"""A check of a millisecond that a device answers, and computes correctly, before it trains."""

import torch

from lockstep.errors import DeviceFault

_DOUBLINGS = 8


def check(device: torch.device) -> None:
    """Squares a Hadamard matrix. Its sums are small integers, and so exact in any precision."""
    if device.type not in ("cpu", "cuda"):
        return
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    for _ in range(_DOUBLINGS):
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    expected = len(matrix) * torch.eye(len(matrix), dtype=torch.float32, device="cpu")
    # Half precision goes through a GPU's tensor cores.
    for dtype in (torch.float32, torch.float16) if device.type == "cuda" else (torch.float32,):
        try:
            factor = matrix.to(device, dtype)
            product = torch.mm(factor, factor).to("cpu", torch.float32)
        except RuntimeError as error:
            raise DeviceFault(f"{device} does not answer: {error}") from None
        if wrong := int((product != expected).sum()):
            raise DeviceFault(f"{device} gets {wrong} values of a known product wrong in {dtype}")
