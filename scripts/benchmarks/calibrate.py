"""`python calibrate.py MS...` prints the widths at which a bare forward, backward and optimizer step take that long."""

import statistics
import sys
import time

import torch
import work

WIDTHS = [round(96 * 1.1**power / 16) * 16 for power in range(32)]


def milliseconds(width):
    net, batch = (
        work.network(width),
        (torch.randn(work.BATCH, work.FEATURES), torch.arange(work.BATCH) % 10),
    )
    optimizer, times = work.optimizer(net), []
    for _ in range(7):
        started = time.perf_counter()
        optimizer.zero_grad()
        work.loss(net, batch).backward()
        optimizer.step()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:]) * 1000


if __name__ == "__main__":
    passes = [{width: milliseconds(width) for width in WIDTHS} for _ in range(3)]
    for goal in map(float, sys.argv[1:]):
        print(
            min(
                WIDTHS,
                key=lambda width: abs(statistics.median(found[width] for found in passes) - goal),
            )
        )
