"""From a folder of code to a model on this machine, with no image to build."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.harness.jobs import manifest
from tests.harness.local import lockstep
from tests.harness.tools import ROOT

SCRIPT = """
import os, time, torch, lockstep
from model.net import build

net, attempt = build(), os.environ["LOCKSTEP_ATTEMPT"]
print(f"attempt {attempt} begins")
torch.distributed.init_process_group("gloo")  # so that both have begun before one fails
for step in range(1, 201):
    lockstep.report(step=step, total_steps=200, loss=1 / step)
    time.sleep(0.03)
    if (attempt, os.environ["RANK"], step) == ("0", "1", 50):
        raise ValueError("the first try fails")
if os.environ["RANK"] == "0":
    torch.save(net.state_dict(), os.environ["LOCKSTEP_RUN_DIR"] + "/model.pt")
"""


def test_submit_follow_and_download(cluster, restricted_namespace, tmp_path):
    namespace, code = restricted_namespace, tmp_path / "code"
    namespace.claim("runs", tmp_path / "claim")
    (code / "model").mkdir(parents=True)
    (code / "train.py").write_text(SCRIPT)
    (code / "model/net.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(999, 2000)\n")
    spec = manifest(workers=2, command=["python", "train.py"], storage={"claimName": "runs"})

    with ThreadPoolExecutor() as pool:
        options = "--files", code, "--follow"
        following = pool.submit(namespace.lockstep, "submit", "-", *options, input=json.dumps(spec))
        namespace.job("job").wait_for(namespace.job("job").get, "the job")
        streamed = namespace.lockstep("logs", "job", "-f").stdout
    for part in ("the first try fails", "/200  loss", "Succeeded", "lockstep download job"):
        assert part in following.result().stdout
    begun = re.findall(
        r"^\[rank (\d)(?:, attempt 1)?\] attempt (\d) begins$", streamed, re.MULTILINE
    )
    assert [attempt for _, attempt in begun] == list("0011") and len(set(begun)) == 4
    kept = namespace.lockstep("logs", "job", "--worker=1").stdout
    assert kept.index("ValueError: the first try") < kept.index("[rank 1, attempt 1]")
    status = namespace.lockstep("status", "job").stdout
    assert "step 200/200  loss 0.005" in status and re.search("loss │.*[⠀-⣿]", status), status

    namespace.lockstep("download", "job", cwd=tmp_path)
    assert torch.load(tmp_path / "job/model.pt", weights_only=True)["weight"].shape == (2000, 999)
    absent = namespace.lockstep("download", "job", "--only=best.pt", cwd=tmp_path, code=1).stderr
    assert "best.pt: Cannot stat" in absent
    assert "lockstep-download" not in namespace.kubectl("get", "pods").stdout


def test_a_converted_pytorch_job_has_the_same_ranks(namespace, images):
    source = (ROOT / "tests/cli/pytorchjob.yaml").read_text().replace("IMAGE", images["trainer"])
    namespace.kubectl("apply", "-f-", input=lockstep("convert", "-", input=source).stdout)
    namespace.job("ranks").wait_status(state="Succeeded", failures=0)
    lines = re.findall(".*of 4.*", namespace.lockstep("logs", "ranks").stdout)
    assert sorted(lines) == [f"[rank {rank}] {rank} of 4: 6, 1e-3" for rank in range(4)]
