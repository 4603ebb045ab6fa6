"""Where tensors end up: those of a batch, of a hand-over, and of a state that is loaded."""

import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data._utils.pin_memory import pin_memory

from lockstep import Recipe
from lockstep.protocol import pieces
from lockstep.state import shadows
from lockstep.training.batches import open_batches
from lockstep.training.fetching import Batch
from tests.gpu.machine import on_gpus
from tests.gpu.test_step import on_host, state_on
from tests.harness.local import same_bits
from tests.harness.ranks import snapshot, state_of, take_steps
from tests.harness.snapshots import file_of, opened
from tests.recipes.on_gpu import Digits, network


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Lookup(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass
class Computed:
    scale: dataclasses.InitVar[int]
    x: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self, scale):
        self.x = torch.ones(2) * scale


Pair = namedtuple("Pair", "x name")
BATCHES = {
    "frozen dataclass": (lambda x: Digits(x, {"more": [x]}), lambda b: b.extra["more"][0]),
    "computed field": (lambda x: Computed(1), lambda b: b.x),
    "attribute dict": (lambda x: Attributes(x=x), lambda b: b.x),
    "dict with getattr": (lambda x: Lookup(x=x), lambda b: b.x),
    "defaultdict": (lambda x: defaultdict(list, x=x), lambda b: b["absent"] or b["x"]),
    "OrderedDict": (lambda x: OrderedDict(x=x), lambda b: b["x"]),
    "UserDict": (lambda x: UserDict(x=x), lambda b: b["x"]),
    "namespace": (lambda x: SimpleNamespace(x=x), lambda b: b.x),
    "named tuple": (lambda x: Pair(x, "text"), lambda b: b.x),
}


def misplaced_batches(group):
    wrong = []
    for name, (make, pick) in BATCHES.items():
        given = make(torch.ones(2))
        recipe = Recipe(model=nn.Linear(2, 2), train_data=[0], collate=lambda _, b=given: b)
        moved = open_batches(state_of(lambda r=recipe: r, group.device), group.alone()).take().data
        pinned = pin_memory(Batch(None, given, 1)).data
        in_place = pick(moved).is_cuda and pick(pinned).is_pinned() and pick(given).is_cpu
        if not (in_place and type(moved) is type(given) and pick(moved).tolist() == [1, 1]):
            wrong.append(name)
    return wrong


def test_batches_reach_the_gpu_in_their_own_types():
    assert on_gpus(misplaced_batches, ranks=1) == [[]]


def memory_to_load(group, has_state):
    """The peak of device memory over what a rank holds afterwards, in its largest tensors."""
    adam = {"name": "adam", "lr": 0.01}
    source, target = (
        state_on(group, lambda: network(full_size=True), optimizer=adam) for _ in "12"
    )
    take_steps(source, 2, group)
    take_steps(target, has_state, group)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    stored = opened(file_of(source.registry.export()))
    target.registry.load(stored.read(allocate=target.registry.receiving_in_place()))
    extra = torch.cuda.max_memory_allocated() - max(before, torch.cuda.memory_allocated())
    is_same = same_bits(*(on_host(snapshot(one)) for one in (source, target)))
    return extra / max(one.nbytes for one in source.model.parameters()), is_same


@pytest.mark.parametrize("has_state", [False, True], ids=["new rank", "lagging rank"])
def test_a_hand_over_takes_no_second_copy_of_the_state_on_the_gpu(has_state):
    ((tensors, is_same),) = on_gpus(memory_to_load, has_state, ranks=1)
    assert is_same and tensors <= 1


def staged_both_ways(group):
    pieces.PIECE_BYTES = 128  # so that some tensors share the buffer, and some take many turns
    sizes = (3,), (), (40, 50), (0, 2), (7,)
    state = {str(size): torch.rand(size, device=group.device).bfloat16() for size in sizes}
    state |= {"turned": state["(40, 50)"].t(), "host": torch.arange(5)}
    stored = opened(file_of(state))
    read = stored.read(allocate=lambda _, like: torch.empty_like(like, device=group.device))
    return same_bits(on_host(read), on_host(state))


def test_a_state_passes_through_a_small_pinned_buffer_unchanged():
    assert on_gpus(staged_both_ways, ranks=1) == [True]


def backed_up(group, limit):
    shadows.MAX_BYTES_ON_GPU = limit
    weight, copies = torch.zeros(1000, device=group.device), shadows.Shadows()
    before = torch.cuda.memory_allocated()
    for _ in range(2):
        copies.copy([weight.add_(1)])
    weight.add_(1)
    return torch.cuda.memory_allocated() > before, copies.by_id[id(weight)].sum().item()


@pytest.mark.parametrize(("limit", "takes_gpu_memory"), [(4000, True), (3999, False)])
def test_a_large_backup_is_kept_on_the_host(limit, takes_gpu_memory):
    assert on_gpus(backed_up, limit, ranks=1) == [(takes_gpu_memory, 2000)]


class Kept:
    def __init__(self, **tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        self.tensors = state


class WithExtra(nn.Linear):
    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def places_after_loading(group):
    def recipe(device):
        model = WithExtra(2, 2)
        model.extra = {"scale": torch.ones(3, device=device)}
        kept = Kept(queue=torch.ones(3, device=device), counts=torch.ones(3))
        return Recipe(model=model, train_data=[0], state={"kept": kept})

    def loaded(saved_on, built_on):
        source = state_of(lambda: recipe(saved_on), saved_on)
        target = state_of(lambda: recipe(built_on), group.device)
        target.registry.load(opened(file_of(source.registry.export())).read())
        on_gpu = [name for name, t in snapshot(target).items() if t.is_cuda]
        return [name for name in on_gpu if "weight" not in name and "attributes" not in name]

    cpu = torch.device("cpu")
    return loaded(group.device, built_on=cpu), loaded(cpu, built_on=group.device)


def test_each_tensor_of_a_loaded_state_is_where_it_was():
    expected = ["model/bias", "model/_extra_state/scale", "state/kept/queue"]
    assert on_gpus(places_after_loading, ranks=1) == [(expected, expected)]
