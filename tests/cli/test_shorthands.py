"""What `--env`, `--secret`, `--mount` and `--storage` make of a job."""

import pytest

from lockstep_client import UsageError
from lockstep_client.request import Request
from lockstep_client.summary import settings_of

pytestmark = pytest.mark.quick


def spec_of(**options):
    return Request(arguments=["true"], **options).load(brings_project=False)[0].document["spec"]


def from_secret(name, secret, key):
    return [{"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}]


@pytest.mark.parametrize(
    ("options", "field", "expected"),
    [
        ({"env": {"A": "$(B) 1e-3"}}, "env", [{"name": "A", "value": "$$(B) 1e-3"}]),
        ({"secrets": ["PATH"]}, "env", from_secret("PATH", "lockstep-env", "PATH")),
        ({"secrets": ["HF_TOKEN=hub:token"]}, "env", from_secret("HF_TOKEN", "hub", "token")),
        (
            {"secrets": ["hub"]},
            "template",
            {
                "spec": {
                    "containers": [{"name": "trainer", "envFrom": [{"secretRef": {"name": "hub"}}]}]
                }
            },
        ),
        ({"mounts": ["data:/data"]}, "mounts", [{"claimName": "data", "mountPath": "/data"}]),
        (
            {"mounts": ["data/a/b/:/in:ro"]},
            "mounts",
            [{"claimName": "data", "mountPath": "/in", "subPath": "a/b", "readOnly": True}],
        ),
        ({"storage": "runs"}, "storage", {"claimName": "runs"}),
        ({"storage": "pvc://runs/one/"}, "storage", {"claimName": "runs", "path": "one"}),
        ({"storage": "s3://bucket/runs"}, "storage", {"url": "s3://bucket/runs"}),
    ],
)
def test_an_option_becomes_its_field(options, field, expected):
    assert spec_of(**options)[field] == expected


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"secrets": ["NOT_SET_HERE"]}, "exported here"),
        ({"secrets": ["hf_Ahunter2"]}, "never takes a value"),
        ({"secrets": ["HF_TOKEN=hf_hunter2"]}, "never takes a value"),
        ({"mounts": ["/home/me/data:/data"]}, "write CLAIM:/path"),
        ({"mounts": ["data"]}, "write CLAIM:/path"),
        ({"storage": "/tmp/runs"}, "name a claim"),
    ],
)
def test_a_wrong_form_is_refused_and_no_secret_is_repeated(options, saying):
    with pytest.raises(UsageError, match=saying) as raised:
        spec_of(**options)
    assert "hunter2" not in str(raised.value)


def test_a_comparison_reads_a_scripts_options_and_leaves_out_credentials():
    command = "python train.py --lr 0.1 --bf16 --seed=1 model.size=2 --hub-token abc"
    command += " --max-token 5 --data s3://me:hunter2@host/a"
    assert settings_of({"command": command.split(), "workers": 2}) == {
        "workers": "2",
        "command": "python train.py",
        "--lr": "0.1",
        "--bf16": "yes",
        "--seed": "1",
        "model.size": "2",
        "--max-token": "5",
        "--data": "s3://host/a",
    }
