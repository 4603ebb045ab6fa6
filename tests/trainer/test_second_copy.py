"""Who holds a second copy, and that the holder's step gives the owner's bits."""

import functools

import pytest
import torch
from torch import nn, optim

from lockstep.state import holders, packing
from lockstep.state.replay import Replay
from lockstep.state.second_copy import SecondCopy
from lockstep.training.batches import open_batches
from lockstep.training.loop import BuiltInLoop
from lockstep.training.step import Stepper
from tests.harness.local import same_bits
from tests.harness.ranks import on_ranks, state_of
from tests.recipes import transformer


@pytest.mark.parametrize(
    ("nodes", "workers", "shards", "expected"),
    [
        ("a", "0", 1, {}),
        ("aaa", "000", 3, {0: 1, 1: 2, 2: 0}),
        ("aaaa", "0011", 4, {0: 2, 1: 3, 2: 0, 3: 1}),
        ("abab", "0123", 4, {0: 1, 1: 2, 2: 3, 3: 0}),
        ("aab", "012", 3, {0: 2, 1: 2, 2: 0}),
        ("aaab", "0123", 4, {0: 3, 1: 3, 2: 0, 3: 1}),  # two copies at most
        ("aabb", "0011", 2, {}),  # each shard has a replica on the other node
        ("abab", "0123", 2, {0: 1, 1: 2}),
    ],
)
def test_a_copy_is_as_far_from_its_owner_as_can_be(nodes, workers, shards, expected):
    places = enumerate(zip(nodes, workers, strict=True))
    assert holders.choose([holders.Location(*place, n % shards) for n, place in places]) == expected


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(optim.SGD, momentum=0.9, nesterov=True),
        functools.partial(optim.AdamW, fused=True),
        functools.partial(optim.Adam, amsgrad=True, foreach=True),
        *(optim.NAdam, optim.RAdam, optim.Adamax, optim.Adagrad, optim.Adadelta, optim.RMSprop),
    ],
)
def test_a_replayed_step_gives_the_same_bits(make):
    model = nn.Linear(37, 19)
    optimizer = make(model.parameters(), lr=0.1)
    replay = Replay("optimizer", optimizer)
    replay.find_weights(model.state_dict())

    def part():
        tensors = packing.tensors_of({"optimizer": optimizer.state_dict()} | model.state_dict())
        return {name: tensor.clone() for name, tensor in tensors.items() if tensor.dim()}

    copy = part()
    for step in range(4):
        optimizer.param_groups[0]["lr"] *= 0.9
        model.weight.grad = torch.randn(19, 37)
        model.bias.grad = torch.randn(19) if step % 2 else None
        skeleton, tensors = packing.pack(replay.record())
        sent = packing.unpack(skeleton, lambda name, _, tensors=tensors: tensors[name].clone())
        optimizer.step()
        replay.apply(sent, copy, torch.device("cpu"))
        assert replay.is_exact and same_bits(copy, part())


def hand_over_after(group, misdeed):
    """The shards that a rank offers after a step at which no copies are compared."""
    state = state_of(transformer.build, group=group, strategy={"name": "fsdp"})
    loop = BuiltInLoop(state)
    copy = SecondCopy(state.registry, group, loop.version_of, loop.replay, lambda _: None)
    copy.begin(is_wanted=True, copies_state=False)
    stepper, batches = Stepper(state, group, copy), open_batches(state, group)
    for step in range(1, 6):
        if step == 5 and misdeed == "optimizer hook":
            state.optimizer.register_step_pre_hook(lambda *_: None)
        elif step == 5 and misdeed == "one rank's weights" and group.rank:
            packing.local(state.model.norm.bias).data.add_(1)
        elif step == 5 and misdeed == "moments":
            state.optimizer.state.clear()
        stepper.step(batches)
    pieces = copy.hand_over(lambda piece: piece, lambda: None, is_planned=False)
    return sorted({(piece.shard, piece.is_replayed) for piece in pieces if piece.shard is not None})


def every_misdeed(group):
    misdeeds = None, "optimizer hook", "one rank's weights", "moments"
    return [hand_over_after(group, misdeed) for misdeed in misdeeds]


def test_whatever_gradients_cannot_repeat_makes_the_ranks_copy_their_state():
    (replayed, *copied), _ = on_ranks(2, every_misdeed)
    assert replayed == [(0, False), (1, True)] and copied == [[(0, False), (1, False)]] * 3
