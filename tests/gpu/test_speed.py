"""What keeps a GPU busy. These count waits and kernels; `make bench-gpu` has the times."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lockstep.nn.sync_batch_norm import synchronise_batch_norms
from lockstep.training.tracking.buffers import Buffers
from tests.gpu.machine import RANKS, on_gpus
from tests.gpu.test_step import SAMPLES, on_host, state_on
from tests.harness.ranks import take_steps
from tests.recipes.on_gpu import network


class Kernels(TorchDispatchMode):
    """Counts operations. A batched one over mixed types falls back to one for each tensor."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        tensors = arguments[0] if arguments and isinstance(arguments[0], list) else []
        is_mixed = len({getattr(tensor, "dtype", None) for tensor in tensors}) > 1
        self.count += len(tensors) if is_mixed else not operation.is_view
        return operation(*arguments, **options or {})


def updates_and_waits(group, optimizer):
    def logged_event(**options):
        def wait():
            calls.append("wait")
            event.synchronize()

        event = real(**options)
        return event if options else mock.Mock(record=event.record, synchronize=wait)

    def on_step(context):
        torch.cuda.set_sync_debug_mode("error" if 4 <= context.step < 7 else "default")
        calls.append("commit")

    calls, real = [], torch.cuda.Event
    fields = {"precision": "bf16", "clipGradNorm": 1, "batchSize": SAMPLES, "syncBatchNorm": True}
    state = state_on(group, optimizer={"name": optimizer, "lr": 0.01}, **fields)
    state.recipe.on_step = on_step
    state.optimizer.register_step_post_hook(lambda *_: calls.append("update"))
    with mock.patch.object(torch.cuda, "Event", logged_event):
        take_steps(state, 7, group)
    # Steps 1, 2 and 4 also look for writes through `.data`.
    return calls[[i for i, call in enumerate(calls) if call == "commit"][3] + 1 :]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_host_waits_once_a_step_with_the_update_queued_behind_the_wait(optimizer):
    assert on_gpus(updates_and_waits, optimizer) == [["update", "wait", "commit"] * 3] * RANKS


def kernels_for_buffers(group, layers):
    model = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(layers))).to(group.device)
    model(torch.randn(4, 3, device=group.device))
    expected, buffers = on_host(model.state_dict()), Buffers({"model": model}, group.device)
    encoded = torch.zeros(buffers.length, device=group.device)
    with Kernels() as kernels:
        buffers.remember()
        buffers.encode(encoded)
    model(torch.randn(4, 3, device=group.device))
    with kernels:
        buffers.assign(encoded)
    torch.testing.assert_close(on_host(model.state_dict()), expected, rtol=0, atol=0)
    return kernels.count


def kernels_for_few_and_many(group):
    return kernels_for_buffers(group, 2), kernels_for_buffers(group, 50)


def test_buffers_take_as_many_kernels_for_fifty_layers_as_for_two():
    ((few, many),) = on_gpus(kernels_for_few_and_many, ranks=1)
    assert 0 < few == many


def kernels_for_batch_norm(group):
    layer = nn.BatchNorm2d(4).to(group.device)
    synchronise_batch_norms(layer)
    inputs = torch.randn(2, 4, 3, 3, device=group.device).requires_grad_()
    with mock.patch.object(dist, "all_reduce", return_value=None), Kernels() as kernels:
        layer(inputs).backward(inputs.detach())
    return kernels.count


def test_synchronised_batch_norm_takes_few_kernels():
    assert max(on_gpus(kernels_for_batch_norm)) <= 20


class Awkward(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.body, self.unused, self.reentrant = network(), nn.Linear(2, 2), reentrant

    def forward(self, x):
        if not self.reentrant:
            return self.body(x)
        return checkpoint(self.body[5:], self.body[:5](x), use_reentrant=True)


def buckets_sent_early(group, kind):
    """In each step, how many had left when the first layer got its gradient. And the weights."""

    def trained(**fields):
        make = network if kind == "compile" else lambda: Awkward(kind == "reentrant")
        state, early = state_on(group, make, batchSize=SAMPLES, **fields), []
        first = next(state.model.parameters())
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            state.recipe.on_step = lambda _: reduce.reset_mock()
            first.register_post_accumulate_grad_hook(lambda _: early.append(reduce.call_count))
            take_steps(state, 3, group)
        graphs = torch._dynamo.utils.counters["aot_autograd"]["ok"]
        return early, graphs, on_host(state.model.state_dict())

    *_, expected = trained(strategy={"reduction": "blocking"})
    early, graphs, weights = trained(compile=kind == "compile")
    torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-4)
    return early, graphs


def test_an_unused_parameter_does_not_hold_up_the_buckets():
    assert on_gpus(buckets_sent_early, "unused") == [([3] * 3, 0)] * RANKS


def test_a_parameter_inside_a_reentrant_checkpoint_is_not_taken_for_unused():
    assert on_gpus(buckets_sent_early, "reentrant") == [([0] * 3, 0)] * RANKS


@pytest.mark.soak
def test_a_compiled_model_sends_buckets_between_the_parts_of_its_backward_pass():
    for early, graphs in on_gpus(buckets_sent_early, "compile", ranks=2):
        assert graphs == 4 and min(early) >= 2
