"""The columns that the terminal and the page both show, with one cell per run in ranked order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer_app.config import compare
from trainer_app.report.comparison import Comparison
from trainer_app.report.metrics import SAMPLES_PER_SECOND, TOKENS_PER_SECOND
from trainer_app.report.run import Run
from trainer_app.report.text import format_number, visible

ABSENT = "-"
_SPEED_TITLES = {SAMPLES_PER_SECOND: "samples/s", TOKENS_PER_SECOND: "tokens/s"}


@dataclass(frozen=True)
class Column:
    """One column of the table.

    Attributes:
        title: The heading.
        texts: What each cell shows.
        sort_keys: What each cell sorts by. None goes last.
    """

    title: str
    texts: list[str]
    sort_keys: list[float | str | None]

    @property
    def numeric(self) -> bool:
        """Whether the column holds only numbers, and so is aligned to the right."""
        return not any(isinstance(sort_key, str) for sort_key in self.sort_keys)


def labels(comparison: Comparison) -> Column:
    """Returns the column of the runs' folders."""
    return _column("run", [comparison.label(run) for run in comparison.runs], str)


def statuses(comparison: Comparison) -> Column:
    """Returns the column that says whether each run is running, finished, failed and so on."""
    return _column("status", [run.status for run in comparison.runs], str)


def steps(comparison: Comparison) -> Column:
    """Returns the column of the step that each run has reached."""
    return _column("step", [run.global_step for run in comparison.runs], "{:,}".format)


def settings(comparison: Comparison) -> list[Column]:
    """Returns a column for each config key in which the runs differ."""
    columns = []
    for key in comparison.differing_keys:
        values = [_setting(run, key) for run in comparison.runs]
        columns.append(_column(key, values, compare.show))
    return columns


def best(comparison: Comparison, metric: str, title: str) -> Column:
    """Returns the column of each run's best value of a metric."""
    points = [comparison.best(run, metric) for run in comparison.runs]
    values = [point.value if point else None for point in points]
    return _column(title, values, format_number)


def last(comparison: Comparison, metric: str, title: str) -> Column:
    """Returns the column of each run's last value of a metric."""
    return _column(title, [run.last(metric) for run in comparison.runs], format_number)


def speeds(comparison: Comparison) -> list[Column]:
    """Returns a column of medians for each kind of throughput that a run has logged."""
    columns = []
    for metric, title in _SPEED_TITLES.items():
        if metric in comparison.metrics:
            medians = [run.median(metric) for run in comparison.runs]
            columns.append(_column(title, medians, format_number))
    return columns


def _setting(run: Run, key: str) -> Any:
    """Returns a run's value of a key. None stands for a key that it lacks, not for a null."""
    if key not in run.config:
        return None
    if run.config[key] is None:
        return "null"
    return run.config[key]


def _column(title: str, values: list[Any], format_value: Callable[[Any], str]) -> Column:
    texts = []
    sort_keys = []
    for value in values:
        text = ABSENT
        if value is not None:
            text = visible(format_value(value))
        texts.append(text)
        sort_keys.append(_sort_key(value, text))
    return Column(visible(title), texts, sort_keys)


def _sort_key(value: object, text: str) -> float | str | None:
    if value is None:
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return text
