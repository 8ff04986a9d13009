"""Chooses the number of loader workers for `data.num_workers=auto`.

There are as many as the measured cost of the data calls for, within the rank's share of the cores.
"""

import itertools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from trainer_app.data import loading
from trainer_app.errors import Failed

_MAX_MEASURED_SECONDS = 0.5
_MAX_MEASURED_SAMPLES = 16
_SECONDS_TO_RECEIVE = 0.002  # about what it costs to receive one microbatch from a worker
_MAX_MEASURED_BATCHES = 4
_MAX_MEASURED_BATCH_SIZE = 64
_NEEDS_THE_GPU = re.compile("CUDA|XPU|in forked subprocess")
_MAX_WORKERS = 32
_MAX_WORKERS_PER_CORE = 8


@dataclass(frozen=True, order=True)
class Cost:
    """The seconds that loading one sample takes, on the clock and on the processor."""

    wall: float
    cpu: float


@dataclass(frozen=True)
class Collating:
    """How samples become microbatches of `size`. `batches(n)` loads and collates n at a time."""

    batches: Callable[[int], Iterable[Any]]
    size: int


def probe(
    samples: Iterable[Any],
    worker_init: loading.WorkerInit | None,
    collating: Collating | None = None,
) -> Cost | None:
    """Returns the cost of a sample, or None if loading uses the GPU, which a worker cannot.

    It measures in a worker, because a data set that opens its files at first use must not do so in
    this process before the real workers are forked.
    """
    settings = loading.LoaderSettings(seed=0, workers=1)
    loader = loading.make_dataloader(_Measurement(samples, collating), worker_init, settings)
    cost: Cost | None = next(loading.iterate(loader))
    return cost


def measure(samples: Iterable[Any]) -> Cost:
    """Returns the mean cost of the first samples. It stops after half a second or 16 samples."""
    costs = _time_samples(samples)
    if not costs:
        return Cost(0.0, 0.0)
    if len(costs) > 1:
        costs = costs[1:]  # The first sample also pays for opening files.
    # The slowest eighth are left out, since they were likely interrupted.
    kept_count = max(1, len(costs) * 7 // 8)
    costs = sorted(costs)[:kept_count]
    return Cost(
        wall=sum(cost.wall for cost in costs) / kept_count,
        cpu=sum(cost.cpu for cost in costs) / kept_count,
    )


def measure_with_collating(alone: Cost, collating: Collating) -> Cost:
    """Returns a sample's cost with its share of the collate function, given its cost without.

    Where samples are slow, it times smaller batches, so that it still takes about half a second.
    """
    affordable = int(_MAX_MEASURED_SECONDS / 2 / max(alone.wall, 1e-6))
    size = min(collating.size, max(2, affordable), _MAX_MEASURED_BATCH_SIZE)
    try:
        costs = _time_samples(itertools.islice(collating.batches(size), _MAX_MEASURED_BATCHES))
    except Exception as error:
        if _needs_the_gpu(error):
            raise
        return alone  # It may need another size. If not, the real loading will raise this.
    fastest = min(costs, default=alone)
    return max(alone, Cost(fastest.wall / size, fastest.cpu / size))


def choose(cost: Cost | None, microbatch: int, cores: int) -> tuple[int, str]:
    """Returns a number of workers for microbatches of that size, and the reason for the plan.

    Workers that mostly wait may outnumber the cores, whose time they leave free.
    """
    if cost is None:
        return 0, "its samples need the GPU"
    seconds = cost.wall * microbatch
    duration = f"{seconds * 1000:.1f} ms to load a microbatch"
    if seconds < _SECONDS_TO_RECEIVE:
        return 0, f"only {duration}"

    # One core is kept for the rank, unless they are so few that it mostly waits for data anyway.
    spare_cores = cores
    if cores > 2:
        spare_cores = cores - 1
    busy_fraction = cost.cpu / cost.wall
    if busy_fraction < 0.5:
        to_fill_the_cores = int(spare_cores / max(busy_fraction, 1e-3))
        affordable = min(to_fill_the_cores, spare_cores * _MAX_WORKERS_PER_CORE)
        reason = f"{duration}, mostly waiting"
    elif cores > 1:
        affordable = spare_cores
        reason = f"{duration}, {cores} cores per rank"
    else:
        affordable = 0
        reason = f"{duration}, {cores} core per rank"
    useful = math.ceil(seconds / _SECONDS_TO_RECEIVE)  # The rank could not keep up with more.
    return min(affordable, useful, _MAX_WORKERS), reason


def _time_samples(samples: Iterable[Any]) -> list[Cost]:
    """Returns the cost of each of the first samples. It takes two even if they are slow."""
    costs = []
    started = time.perf_counter()
    wall_before = started
    cpu_before = time.thread_time()
    for _ in itertools.islice(samples, _MAX_MEASURED_SAMPLES):
        wall_after = time.perf_counter()
        cpu_after = time.thread_time()
        costs.append(Cost(wall_after - wall_before, cpu_after - cpu_before))
        if len(costs) > 1 and wall_after - started > _MAX_MEASURED_SECONDS:
            break
        wall_before = wall_after
        cpu_before = cpu_after
    return costs


def _needs_the_gpu(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and bool(_NEEDS_THE_GPU.search(str(error)))


class _Measurement(data.IterableDataset[Any]):
    """A data set whose one item is the result for `probe`, so that a worker does the measuring."""

    def __init__(self, samples: Iterable[Any], collating: Collating | None) -> None:
        self._samples = samples
        self._collating = collating

    def __iter__(self) -> Iterator[Any]:
        try:
            cost = measure(self._samples)
            if self._collating:
                cost = measure_with_collating(cost, self._collating)
            yield cost
        except Failed as error:
            yield error
        except RuntimeError as error:
            if not _needs_the_gpu(error):
                raise
            yield None
