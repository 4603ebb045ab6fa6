"""Compares the embeddings of all ranks with one rank's classes, and combines what each finds.

A margin touches only the cosine with an embedding's own class. So the ranks exchange that cosine
and the log-sum-exp of all the others, and each applies the margin to its own embeddings.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.collectives.place import Place

SHORTEST = 1e-12


class Batch(NamedTuple):
    """The samples of all ranks, one rank after the other."""

    place: Place
    size: int
    own: slice

    @classmethod
    def of(cls, local: Tensor, place: Place) -> "Batch":
        sizes = [len(local)]
        if place.ranks > 1:
            sizes = place.stack(torch.tensor(len(local), device=local.device)).tolist()
        start = sum(sizes[: place.rank])
        return cls(place, sum(sizes), slice(start, start + len(local)))

    def gather(self, local: Tensor) -> Tensor:
        whole = local.new_zeros(self.size, *local.shape[1:])
        whole[self.own] = local
        return self.place.sum(whole)


class ShardedCosines(torch.autograd.Function):
    """For each local embedding: its own cosine, the others' log-sum-exp, and how many beat it.

    `hits` are the samples whose class is among this rank's rows, and `targets` those rows.
    """

    @staticmethod
    def forward(
        ctx: Any,
        unit: Tensor,
        weight: Tensor,
        hits: Tensor,
        targets: Tensor,
        batch: Batch,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        unit = batch.gather(unit)
        # Scaling the product spares a normalised copy of the weight.
        shrink = 1 / torch.linalg.vector_norm(weight, dim=1).clamp(min=SHORTEST)
        table = (unit @ weight.T).mul_(shrink)
        own = batch.place.sum(unit.new_zeros(batch.size).index_put_((hits,), table[hits, targets]))
        table[hits, targets] = -math.inf
        # Ties and NaNs count against the sample, or a collapsed model would look perfect.
        ahead = len(weight) - (table < own[:, None]).sum(1, dtype=torch.int32)
        peak = table.amax(1).clamp(min=-1) if len(weight) else torch.zeros_like(own)
        table.sub_(peak[:, None]).mul_(scale).exp_()
        found = torch.stack([table.sum(1).log() + scale * peak, ahead.to(own.dtype)])
        partial, aheads = batch.place.stack(found).unbind(1)
        others, ahead = partial.logsumexp(0), aheads.sum(0)[batch.own]
        ctx.save_for_backward(unit, weight, shrink, table, scale * peak - others, hits, targets)
        ctx.batch, ctx.scale = batch, scale
        ctx.mark_non_differentiable(ahead)
        return own[batch.own], others[batch.own], ahead

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        unit, weight, shrink, table, log_share, hits, targets = ctx.saved_tensors
        batch: Batch = ctx.batch
        # Each rank has weighted its own loss, so the weights arrive with these.
        of_own, of_others = batch.gather(torch.stack(upstream[:2], 1)).unbind(1)
        share = log_share.exp().clamp(max=torch.finfo(table.dtype).max)
        slopes = table * (of_others * ctx.scale * share)[:, None]
        slopes[hits, targets] = of_own[hits]
        slopes *= shrink
        of_unit = batch.place.sum(slopes @ weight)[batch.own]
        of_weight = None
        if ctx.needs_input_grad[1]:
            of_weight = slopes.T @ unit
            along = torch.einsum("cf,cf->c", of_weight, weight) * shrink * shrink
            of_weight.addcmul_(weight, along[:, None], value=-1)
        return of_unit, of_weight, None, None, None, None
