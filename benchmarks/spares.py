"""The stall when a pod or a node is lost, with a spare and without, on the two-node cluster."""

from benchmarks import outage
from benchmarks.contenders import settings


def main(folder):
    cases = [
        (f"{spares} spare", fault, {"spares": spares, "train": settings(3, "workload:build")})
        for fault in ("pod without grace", "node", "node and operator")
        for spares in (1, 0)
    ]
    outage.compare(folder, cases, tries=2)
