"""Prints the widths at which the bare model's step takes so long: `python calibrate.py MS...`.

It times the loop of the peer "bare". The benchmark starts it with that peer's heap settings.
"""

import statistics
import sys
import time

import numpy as np
import peers

WIDTHS = [round(96 * 1.1**power / 16) * 16 for power in range(32)]
WARMUP_STEPS = 2
TIMED_STEPS = 5
PASSES = 3


def step_ms(width: int) -> float:
    """Returns the median milliseconds of the bare model's step at this width."""
    times: list[float] = []
    peers.train_bare(width, WARMUP_STEPS + TIMED_STEPS + 1, lambda: times.append(time.monotonic()))
    return 1000 * float(np.median(np.diff(times[WARMUP_STEPS:])))


def main() -> None:
    """Times every width, and prints the closest one for each time on the command line."""
    timings: dict[int, list[float]] = {width: [] for width in WIDTHS}
    for _ in range(PASSES):
        for width in timings:
            timings[width].append(step_ms(width))
    for goal_ms in map(float, sys.argv[1:]):
        print(min(timings, key=lambda width: abs(statistics.median(timings[width]) - goal_ms)))


if __name__ == "__main__":
    main()
