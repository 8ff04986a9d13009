"""What a metric's name says about it, and the few numbers that stand for its history."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from trainer_app.report.history import Series

LOSSES = ("val/loss", "train/loss")
SAMPLES_PER_SECOND = "perf/samples_per_second"
TOKENS_PER_SECOND = "perf/tokens_per_second"

_HIGHER = re.compile(
    r"acc(uracy)?\d*|auc|auroc|auprc|ap\d*|map\d*|f1|precision|recall|m?iou|dice|bleu\d*|rouge.*|psnr|ssim|r2|top\d+"
    r"|ndcg|mrr|score|reward|return"
)
_LOWER = {"loss", "error", "err"}


@dataclass(frozen=True)
class Summary:
    """`low` and `high` are (value, step). They and `median` cover the finite values, and are None without any."""

    last: float
    low: tuple[float, int] | None = None
    high: tuple[float, int] | None = None
    median: float | None = None


def summarize(series: Series) -> Summary:
    last = float(series.values[-1])
    finite = np.isfinite(series.values)
    if not finite.any():
        return Summary(last)
    steps, values = series.steps[finite], series.values[finite]
    low, high = (
        (float(values[row]), int(steps[row])) for row in (values.argmin(), values.argmax())
    )
    return Summary(last, low, high, float(np.median(values)))


def guess_mode(name: str) -> str:
    words = _words(name)
    return (
        "max"
        if _LOWER.isdisjoint(words) and any(_HIGHER.fullmatch(word) for word in words)
        else "min"
    )


def is_score(name: str) -> bool:
    """Whether a metric judges the model, and so has a best value. Speed, the epoch and the learning rate do not."""
    return not (name == "epoch" or name.startswith("perf/") or "lr" in _words(name))


def by_interest(names: Iterable[str], first: Collection[str]) -> list[str]:
    def key(name: str) -> tuple[object, ...]:
        held_out = name.startswith(("val", "test"))
        return (
            name not in first,
            name not in LOSSES,
            not is_score(name),
            name == "epoch",
            not held_out,
            name,
        )

    return sorted(names, key=key)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())
