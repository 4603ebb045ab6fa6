"""Finds out whether a model keeps the sequences of a packed row apart.

transformers does so for attention, by the positions. Recurrent layers, convolutions and some
older attention code ignore those, and nothing in a model's configuration says which it has.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch
import transformers
from torch import Tensor

_LENGTH = 6


def isolates(config: Any, load: Callable[[], Any], cache: Path) -> bool:
    """Tests a copy of the model, once on each machine, so that all ranks build theirs alike."""
    key = hashlib.sha256(f"{transformers.__version__} {config.to_json_string()}".encode())
    verdict = cache / f"packing-{key.hexdigest()[:32]}"
    with filelock.FileLock(f"{verdict}.lock"):
        if not (verdict.exists() and verdict.read_text()):
            with torch.random.fork_rng(devices=[]):
                verdict.write_text("yes" if is_isolating(load()) else "no")
        return verdict.read_text() == "yes"


def is_isolating(model: Any) -> bool:
    """The second sequence must not depend on the first at all, and come out as it does alone.

    Dependence shows in the gradient, which rounding cannot blur: a masked one is exactly zero.
    """
    model.eval().requires_grad_(False)
    embeddings = model.get_input_embeddings()
    vocabulary = model.config.get_text_config().vocab_size
    tokens = (vocabulary // 3 + torch.arange(2 * _LENGTH)[None]) % vocabulary
    watched: list[Tensor] = []

    def watch(_: Any, __: Any, output: Tensor) -> Tensor:
        watched.append(output.detach().requires_grad_())
        return watched[-1].clone()

    try:
        alone = model(input_ids=tokens[:, _LENGTH:], use_cache=False).logits.float()
        with embeddings.register_forward_hook(watch), torch.enable_grad():
            positions = torch.arange(_LENGTH).repeat(2)[None]
            logits = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
            packed = logits[:, _LENGTH:].float()
            (gradient,) = torch.autograd.grad(packed.logsumexp(-1).sum(), watched[0])
    except (TypeError, ValueError, RuntimeError, LookupError, AttributeError):
        return False  # it takes no positions, or not such ones
    first, second = gradient.reshape(2, -1)
    tolerance = 1e-3 if embeddings.weight.dtype == torch.float32 else 0.1
    is_alike = (packed - alone).norm() <= tolerance * alone.norm()
    return bool(is_alike and second.any() and not first.any())
