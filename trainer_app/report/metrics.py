"""What a metric's name says about it, and the few numbers that stand for its history."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from trainer_app.report.history import Series
from trainer_app.runs.scores import words

LOSSES = ("val/loss", "train/loss")
SAMPLES_PER_SECOND = "perf/samples_per_second"
TOKENS_PER_SECOND = "perf/tokens_per_second"


@dataclass(frozen=True)
class Point:
    """A metric's value at one step."""

    value: float
    step: int


@dataclass(frozen=True)
class Summary:
    """A metric's history in four numbers.

    All but `last` cover only the finite values, and are None if there are none.
    """

    last: float
    lowest: Point | None = None
    highest: Point | None = None
    median: float | None = None


def summarize(series: Series) -> Summary:
    """Returns the summary of a series that has at least one value."""
    last = float(series.values[-1])
    is_finite = np.isfinite(series.values)
    if not is_finite.any():
        return Summary(last)
    steps = series.steps[is_finite]
    values = series.values[is_finite]

    def point_in(row: np.intp) -> Point:
        return Point(float(values[row]), int(steps[row]))

    return Summary(
        last,
        lowest=point_in(values.argmin()),
        highest=point_in(values.argmax()),
        median=float(np.median(values)),
    )


def summarize_one(value: float, step: int) -> Summary:
    """Returns the summary of a metric of which only one value is known."""
    if not math.isfinite(value):
        return Summary(value)
    point = Point(value, step)
    return Summary(value, lowest=point, highest=point, median=value)


def is_loss(name: str) -> bool:
    """Returns whether a metric is one that shoots up when a run diverges."""
    return not {"loss", "nll", "ppl", "perplexity"}.isdisjoint(words(name))


def is_score(name: str) -> bool:
    """Returns whether a metric judges the model, and so has a best value.

    Speed, the epoch and the learning rate do not.
    """
    return not (name == "epoch" or name.startswith("perf/") or "lr" in words(name))


def by_interest(names: Iterable[str], first: Collection[str]) -> list[str]:
    """Sorts metrics: those in `first`, the losses, the other scores, the rest, and the epoch.

    Within each of those, validation and test metrics come before the others.
    """

    def sort_key(name: str) -> tuple[object, ...]:
        is_held_out = name.startswith(("val", "test"))
        return (
            name not in first,
            name not in LOSSES,
            not is_score(name),
            name == "epoch",
            not is_held_out,
            name,
        )

    return sorted(names, key=sort_key)
