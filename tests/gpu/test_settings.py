"""Which jobs use GPUs, with which kernels, and what they say about it."""

import os
from unittest import mock

import pytest
import torch

from lockstep.agent import rank_defaults
from lockstep.collectives import gpu, nccl
from lockstep.collectives.nccl_log import NcclLog, transports
from lockstep.errors import DeviceFault
from lockstep.tracking import generators
from lockstep.training import kernels
from lockstep_api.job import Assignment, Job
from lockstep_api.spec import Spec
from lockstep_api.train import Train
from tests.gpu.machine import on_gpus
from tests.harness.jobs import train


def in_container(name, **limits):
    return {"template": {"spec": {"containers": [{"name": name, "resources": {"limits": limits}}]}}}


@pytest.mark.parametrize(
    ("fields", "uses_gpus"),
    [
        ({"gpusPerWorker": 1}, True),
        ({"resources": {"limits": {"nvidia.com/gpu": 1}}}, True),
        ({"resources": {"limits": {"nvidia.com/mig-1g.10gb": "1"}}}, True),
        ({"gpuResource": "acme.io/card", "resources": {"limits": {"acme.io/card": 1}}}, True),
        (in_container("trainer", **{"amd.com/gpu": 2}), True),
        (in_container("sidecar", **{"amd.com/gpu": 2}), False),
        ({"resources": {"limits": {"nvidia.com/gpu": "0", "cpu": 2}}}, False),
        ({"template": {"spec": {"containers": "nonsense"}}}, False),
    ],
)
def test_a_job_uses_gpus_however_it_asks_for_them(fields, uses_gpus):
    job = Job("job", "default", "uid", Spec.model_validate({"train": train(), **fields}))
    sent = Assignment.of(job, durable=False).to_json()
    assert Assignment.model_validate_json(sent).uses_gpus == uses_gpus


def settings_after(group, fields):
    kernels.configure(Train.model_validate(train(**fields)))
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    deterministic = torch.are_deterministic_algorithms_enabled()
    return deterministic, matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (False, False, True, False)),
        ({"deterministic": True, "allowTf32": False}, (True, False, False, False)),
        ({"allowTf32": True, "cudnnBenchmark": True}, (False, True, True, True)),
    ],
)
def test_the_spec_chooses_the_kernels(fields, expected):
    assert on_gpus(settings_after, fields, ranks=1) == [expected]


def test_an_operation_with_no_deterministic_kernel_is_named(start):
    code = """
import torch
from lockstep.recipes import classifier

def build():
    recipe = classifier.build(model="mlp")
    recipe.on_step = lambda _: torch.ones(1).put_(torch.tensor([0]), torch.ones(1))
    return recipe
"""
    spec = {"files": {"r.py": code}, "train": train(recipe="r:build", deterministic=True)}
    log = start(spec).finish(2).log
    assert "torch has no deterministic put_: replace" in log and "Traceback" not in log


def test_the_transports_are_read_from_nccls_log(capsys):
    lines = [
        "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read",
        "Channel 00 : 0[0] -> 2[2] via SHM/direct/direct",
        "Channel 01/0 : 7[7] -> 8[0] [send] via NET/IB/3(6)/GDRDMA/Shared",
        "Channel 01/0 : 9[1] -> 0[0] [receive] via NET/AWS Libfabric/0",
        "NCCL WARN socket closed",
    ]
    with mock.patch.dict(os.environ, NCCL_DEBUG="warn"):
        os.environ.pop("NCCL_DEBUG_FILE", None)
        log = NcclLog()
        with open(os.environ["NCCL_DEBUG_FILE"], "w") as file:
            print(*lines, sep="\n", file=file)
    assert transports(log.read()) == "NET/AWS Libfabric, NET/IB/GDRDMA, P2P (NVLink or PCIe), SHM"
    assert (log.read(), capsys.readouterr().out) == ("", "NCCL WARN socket closed\n")


@pytest.mark.parametrize(
    ("driver", "error", "advice"),
    [
        (
            None,
            "Found no NVIDIA driver on your system. Please check",
            "no NVIDIA driver is mounted",
        ),
        ("550.54", "The NVIDIA driver on your system is too old", "the driver is 550.54. If that"),
    ],
)
def test_cuda_that_does_not_start_is_explained(monkeypatch, driver, error, advice):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(error)))
    monkeypatch.setattr(gpu, "driver_version", lambda: driver)
    with mock.patch.dict(os.environ), pytest.raises(DeviceFault, match=advice):
        gpu.Gpu(0, joins_again=False)


@pytest.mark.parametrize(("joins_again", "nvls"), [(False, None), (True, "0")])
def test_nvls_is_left_alone_unless_a_process_joins_a_second_group(joins_again, nvls):
    with mock.patch.dict(os.environ, clear=True):
        nccl.set_environment(joins_again=joins_again)
        assert os.environ.get("NCCL_NVLS_ENABLE") == nvls


def test_a_script_keeps_its_own_nccl_settings_and_gets_the_others():
    job = Job("job", "default", "uid", Spec.model_validate({"command": ["x"], "gpusPerWorker": 1}))
    own = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
    given = rank_defaults.of(Assignment.of(job, durable=False), own)
    assert given["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0" and not given.keys() & own


def test_the_generator_of_the_models_gpu_is_kept_whichever_device_is_current(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", ("first", "second", "third"))
    monkeypatch.setattr(generators, "model_gpus", [2])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert {"cuda": "third", "cuda 1": "first"}.items() <= generators.global_generators().items()
