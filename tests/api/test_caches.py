"""Where a pod's tools keep their downloads."""

import os

import pytest

from lockstep_api import caches

ALL = {"HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "PIP_CACHE_DIR"}


@pytest.fixture(autouse=True)
def pod(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(caches, "CHOSEN", tmp_path / "chosen")
    monkeypatch.setattr(caches, "ON_STORAGE", tmp_path / "storage")


@pytest.mark.parametrize(
    ("folders", "environment", "expected"),
    [
        ([], {}, set()),
        (["storage"], {}, ALL),
        (["storage"], {"HF_HOME": "/own"}, {"TORCH_HOME", "PIP_CACHE_DIR"}),
        (["storage"], {"XDG_CACHE_HOME": "/own"}, set()),
        (["storage", ".cache/huggingface/hub"], {}, ALL - {"HF_HUB_CACHE"}),
    ],
)
def test_a_cache_that_the_job_or_its_image_has_stays(tmp_path, folders, environment, expected):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    assert caches.variables(environment).keys() == expected


def test_a_mount_for_the_purpose_comes_before_the_storage(tmp_path):
    caches.CHOSEN.mkdir()
    caches.ON_STORAGE.mkdir()
    assert caches.variables({})["TORCH_HOME"] == f"{tmp_path}/chosen/user-{os.getuid()}/torch"
