import functools

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import lockstep
from lockstep.collectives.place import Place
from lockstep.nn import ArcFace, CosFace, MagFace, ShardedMarginHead
from lockstep.optim import Lamb
from lockstep.recipes.embedding import Embedder
from lockstep.training import evaluation
from lockstep.training.sources.orders import Shuffled
from tests.harness.golden import case, close, tensor
from tests.harness.jobs import SGD
from tests.harness.ranks import on_ranks, state_of, take_steps
from tests.recipes import margins


def golden_margin(name, hyper):
    if name.startswith("magface"):
        return MagFace(easy_margin=hyper["easy_margin"]) if "hard" in name else MagFace()
    if name in ("arcface", "cosface"):
        return ArcFace() if name == "arcface" else CosFace()
    return (ArcFace if name.startswith("arcface") else CosFace)(**hyper)


@pytest.mark.parametrize(
    "name",
    "arcface arcface_small_scale arcface_easy_margin cosface am_softmax magface"  # noqa: SIM905
    " magface_hard_margin".split(),
)
def test_golden_margins_with_no_group(name):
    inputs, hyper, expected = case(name)
    head = ShardedMarginHead(3, 8, margin=golden_margin(name, hyper)).double()
    head.load_state_dict({"weight": tensor(inputs["weight"])})
    features, labels = tensor(inputs["features"]).requires_grad_(), torch.tensor(inputs["labels"])
    result = head(features, labels)
    result["loss"].backward()
    close(result["loss"].detach(), expected["loss"])
    close(features.grad, expected["grad_features"])
    close(head.weight.grad, expected["grad_weight"])
    cosines = torch.cosine_similarity(features[:, None], head.weight, dim=2)
    hits = cosines.topk(5).indices == labels[:, None]
    close(result["accuracy"], hits[:, 0].double().mean())
    close(result["top5Accuracy"], hits.any(1).double().mean())


def trained(group, make_recipe, steps, fields):
    state = state_of(make_recipe, **fields)
    assert make_recipe is golden_recipe or state.strategy._heads.weights[0].numel() == 0
    state.registry.assign(Place(group.rank, group.size))
    metrics = []
    for _ in range(steps):
        norm = take_steps(state, 1, group)[0].gradient_norm
        metrics.append(state.counters.metrics | {"norm": norm})
    sums = evaluation.score_shard(state, group.rank, group.size, lambda *_: None)
    scores = tuple(evaluation.combine(state.recipe, group.gather(sums)))
    rows = len(state.model.head.weight)
    return metrics, state.strategy.exported_weights(), scores, rows


def golden_recipe():
    inputs, hyper, _ = case("arcface_training")
    model = Embedder(nn.Linear(5, 3), ShardedMarginHead(3, 8, ArcFace(scale=hyper["scale"])))
    names = "backbone.weight", "backbone.bias", "head.weight"
    model.double().load_state_dict({n: tensor(inputs[n.replace(".", "_")]) for n in names})
    data = TensorDataset(
        tensor(inputs["batches"]).view(18, 5), torch.tensor(inputs["labels"]).view(18)
    )
    Shuffled.batch = lambda self, epoch, number: torch.arange(6).numpy() + 6 * number
    return lockstep.Recipe(
        model=model,
        train_data=data,
        loss=lambda model, batch: model.head(model(batch[0]), batch[1]),
    )


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_golden_training(ranks):
    metrics, weights, *_ = on_ranks(ranks, trained, golden_recipe, 3, {"batchSize": 6})[0]
    expected = case("arcface_training")[2]
    close([step["loss"] for step in metrics], expected["losses"])
    for name, weight in weights.items():
        close(weight, expected[name.replace(".", "_")])


def with_clipping_lamb():
    recipe = margins.build()
    recipe.optimizer = lambda model: Lamb(model.parameters(), lr=0.05, max_grad_norm=0.5)
    return recipe


# The fourth batch has two samples, so one of three ranks has none.
SETTINGS = [
    *((functools.partial(margins.build, name), {}) for name in margins.MARGINS),
    (margins.build, {"clipGradNorm": 0.5, "microBatchSize": 1}),
    (margins.build, {"optimizer": {"name": "lamb", "lr": 0.05}}),
    (with_clipping_lamb, {"optimizer": None}),
    (functools.partial(margins.build, classes=2), {}),
]


def all_settings(group):
    slow = {"batchSize": 7, "optimizer": SGD | {"lr": 0.001}}
    return [trained(group, recipe, 6, slow | fields) for recipe, fields in SETTINGS]


def test_any_number_of_ranks_matches_one_process():
    (alone,) = on_ranks(1, all_settings)
    for ranks, rows in ((2, [6, 5]), (3, [4, 4, 3])):
        results = on_ranks(ranks, all_settings)
        assert [result[0][3] for result in results] == rows
        for found, expected in zip(results[0], alone, strict=True):
            torch.testing.assert_close(found[:3], expected[:3], rtol=1e-5, atol=1e-7)
            assert found[2][1] == 13


def test_initial_rows_do_not_depend_on_the_split():
    def rows(place):
        state = state_of(functools.partial(margins.build, classes=10_000))
        state.registry.assign(place)
        return state.model.head.weight

    whole = rows(Place())
    assert torch.cat([rows(Place(rank, 3)) for rank in range(3)]).equal(whole)
    assert len(whole.unique(dim=0)) == 10_000


def test_sampling_keeps_the_batchs_classes_and_evaluates_on_all():
    torch.manual_seed(0)
    sampled, exact = ShardedMarginHead(8, 100, sample_rate=0.2), ShardedMarginHead(8, 100)
    exact.load_state_dict(sampled.state_dict())
    features, labels = torch.randn(5, 8), torch.tensor([3, 99, 3, 0, 41])
    loss = sampled(features, labels)["loss"]
    loss.backward()
    touched = sampled.weight.grad.any(1).nonzero().squeeze(1)
    assert len(touched) == 20 and set(labels.tolist()) < set(touched.tolist())
    subset = ShardedMarginHead(8, 20)
    subset.load_state_dict({"weight": sampled.weight[touched]})
    assert loss.equal(subset(features, torch.searchsorted(touched, labels))["loss"])
    assert sampled.eval()(features, labels)["loss"].equal(exact(features, labels)["loss"])


@pytest.mark.parametrize("margin", [ArcFace(), CosFace(), MagFace()])
def test_embeddings_on_an_axis_or_at_zero_give_finite_gradients(margin):
    head = ShardedMarginHead(4, 6, margin)
    features = torch.stack([head.weight[0], -head.weight[1], torch.zeros(4)]).detach()
    with torch.autocast("cpu", torch.bfloat16):
        result = head(features.requires_grad_(), torch.arange(3))
    result["loss"].backward()
    assert features.grad.isfinite().all() and head.weight.grad.isfinite().all()
    assert result["accuracy"] == pytest.approx(1 / 3)


def test_mistakes_are_named():
    with pytest.raises(lockstep.BadInput, match="label 6 is out of range"):
        ShardedMarginHead(4, 6)(torch.ones(1, 4), torch.tensor([6]))
    with pytest.raises(lockstep.BadInput, match=r"shape \[N, 4\]"):
        ShardedMarginHead(4, 6)(torch.ones(1, 5), torch.tensor([0]))
    with pytest.raises(lockstep.BadInput, match=r"must be ArcFace\(\)"):
        ShardedMarginHead(4, 6, ArcFace)
    with pytest.raises(lockstep.BadInput, match="bmuf strategy: use ddp"):
        state_of(margins.build, strategy={"name": "bmuf"})
    with pytest.warns(UserWarning, match="below 22.59"):
        MagFace(penalty=20)


def test_uses_that_would_differ_between_ranks_are_refused():
    class Shadow:
        rows = ()

        def state_dict(self):
            return {"rows": list(self.rows)}

        def load_state_dict(self, state):
            self.rows = state["rows"]

    recipe = margins.build()
    recipe.state = {"shadow": Shadow()}
    recipe.score = lambda model: model.head(torch.ones(1, 4), torch.tensor([0]))
    state = state_of(lambda: recipe)
    with pytest.raises(lockstep.BadInput, match=r"Recipe\.score runs on one rank"):
        evaluation.score_shard(state, 0, 1, lambda *_: None)
    recipe.state["shadow"].rows = [state.model.head.weight.detach().clone()]
    with pytest.raises(lockstep.BadInput, match="holds a copy of a sharded head's rows"):
        state.registry.split(state.registry.export(), Place())

    state = state_of(margins.build)
    nn.init.ones_(state.strategy._heads.weights[0])
    with pytest.raises(lockstep.BadInput, match=r"set them through head\.weight"):
        state.registry.assign(Place())


def test_a_graph_from_before_a_resize_does_not_break_the_next_backward_pass():
    head = ShardedMarginHead(4, 6)
    kept = head.weight.sum()
    head._assign(Place(0, 2))
    head.weight.sum().backward()
    assert kept.requires_grad and head.weight.grad.shape == (3, 4)
