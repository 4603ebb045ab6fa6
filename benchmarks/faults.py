"""The stall and the steps lost, for each fault in each kind of job, on the two-node cluster."""

from benchmarks import outage
from benchmarks.contenders import settings

RECIPE = settings(3, "workload:build")
KINDS = {
    "recipe": {"train": RECIPE},
    "recipe with fsdp": {"train": RECIPE | {"strategy": {"name": "fsdp"}}},
    "InPlace script": {
        "command": ["python", "workload.py", "3", "resume"],
        "restartStrategy": "InPlace",
    },
    "Recreate script": {"command": ["torchrun", "workload.py", "3", "20"]},
}
FAULTS = "process", "pod with grace", "pod without grace", "node"


def main(folder):
    outage.compare(
        folder, [(kind, fault, KINDS[kind]) for kind in KINDS for fault in FAULTS], tries=1
    )
