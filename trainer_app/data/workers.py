"""data.num_workers=auto: as many as the data's measured cost calls for, within the rank's share of the cores."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from trainer_app.data import loading
from trainer_app.data.source import Source
from trainer_app.errors import Failed

_MOST_SECONDS, _MOST_SAMPLES = 0.5, 16
_CHEAP = 0.002  # seconds a microbatch: about what receiving one from a worker costs
_MOST_WORKERS, _MOST_PER_CORE = 32, 8


@dataclass(frozen=True)
class Cost:
    """Seconds per sample."""

    wall: float
    cpu: float


def measure(samples: Iterable[Any]) -> Cost:
    """Stops after half a second or 16 samples. The first also pays for opening files, so it counts only alone."""
    marks = [(time.perf_counter(), time.thread_time())]
    for _ in itertools.islice(samples, _MOST_SAMPLES):
        marks.append((time.perf_counter(), time.thread_time()))
        if len(marks) > 2 and marks[-1][0] - marks[0][0] > _MOST_SECONDS:
            break
    spans = sorted(
        (b[0] - a[0], b[1] - a[1])
        for a, b in itertools.pairwise(marks[1:] if len(marks) > 2 else marks)
    )
    spans = spans[: max(1, len(spans) * 7 // 8)]  # the slowest were likely interrupted
    return Cost(*(sum(span[column] for span in spans) / max(1, len(spans)) for column in (0, 1)))


class _Measured(data.IterableDataset[Any]):
    def __init__(self, samples: Iterable[Any]) -> None:
        self.samples = samples

    def __iter__(self) -> Iterator[Any]:
        try:
            yield measure(self.samples)
        except Failed as error:
            yield error
        except RuntimeError as error:
            if "CUDA" not in str(error):
                raise
            yield None


def probe(source: Source, samples: Iterable[Any]) -> Cost | None:
    """Measures in a worker. A data set that opens its files on first use must not do so before workers are forked.

    None if it uses CUDA, which a worker cannot.
    """
    cost: Cost | None = next(
        loading.items(
            loading.loader(_Measured(samples), source, loading.LoaderSettings(0, workers=1))
        )
    )
    return cost


def choose(cost: Cost | None, microbatch: int, cores: int) -> tuple[int, str]:
    """A worker count and its reason. Workers that mostly wait may outnumber the cores, whose time they leave free."""
    if cost is None:
        return 0, "its samples need the GPU"
    seconds = cost.wall * microbatch
    took = f"{seconds * 1000:.1f} ms to load a microbatch"
    if seconds < _CHEAP:
        return 0, f"only {took}"
    spare = cores - 1 if cores > 2 else cores  # with so few, the rank mostly waits for data anyway
    busy = cost.cpu / cost.wall
    if busy < 0.5:
        most, why = (
            min(int(spare / max(busy, 1e-3)), spare * _MOST_PER_CORE),
            f"{took}, mostly waiting",
        )
    else:
        most, why = (spare if cores > 1 else 0), f"{took}, {cores} core{'s' * (cores > 1)} per rank"
    return min(most, math.ceil(seconds / _CHEAP), _MOST_WORKERS), why
