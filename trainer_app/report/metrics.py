"""What a metric's name says about it, and the few numbers that stand for its history."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from trainer_app.report.history import Series

LOSSES = ("val/loss", "train/loss")
SAMPLES_PER_SECOND = "perf/samples_per_second"
TOKENS_PER_SECOND = "perf/tokens_per_second"

_HIGHER_IS_BETTER = re.compile(
    r"acc(uracy)?\d*|auc|auroc|auprc|ap\d*|map\d*|f1|precision|recall|m?iou|dice|bleu\d*|rouge.*"
    r"|psnr|ssim|r2|top\d+|ndcg|mrr|score|reward|return"
)
_LOWER_IS_BETTER = {"loss", "error", "err"}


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


def guess_mode(name: str) -> str:
    """Returns "max" if a metric's name suggests that higher is better, and otherwise "min"."""
    words = _words(name)
    if any(word in _LOWER_IS_BETTER for word in words):
        return "min"
    if any(_HIGHER_IS_BETTER.fullmatch(word) for word in words):
        return "max"
    return "min"


def is_score(name: str) -> bool:
    """Returns whether a metric judges the model, and so has a best value.

    Speed, the epoch and the learning rate do not.
    """
    return not (name == "epoch" or name.startswith("perf/") or "lr" in _words(name))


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


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())
