"""Times a script's own work in each step, so that the leader can name a straggler."""

import time
from collections.abc import Sequence

from torch import Tensor
from torch.nn.parameter import is_lazy

_SMOOTHING = 0.1
# The first steps of a process fill caches and start loaders, and say little about its pace.
_SETTLING_STEPS = 10


class WorkClock:
    """From a commit to the next step's last gradient. After that, a rank waits for its peers."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._began = self._worked_until = time.perf_counter()
        self.backward_passes = 0
        self._steps = 0
        self._seconds = 0.0
        # Gradients arrive in reverse, as in most models.
        trained = (one for one in parameters if one.requires_grad and not is_lazy(one))
        if (first := next(trained, None)) is not None:
            first.register_post_accumulate_grad_hook(self._note_gradient)

    def _note_gradient(self, _: Tensor) -> None:
        self._worked_until = time.perf_counter()
        self.backward_passes += 1

    def restart(self) -> None:
        """The time since the last step was not spent on a step."""
        self._began = time.perf_counter()

    def end_step(self) -> float:
        """The recent seconds of work in a step. 0 until that is known."""
        if (seconds := self._worked_until - self._began) > 0:
            self._steps += 1
            weight = max(_SMOOTHING, 1 / max(self._steps - 1, 1))
            self._seconds += weight * (seconds - self._seconds)
        self.restart()
        return self._seconds if self._steps >= _SETTLING_STEPS else 0
