import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lockstep as api
from lockstep.nn.binary import BinaryConv2d, estimator_at
from lockstep.recipes import binary, relation
from lockstep.recipes.data.puzzles import open_puzzles
from lockstep.recipes.verification import draw_pairs, verification_accuracy
from tests.harness.golden import case, close, tensor
from tests.harness.local import lockstep
from tests.harness.ranks import state_of, take_steps
from tests.harness.tools import ROOT


@pytest.mark.parametrize("name", ["irconv_early", "irconv_late", "irconv_weights_only"])
def test_golden_binary_convolution(name):
    inputs, hyper, expected = case(name)
    layer, x = BinaryConv2d(2, 2, 2, bias=False).double(), tensor(inputs["input"]).requires_grad_()
    layer.load_state_dict({"weight": tensor(inputs["weight"])})
    layer.estimator, layer.binary_inputs = (hyper["t"], hyper["k"]), hyper["binarize_activations"]
    output = layer(x)
    output.backward(tensor(inputs["grad_output"]))
    close(output.detach(), expected["output"])
    close(x.grad, expected["grad_input"])
    close(layer.weight.grad, expected["grad_weight"])


def test_a_constant_filter_gives_zeros_and_finite_gradients():
    layer = BinaryConv2d(1, 1, 2, bias=False)
    torch.nn.init.ones_(layer.weight)
    output = layer(torch.randn(1, 1, 3, 3))
    output.sum().backward()
    assert not output.any() and layer.weight.grad.isfinite().all()


def test_the_estimator_follows_the_step_and_comes_back_with_the_state():
    inputs, hyper, expected = case("ede_schedule")
    close(
        [estimator_at(step / hyper["total"]) for step in inputs["steps"]],
        tensor([expected["t"], expected["k"]]).T,
    )
    trained, resumed = (state_of(lambda: binary.build(blocks=1), steps=8) for _ in range(2))
    take_steps(trained, 3)
    resumed.registry.load(trained.registry.export())
    close(resumed.model.body[3].convolution.estimator, [expected["t"][3], expected["k"][3]])


def test_golden_magnitude_encoding():
    inputs, _, expected = case("magnitude_encoding")
    close(relation.magnitude_encoding(tensor(inputs["pixels"])), expected["encoding"])


def test_the_full_relation_network_has_its_size_and_treats_candidates_alike():
    model = relation.build().model.double()
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_737_208
    puzzle, order = torch.randint(256, (1, 16, 80, 80), dtype=torch.uint8), torch.randperm(8)
    scores = model(puzzle)[0]
    assert len(scores.unique()) == 8
    close(model(puzzle[:, [*range(8), *(8 + order)]])[0], scores[:, order])


def test_written_puzzles_read_back_as_the_generated_ones(tmp_path):
    command = [
        sys.executable,
        "-m",
        "lockstep.data.puzzle_maker",
        tmp_path,
        "--train=3",
        "--val=2",
    ]
    subprocess.run(command, check=True)
    assert np.load(tmp_path / "PGM_generated_val_1.npz")["image"].shape == (160, 160, 16)
    files, generated = open_puzzles(str(tmp_path), 80), open_puzzles("generated", 80)
    assert [len(split) for split in files] == [3, 2]
    for read, made in zip(files, generated, strict=True):
        assert read[1][0].equal(made[1][0]) and read[1][1] == made[1][1]
    (tmp_path / "PGM_generated_train_0.npz").write_text("no")
    with pytest.raises(api.BadInput, match=r"train_0\.npz is not a PGM puzzle"):
        files[0][0]


def test_pairs_are_half_alike_and_judged_by_a_threshold_from_the_other_folds():
    labels = np.random.default_rng(1).integers(40, size=100)
    pairs = draw_pairs(labels, 1000)
    same = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    assert same[::2].all() and not same[1::2].any() and (pairs[:, 0] != pairs[:, 1]).all()
    same = torch.from_numpy(same)
    assert verification_accuracy(torch.where(same, 0.9, 0.8), same) == 1
    assert verification_accuracy(torch.ones(1000), same) == 0.5


@pytest.mark.parametrize(
    ("name", "metric", "low", "high"),
    [
        ("embedding", "validationPairAccuracy", 0.95, 1),
        pytest.param("relation", "validationAccuracy", 0.4, 1, marks=pytest.mark.soak),
        pytest.param("binary", "validationAccuracy", 0.9, 1, marks=pytest.mark.soak),
        pytest.param("bmuf", "validationAccuracy", 0.95, 1, marks=pytest.mark.soak),
        pytest.param("dense", "validationAccuracy", 0.9, 1, marks=pytest.mark.soak),
        ("generative", "validationLoss", 0, 0.1),
    ],
)
def test_the_example_learns(tmp_path, name, metric, low, high):
    # The same two ranks in one worker, which loads torch once.
    sizes = "--set=spec.workers=1", "--set=spec.processesPerWorker=2"
    done = lockstep("run", ROOT / f"manifests/examples/{name}.yaml", *sizes, "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "result.json").read_text())
    assert low <= (result | result["metrics"])[metric] <= high
    if name == "embedding":
        again = json.loads(lockstep("evaluate", tmp_path, "--json").stdout)
        assert again[metric] == pytest.approx(result["metrics"][metric], abs=1e-3)
        together = lockstep("evaluate", tmp_path, tmp_path)
        assert together.returncode == 2 and "gives embeddings" in together.stderr
    if name == "generative":
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
        assert [image.step for image in events.Images(events.Tags()["images"][0])][-1] == 1280
