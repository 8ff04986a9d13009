"""Rates over the steps between two rows of metrics. Validation and saving are left out."""

import resource
import statistics
from time import perf_counter

import torch

Reading = dict[str, float]


class Throughput:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._started = self._loading = perf_counter()
        self._clear()

    def _clear(self) -> None:
        self.seconds = self.waited = self.alone = self.samples = self.tokens = 0.0

    def start_step(self) -> None:
        self._started = self._loading = perf_counter()

    def loading(self) -> None:
        self._loading = perf_counter()

    def loaded(self) -> None:
        self.waited += perf_counter() - self._loading

    def ready(self) -> None:
        """This rank has done all that it can without the others."""
        self.alone += perf_counter() - self._started

    def end_step(self, samples: int, logged: bool) -> None:
        if logged and self.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds += perf_counter() - self._started
        self.samples += samples

    def read(self) -> Reading:
        on_gpu = self.device.type == "cuda"
        peak = (
            torch.cuda.max_memory_allocated()
            if on_gpu
            else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )
        reading = {
            name: getattr(self, name)
            for name in ("seconds", "waited", "alone", "samples", "tokens")
        }
        self._clear()
        return reading | {"peak": peak}


def rates(readings: list[Reading]) -> dict[str, float]:
    """`readings` is by rank."""
    seconds, alone = readings[0]["seconds"], [reading["alone"] for reading in readings]
    found = {
        "perf/samples_per_second": round(readings[0]["samples"] / seconds, 2),
        "perf/data_wait": round(
            max(reading["waited"] / reading["seconds"] for reading in readings), 4
        ),
        "perf/peak_memory_mb": round(max(reading["peak"] for reading in readings) / 2**20),
    }
    if tokens := sum(reading["tokens"] for reading in readings):
        found["perf/tokens_per_second"] = round(tokens / seconds, 1)
    usual = statistics.median_low(alone)
    if max(alone) > 2 * usual and max(alone) - usual > seconds / 3:
        found["perf/slowest_rank"] = alone.index(max(alone))
    return found


def describe(found: dict[str, float]) -> list[str]:
    shapes = {
        "perf/samples_per_second": "{:,.0f} samples/s",
        "perf/tokens_per_second": "{:,.0f} tokens/s",
        "perf/data_wait": "data wait {:.0%}",
        "perf/peak_memory_mb": "peak {:,.0f} MB",
        "perf/slowest_rank": "rank {:.0f} lags",
    }
    return [shape.format(found[name]) for name, shape in shapes.items() if name in found]
