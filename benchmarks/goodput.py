"""The share of wall time left for training when a rank is killed every 10 s."""

import time

from benchmarks import contenders

KILLS, INTERVAL = 9, 10


def main(folder):
    for contender in (contenders.lockstep, contenders.torchrun):
        place, down = folder / contender.__name__, 0
        with contender(place, 3) as run:
            contenders.wait_for_steps(place, 3)
            began = time.monotonic()
            for number in range(KILLS):
                down += contenders.kill_a_rank(place, number)
                time.sleep(max(began + (number + 1) * INTERVAL - time.monotonic(), 0.5))
            share = 1 - down / (time.monotonic() - began)
            print(f"  {contender.__name__}: {share:.1%} outside recoveries")
            if run:
                print(
                    f"  lockstep_goodput_ratio: {run.metrics().value('lockstep_goodput_ratio'):.1%}"
                )
