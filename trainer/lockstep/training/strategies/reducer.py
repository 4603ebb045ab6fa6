"""Sums the gradients over ranks, and with them everything else that a step must agree on.

The buckets never change, so the order of summation depends on the world size alone. The last one
has a tail that carries the metrics, the count of targets, the wishes to pause or save, which
parameters were used, the norm of sharded gradients, and rank 0's buffers. So an ordinary step has
no collective beyond its buckets, and waits for the device once.
"""

import array
import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.hooks import RemovableHandle

from lockstep.collectives import waits
from lockstep.collectives.exchange import Exchange
from lockstep.collectives.group import Group
from lockstep.errors import BadInput, Interrupted
from lockstep.protocol.heartbeat import Activity
from lockstep.state import packing
from lockstep.training.objective import MAX_METRICS
from lockstep.training.strategies.overlap import reached_parameters
from lockstep.training.sums import MetricSums, means
from lockstep.training.tracking.buffers import Buffers

BUCKET_BYTES = 25 * 1024 * 1024
# Places in the tail. The last two flags ask for another collective.
_TARGETS = MAX_METRICS + 1
_MORE_COLLECTIVES = slice(_TARGETS + 3, _TARGETS + 5)
_REDUCES_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")


class Gate(NamedTuple):
    """Lets an update be queued on the GPU before the host knows how the collectives ended."""

    reached: torch.cuda.Event
    """The collectives have ended, and the veto is about to be computed."""
    veto: Tensor
    """The update must do nothing unless this is 0."""


QueueUpdate = Callable[[Tensor, Tensor, Gate | None], None]
"""Takes the gradient norm and the targets, which the GPU is still computing. Without a gate it
changes nothing."""


class Reduced(NamedTuple):
    """What a step's collectives gave."""

    gradients: list[Tensor]
    gradient_norm: float
    targets: float
    metrics: dict[str, float]
    buffers: Tensor | None
    pause: bool
    save: bool
    share: bool
    """Some rank has side effects that the tail could not carry."""
    vetoed: bool


class _Bucket:
    """New for each round: an aborted collective may write to the old memory at any time."""

    def __init__(self, parameters: list[nn.Parameter], device: torch.device, tail: int = 0) -> None:
        self.parameters = parameters
        length = sum(parameter.numel() for parameter in parameters)
        dtype = parameters[0].dtype if parameters else torch.float32
        self.flat = torch.empty(length + tail, dtype=dtype, device=device)
        self.gradients, self.tail = self.flat[:length], self.flat[length:].zero_()
        pieces = self.gradients.split([parameter.numel() for parameter in parameters] or [0])
        self.views = [
            piece.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for piece, p in zip(pieces, parameters, strict=False)
        ]
        self.missing = len(parameters)

    def fill(self) -> None:
        targets, sources = [], []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if (gradient := parameter.grad) is None:
                view.zero_()
            else:
                targets.append(view)
                sources.append(gradient.to_dense() if gradient.is_sparse else gradient)
                parameter.grad = view
        if targets:
            torch._foreach_copy_(targets, sources)


def _sort_into_buckets(parameters: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Last layers first, as their gradients appear. The last bucket is float32, for the tail."""
    buckets: list[list[nn.Parameter]] = [[]]
    size = 0
    for parameter in reversed(parameters):
        if buckets[-1] and (size >= BUCKET_BYTES or parameter.dtype != buckets[-1][0].dtype):
            buckets.append([])
            size = 0
        buckets[-1].append(parameter)
        size += parameter.nbytes
    return [*buckets, []] if buckets[-1] and buckets[-1][0].dtype != torch.float32 else buckets


def _after_gradient(parameter: nn.Parameter, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """torch refuses a frozen parameter, and this one may be unfrozen again."""
    was_trainable = parameter.requires_grad
    handle: RemovableHandle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(was_trainable)
    return handle


class Reducer:
    """The gradient buckets of one round, and the collectives that sum them."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        buffers: Buffers,
        group: Group,
        *,
        overlap: bool,
        names: Sequence[str],
        shards: Sequence[nn.Parameter] = (),
        used_shards: Container[nn.Parameter] | None = None,
        replicas: int = 1,
    ) -> None:
        """The gradients of `shards` stay on their rank, and only count towards the norm. Each is
        held by `replicas` ranks. With `used_shards`, those that no rank has used are dropped.

        `names` are the metrics of the last step, which a recovery must go on summing the same way.
        """
        self._shards, self._used_shards, self._replicas = list(shards), used_shards, replicas
        self.group, self._parameters, self._buffers = group, list(parameters), buffers
        self._alone = group.size == 1
        shared = [] if self._alone else parameters
        sizes = [
            MAX_METRICS + 1,
            5 + MAX_METRICS + len(shared) + len(self._shard_use()),
            0 if self._alone else buffers.length,
        ]
        *early, last = _sort_into_buckets(shared)
        self._buckets = [_Bucket(members, group.device) for members in early]
        self._buckets.append(_Bucket(last, group.device, tail=sum(sizes)))
        last_flat = self._buckets[-1].flat
        direct = not self._alone and Exchange.pays_off(last_flat, group)
        self._exchange = Exchange(last_flat, group) if direct else None
        self._sums, _, self._shared_buffers = self._buckets[-1].tail.split(sizes)
        self._readable = self._buckets[-1].tail[: sizes[0] + sizes[1]]
        if group.on_gpu:
            self._on_host = torch.empty(len(self._readable) + 2, pin_memory=True)
            self._reached, self._downloaded = torch.cuda.Event(), torch.cuda.Event()
        self._zero = torch.zeros((), dtype=torch.float64, device=group.device)
        self._names = list(names)
        self._works: list[dist.Work] = []
        self._armed = self._all_were_used = self._has_stepped = False
        self._hooks = [
            _after_gradient(parameter, functools.partial(self._arrived, index))
            for index, bucket in enumerate(self._buckets[:-1] if overlap else [])
            for parameter in bucket.parameters
        ]

    @property
    def has_exact_norm(self) -> bool:
        """Whether the norm that `queue_update` is given covers all gradients."""
        return not self._shards

    @property
    def overlapped_bucket_bytes(self) -> int | None:
        return BUCKET_BYTES if self._hooks else None

    def arm(self, loss: Tensor) -> None:
        """The next backward pass is the step's last, so full buckets may leave during it."""
        self._armed = True
        # Buckets leave in order, so one that waits for an unused parameter would hold up the rest.
        reached = reached_parameters(loss) if self._hooks and not self._all_were_used else None
        for bucket in self._buckets:
            unused = 0 if reached is None else sum(p not in reached for p in bucket.parameters)
            bucket.missing = len(bucket.parameters) - unused

    def _arrived(self, index: int, parameter: Tensor) -> None:
        if not self._armed:
            return
        self._buckets[index].missing -= 1
        if self._buckets[index].missing < 0:
            raise BadInput(
                "a parameter got its gradient twice in one backward pass, as under reentrant"
                " checkpointing: set spec.train.strategy.reduction to blocking"
            )
        while len(self._works) < len(self._buckets) - 1:
            if self._buckets[len(self._works)].missing:
                return
            self._launch_next()

    def _launch_next(self) -> None:
        bucket = self._buckets[len(self._works)]
        bucket.fill()
        self._works.append(self._all_reduce(bucket.flat))

    def _all_reduce(self, flat: Tensor) -> dist.Work:
        self.group.signals.check()
        work: dist.Work = dist.all_reduce(flat, async_op=True)
        return work

    def finish(
        self,
        totals: MetricSums,
        *,
        save: bool,
        share: bool,
        meanwhile: Callable[[], None],
        queue_update: QueueUpdate,
    ) -> Reduced:
        """Returns only if every collective has ended before the round was aborted."""
        self._armed = False
        self._all_were_used = all(p.grad is not None for p in self._parameters)
        own = [packing.local(p.grad) for p in self._shards if p.grad is not None]
        self._write_tail(totals, save, share)
        if self._shards:
            self._sums[MAX_METRICS:] = self._norm(own).square() / self._replicas
        with self.group.waiting():
            while len(self._works) < len(self._buckets) - bool(self._exchange or self._alone):
                self._launch_next()
            if self._exchange:
                self._buckets[-1].fill()
                self._exchange.send()
        meanwhile()
        with self.group.waiting():
            if self._exchange:
                self._exchange.finish()
            works, self._works = self._works, []
            waits.wait(*works)
            if not self._has_stepped:
                # Loading a kernel can block beside a waiting one, and would hold up a hand-over.
                waits.synchronize(self._zero)
                self._has_stepped = True
            if self._alone:
                gradients = [p.grad for p in self._parameters if p.grad is not None]
            else:
                gradients = [bucket.gradients for bucket in self._buckets if bucket.parameters]
        with self.group.heartbeat.during(Activity.WAITING_FOR_PEERS):
            *tail, norm = self._read(self._norm(gradients), queue_update)
        sums = tail[:MAX_METRICS]
        own_squares, targets, pause, saving, sharing, new_names, *rest = tail[MAX_METRICS:]
        self._set_gradients(used=rest[MAX_METRICS:])
        if new_names:
            metrics = means(self.group.gather(totals.to_host()))
            self._names = list(dict.fromkeys([*metrics, *self._names]))[:MAX_METRICS]
        else:
            metrics = {name: sums[i] / rest[i] for i, name in enumerate(self._names) if rest[i]}
        buffers = None if self._alone else self._shared_buffers
        norm = math.hypot(norm, math.sqrt(own_squares))
        flags = bool(pause), bool(saving), bool(sharing), bool(sharing or new_names)
        return Reduced([*gradients, *own], norm, targets, metrics, buffers, *flags)

    def _read(self, norm: Tensor, queue_update: QueueUpdate) -> list[float]:
        """The tail and the norm. On a GPU this is the one place in a step where the host waits."""
        if not self.group.on_gpu:
            return torch.cat([self._readable, norm]).tolist()
        self._reached.record()
        aborted = self.group.aborted_on_device()
        self._on_host.copy_(torch.cat([self._readable, norm, aborted]), non_blocking=True)
        self._downloaded.record()
        # A further collective may fail. Only the tail can tell whether another rank used a
        # parameter that this one did not.
        gate = Gate(self._reached, aborted + self._readable[_MORE_COLLECTIVES].sum())
        queue_update(norm, self._readable[_TARGETS], gate if self._all_were_used else None)
        self._downloaded.synchronize()
        # The GPU's verdict counts, not a later abort: it may have made the update already.
        *values, was_aborted = self._on_host.tolist()
        if was_aborted:
            raise Interrupted
        return values

    def _write_tail(self, totals: MetricSums, save: bool, share: bool) -> None:
        sums = [totals.sums.get(name, 0) for name in self._names]
        weights = [totals.weights.get(name, 0) for name in self._names]
        on_host = [
            *(0 if isinstance(total, Tensor) else total for total in sums),
            *[0] * (_TARGETS - len(sums)),
            totals.targets,
            self.group.signals.paused,
            save,
            share and not self._alone,
            any(name not in self._names for name in totals.sums),
            *weights,
            *[0] * (MAX_METRICS - len(weights)),
            *(p.grad is not None for bucket in self._buckets for p in bucket.parameters),
            *self._shard_use(),
        ]
        packed = torch.frombuffer(array.array("f", on_host), dtype=torch.float32)
        self._readable.copy_(packed, non_blocking=True)
        if any(isinstance(total, Tensor) for total in sums):
            on_gpu = [total if isinstance(total, Tensor) else self._zero for total in sums]
            self._sums[: len(sums)] = torch.stack(on_gpu)
        if self._shared_buffers.numel():
            if self.group.rank == 0 and not (share and self._buffers.have_new_shapes()):
                self._buffers.encode(self._shared_buffers)
            else:
                self._shared_buffers.zero_()

    def _shard_use(self) -> list[bool]:
        used = self._used_shards
        return [] if used is None else [shard in used for shard in self._shards]

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        norms = torch._foreach_norm(dense) if dense else [self._zero]
        norm: Tensor = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
        return norm.float().view(1)

    def _set_gradients(self, used: list[float]) -> None:
        """A parameter that no rank used has no gradient, so the optimizer leaves it alone."""
        counts = iter(used)
        for bucket in self._buckets:
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                if next(counts) and parameter.grad is None:
                    parameter.grad = view
        for shard, count in zip(self._shards, counts, strict=False):
            if not count:
                shard.grad = None
            elif count < self.group.size and not _REDUCES_UNUSED:
                raise BadInput(
                    "only some ranks used one of the model's weights, which fsdp cannot reduce in"
                    " this torch: use every weight on every rank, or torch 2.13 or newer"
                )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for parameter in (*self._parameters, *self._shards):
            parameter.grad = None
