"""What a user hands to the training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.utils.data import Dataset


class Stateful(Protocol):
    """Anything with a state dict."""

    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class StepContext:
    """What a hook is told. Under `ddp` it is the same on every rank, but for `rank`."""

    step: int
    """Steps finished, this one included."""
    total_steps: int
    """0 while that is not known, as for the first epoch of a stream."""
    epoch: int
    """Epochs finished."""
    model: nn.Module
    optimizer: Optimizer
    learning_rate: float
    metrics: Mapping[str, float]
    """What the loss function returned, as means over the global batch. In `on_evaluate` and
    `on_end`, the last evaluation's metrics too, under names such as `validationLoss`."""
    rank: int = 0
    run_dir: str = ""
    """The run's folder: a path, or a URL in an object store."""
    _stop: Callable[[], None] = field(default=lambda: None, repr=False)

    def stop(self) -> None:
        """Ends the job as Succeeded after this step. It is enough if one rank calls it."""
        self._stop()


@dataclass(kw_only=True)
class Recipe:
    """A model, its data and how to score it. `docs/recipes.md` has examples."""

    model: nn.Module
    train_data: Dataset[Any]
    validation_data: Dataset[Any] | None = None
    sampler: Iterable[Any] | None = None
    """A torch sampler or batch sampler over all of `train_data`, in place of a shuffle."""
    loss: Callable[[Any, Any], Tensor | Mapping[str, Any]] | None = None
    """`fn(model, batch)`: the batch's mean loss, or a dict of means that holds `loss`."""
    count: Callable[[Any], float | Tensor] | None = None
    """`fn(batch)`: how many targets that mean is over, such as tokens. Default: the samples, or
    with the default loss the labels that are not -100."""
    collate: Callable[[list[Any]], Any] | None = None
    """Makes a batch of a list of samples."""
    optimizer: Callable[[Any], Optimizer] | None = None
    """`fn(model)`, in place of `spec.train.optimizer`."""
    on_step: Callable[[StepContext], object] | None = None
    """Called on every rank after each update, as part of its commit."""
    on_evaluate: Callable[[StepContext], object] | None = None
    """Called on every rank after each evaluation, as part of its commit."""
    on_end: Callable[[StepContext], object] | None = None
    """Called on every rank once the results are in the run's folder."""
    state: Mapping[str, Stateful] = field(default_factory=dict)
    """Further objects to checkpoint and to send to newcomers."""
    evaluation_model: nn.Module | None = None
    """What is evaluated and exported in place of `model`."""
    score: Callable[[Any], Mapping[str, Any]] | None = None
    """`fn(model)`: further metrics for each evaluation, which need not be means over batches."""
    sample: Callable[[Any], Tensor] | None = None
    """`fn(model)`: NCHW images with values from 0 to 1, for TensorBoard."""
