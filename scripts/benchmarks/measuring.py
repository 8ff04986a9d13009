"""Measures sides against each other on a machine whose speed drifts, and prints the results."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

from sides import RunningSide, Side

SLICE_SECONDS = 0.4
ROUNDS = 12
WARMUP_STEPS = 50

Result = TypeVar("Result")


def one_at_a_time(
    sides: Mapping[str, Side], measure: Callable[[RunningSide], Result], repeats: int
) -> list[dict[str, Result]]:
    """Starts, measures and ends each side in turn. Returns each repeat's results by side."""
    results = []
    for _ in range(repeats):
        by_side = {}
        for name, side in sides.items():
            with side.start() as running:
                by_side[name] = measure(running)
        results.append(by_side)
    return results


def interleaved_step_ms(
    sides: Mapping[str, Side], repeats: int, warmup_steps: Mapping[str, int] | None = None
) -> list[dict[str, float]]:
    """Returns each side's mean milliseconds per step, for each repeat.

    All sides are alive together, and one at a time runs for a moment, so that drift falls on all
    alike. The mean includes what happens only now and then, such as logging.
    """
    if warmup_steps is None:
        warmup_steps = dict.fromkeys(sides, WARMUP_STEPS)
    results = []
    for _ in range(repeats):
        with ExitStack() as stack:
            running = {name: stack.enter_context(side.start()) for name, side in sides.items()}
            _suspend_when_warm(running, warmup_steps)
            results.append(_time_slices(running))
    return results


def _suspend_when_warm(sides: Mapping[str, RunningSide], warmup_steps: Mapping[str, int]) -> None:
    warming = dict(sides)
    while warming:
        time.sleep(0.05)
        for name, side in list(warming.items()):
            if side.has_begun(warmup_steps[name]):
                side.suspend()
                del warming[name]


def _time_slices(sides: Mapping[str, RunningSide]) -> dict[str, float]:
    """Lets the suspended sides run in turns, and returns their mean milliseconds per step."""
    seconds = dict.fromkeys(sides, 0.0)
    steps = dict.fromkeys(sides, 0)
    for _ in range(ROUNDS):
        for name, side in sides.items():
            steps_before = len(side.step_times)
            side.resume()
            time.sleep(SLICE_SECONDS)
            side.wait_for_steps(steps_before + 3)
            side.suspend()
            times = side.step_times[steps_before:]  # This leaves out the step that was suspended.
            seconds[name] += times[-1] - times[0]
            steps[name] += len(times) - 1
    return {name: 1000 * seconds[name] / steps[name] for name in sides}


def show(
    title: str,
    unit: str,
    results: list[dict[str, Any]],
    ratios: Iterable[tuple[str, str]] = (),
    value: Callable[[Any], float] = float,
) -> None:
    """Prints each side's median and range, and then those of the `ratios` between two sides.

    `value` picks the number from a side's result. A ratio is taken within each repeat, so that a
    slow minute of the machine falls on both sides.
    """
    print(f"\n{title}")
    for name in results[0]:
        values = [value(repeat[name]) for repeat in results]
        print(f"  {name:<28} {_median_and_range(values)} {unit}")
    for numerator, denominator in ratios:
        label = f"{numerator} / {denominator}"
        values = [value(repeat[numerator]) / value(repeat[denominator]) for repeat in results]
        print(f"  {label:<28} {_median_and_range(values)} ×")
    sys.stdout.flush()


def _median_and_range(values: list[float]) -> str:
    median, least, most = map(_rounded, (statistics.median(values), min(values), max(values)))
    return f"{median} ({least} to {most})"


def _rounded(value: float) -> str:
    """Returns three significant digits, and 1640 rather than 1.64e+03."""
    return f"{float(f'{value:.3g}'):g}"
