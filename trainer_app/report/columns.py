"""The columns that the terminal and the page both show, one cell per run in ranked order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer_app.config import compare
from trainer_app.report.comparison import Comparison
from trainer_app.report.metrics import SAMPLES_PER_SECOND, TOKENS_PER_SECOND
from trainer_app.report.text import number, visible

ABSENT = "-"


@dataclass(frozen=True)
class Column:
    title: str
    texts: list[str]
    order: list[float | str | None]  # What each cell sorts by. None goes last.

    @property
    def numeric(self) -> bool:
        return not any(isinstance(value, str) for value in self.order)


def labels(comparison: Comparison) -> Column:
    return _column("run", [comparison.label(run) for run in comparison.runs], str)


def statuses(comparison: Comparison) -> Column:
    return _column("status", [run.status for run in comparison.runs], str)


def steps(comparison: Comparison) -> Column:
    return _column("step", [run.global_step for run in comparison.runs], "{:,}".format)


def settings(comparison: Comparison) -> list[Column]:
    def shown(config: dict[str, Any], key: str) -> Any:
        return "null" if key in config and config[key] is None else config.get(key)

    return [
        _column(key, [shown(run.config, key) for run in comparison.runs], compare.show)
        for key in comparison.keys
    ]


def best(comparison: Comparison, metric: str, title: str) -> Column:
    found = [comparison.best(run, metric) for run in comparison.runs]
    return _column(title, [pair[0] if pair else None for pair in found], number)


def last(comparison: Comparison, metric: str, title: str) -> Column:
    return _column(
        title,
        [run.metrics[metric].last if metric in run.metrics else None for run in comparison.runs],
        number,
    )


def speeds(comparison: Comparison) -> list[Column]:
    return [
        _column(
            title,
            [run.metrics[name].median if name in run.metrics else None for run in comparison.runs],
            number,
        )
        for name, title in ((SAMPLES_PER_SECOND, "samples/s"), (TOKENS_PER_SECOND, "tokens/s"))
        if name in comparison.metrics
    ]


def _column(title: str, values: list[Any], show: Callable[[Any], str]) -> Column:
    texts = [ABSENT if value is None else visible(show(value)) for value in values]
    return Column(
        visible(title),
        texts,
        [_order(value, text) for value, text in zip(values, texts, strict=True)],
    )


def _order(value: object, text: str) -> float | str | None:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else text
