"""Measures speed over the steps between two logged rows, without validation and saving."""

import statistics
from dataclasses import dataclass
from time import perf_counter

from trainer_app.distributed.group import Group

_FORMATS = {
    "perf/samples_per_second": "{:,.0f} samples/s",
    "perf/tokens_per_second": "{:,.0f} tokens/s",
    "perf/data_wait": "data wait {:.0%}",
    "perf/peak_memory_mb": "peak {:,.0f} MB",
    "perf/slowest_rank": "rank {:.0f} lags",
}


@dataclass
class Reading:
    """One rank's sums over some steps."""

    seconds: float = 0.0
    seconds_loading: float = 0.0
    seconds_working: float = 0.0  # until it had to wait for the other ranks
    samples: int = 0  # of all ranks
    tokens: float = 0.0  # of this rank
    peak_memory: int = 0  # bytes


class Throughput:
    """A stopwatch for the parts of a step."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._waited_before_step = 0.0
        self._reading = Reading()
        self._step_began = perf_counter()
        self._loading_began = perf_counter()

    def begin_step(self) -> None:
        """Starts the step's clock."""
        self._step_began = perf_counter()
        self._waited_before_step = self._group.seconds_waited

    def begin_loading(self) -> None:
        """Starts the clock for a microbatch that is waited for."""
        self._loading_began = perf_counter()

    def end_loading(self) -> None:
        """Stops that clock."""
        self._reading.seconds_loading += perf_counter() - self._loading_began

    def own_work_is_done(self) -> None:
        """Notes that this rank has done all that it can without the others."""
        waited_for_shards = self._group.seconds_waited - self._waited_before_step
        self._reading.seconds_working += perf_counter() - self._step_began - waited_for_shards

    def add_tokens(self, count: float) -> None:
        """Counts this rank's tokens."""
        self._reading.tokens += count

    def end_step(self, samples: int, wait_for_device: bool) -> None:
        """Stops the step's clock. Wait for the device before a reading, so that it is complete."""
        if wait_for_device:
            self._group.device.synchronize()
        self._reading.seconds += perf_counter() - self._step_began
        self._reading.samples += samples

    def take_reading(self) -> Reading:
        """Returns the sums since the last reading."""
        reading = self._reading
        reading.peak_memory = self._group.device.peak_memory()
        self._reading = Reading()
        return reading


def rates(by_rank: list[Reading]) -> dict[str, float]:
    """Returns the perf/ columns of the logs."""
    seconds = by_rank[0].seconds
    data_wait = max(reading.seconds_loading / reading.seconds for reading in by_rank)
    peak_memory = max(reading.peak_memory for reading in by_rank)
    columns = {
        "perf/samples_per_second": round(by_rank[0].samples / seconds, 2),
        "perf/data_wait": round(data_wait, 4),
        "perf/peak_memory_mb": round(peak_memory / 2**20),
    }
    tokens = sum(reading.tokens for reading in by_rank)
    if tokens:
        columns["perf/tokens_per_second"] = round(tokens / seconds, 1)

    working = [reading.seconds_working for reading in by_rank]
    usual = statistics.median_low(working)
    longest = max(working)
    if longest > 2 * usual and longest - usual > seconds / 3:
        columns["perf/slowest_rank"] = working.index(longest)
    return columns


def describe(columns: dict[str, float]) -> list[str]:
    """Returns those columns in words, for the progress line."""
    return [text.format(columns[name]) for name, text in _FORMATS.items() if name in columns]
