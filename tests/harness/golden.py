"""Numbers from reference implementations; `golden.json` says where each case came from."""

import json

import torch

from tests.harness.tools import ROOT

CASES = json.loads((ROOT / "tests/trainer/golden.json").read_text())["cases"]


def case(name):
    return CASES[name]["inputs"], CASES[name]["hyper"], CASES[name]["expected"]


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float64)


def close(found, expected):
    torch.testing.assert_close(tensor(found), tensor(expected), rtol=1e-7, atol=1e-9)
