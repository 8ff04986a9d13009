"""How a sweep and a report judge a metric: its direction, and its mean over seeds."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_HIGHER_IS_BETTER = re.compile(
    r"acc(uracy)?\d*|auc|auroc|auprc|ap\d*|map\d*|f1|precision|recall|m?iou|dice|bleu\d*|rouge.*"
    r"|psnr|ssim|r2|top\d+|ndcg|mrr|score|reward|return"
)
_LOWER_IS_BETTER = {"loss", "error", "err"}
_DIVERGENCE = re.compile(r"the loss is not finite \(\S+\) in step (\d+)")


@dataclass(frozen=True)
class Spread:
    """The mean of some values, their sample standard deviation, and their number.

    `std` is None for a single value, and where the mean is not finite.
    """

    mean: float
    std: float | None
    count: int


def spread(values: Sequence[float]) -> Spread | None:
    """Returns the spread of some values, or None if there are none."""
    if not values:
        return None
    if not all(map(math.isfinite, values)):
        return Spread(sum(values), None, len(values))
    if len(values) == 1:
        return Spread(values[0], None, 1)
    return Spread(statistics.mean(values), statistics.stdev(values), len(values))


def rank_key(score: Spread | None, mode: str) -> float:
    """Returns what sorts the best mean first, and a missing one last."""
    if score is None or not math.isfinite(score.mean):
        return math.inf
    if mode == "max":
        return -score.mean
    return score.mean


def guess_mode(name: str) -> str:
    """Returns "max" if a metric's name suggests that higher is better, and otherwise "min"."""
    name_words = words(name)
    if any(word in _LOWER_IS_BETTER for word in name_words):
        return "min"
    if any(_HIGHER_IS_BETTER.fullmatch(word) for word in name_words):
        return "max"
    return "min"


def direction(mode: str) -> str:
    """Returns "min" or "max" in words."""
    if mode == "max":
        return "higher is better"
    return "lower is better"


def words(name: str) -> list[str]:
    """Returns the words of a metric's name, in lower case."""
    return re.findall(r"[a-z0-9]+", name.lower())


def diverged_at(error: str | None) -> int | None:
    """Returns the step at which a NaN or infinite loss ended a run, if its error says so.

    Such a step logs nothing, so the error is its only record.
    """
    match = _DIVERGENCE.search(error or "")
    if match is None:
        return None
    return int(match[1])
