"""The columns that the terminal and the page both show, with one cell per row."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer_app.config import compare
from trainer_app.report.comparison import Comparison
from trainer_app.report.metrics import SAMPLES_PER_SECOND, TOKENS_PER_SECOND
from trainer_app.report.rows import Row
from trainer_app.report.run import Run
from trainer_app.report.text import format_deviation, format_number, format_seeds, visible
from trainer_app.runs import naming
from trainer_app.runs.scores import spread

ABSENT = "-"
_SPEED_TITLES = {SAMPLES_PER_SECOND: "samples/s", TOKENS_PER_SECOND: "tokens/s"}

# A cell is the value that it sorts by, and its text. None is an empty cell.
Cell = tuple[Any, str] | None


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


class Columns:
    """Makes the columns for some rows of a comparison."""

    def __init__(self, comparison: Comparison, rows: list[Row]) -> None:
        self._comparison = comparison
        self._rows = rows

    def places(self) -> Column:
        """Returns the column of the ranks."""
        return _column("#", [(index, row.place) for index, row in enumerate(self._rows)])

    def labels(self) -> Column:
        """Returns the column of the runs' folders."""
        return _column("run", [(row.label, row.label) for row in self._rows])

    def counts(self) -> list[Column]:
        """Returns the column of how many seeds each mean has, or none if no row has several."""
        if not any(row.seeds for row in self._rows):
            return []
        return [_column("seeds", [self._count_cell(row) for row in self._rows])]

    def statuses(self) -> Column:
        """Returns the column that says whether each run is running, finished, failed and so on."""
        return _column("status", [_status_cell(row) for row in self._rows])

    def steps(self) -> Column:
        """Returns the column of the step that each run has reached."""
        return _column("step", [_step_cell(row) for row in self._rows])

    def settings(self, keys: list[str]) -> list[Column]:
        """Returns a column for each of some config keys."""
        return [_column(key, [_setting_cell(row, key) for row in self._rows]) for key in keys]

    def best(self, metric: str, title: str) -> Column:
        """Returns the column of each run's best value of a metric."""
        return self._means(title, lambda run: self._comparison.best_value(run, metric))

    def last(self, metric: str, title: str) -> Column:
        """Returns the column of each run's last value of a metric."""
        return self._means(title, lambda run: run.last(metric))

    def speeds(self) -> list[Column]:
        """Returns a column of medians for each kind of throughput that a run has logged."""
        logged = [metric for metric in _SPEED_TITLES if metric in self._comparison.metrics]
        return [self._speed(metric) for metric in logged]

    def _speed(self, metric: str) -> Column:
        cells: list[Cell] = []
        for row in self._rows:
            medians = [run.median(metric) for run in row.runs]
            speed = spread([median for median in medians if median is not None])
            if speed is None:
                cells.append(None)
            else:
                cells.append((speed.mean, format_number(speed.mean)))
        return _column(_SPEED_TITLES[metric], cells)

    def _means(self, title: str, value_of: Callable[[Run], float | None]) -> Column:
        return _column(title, [self._mean_cell(row, value_of) for row in self._rows])

    def _mean_cell(self, row: Row, value_of: Callable[[Run], float | None]) -> Cell:
        values = map(value_of, row.runs)
        score = spread([value for value in values if value is not None])
        if score is None:
            return None
        text = format_number(score.mean)
        if score.std is not None:
            text += f" ± {format_deviation(score.std)}"
        if row.seeds and score.count != self._count(row):
            text += f" ({score.count} of {len(row.runs)})"
        return score.mean, text

    def _count(self, row: Row) -> int:
        """Returns how many of a row's runs have a value to be ranked by."""
        score = self._comparison.score(row.runs)
        if score is None:
            return 0
        return score.count

    def _count_cell(self, row: Row) -> Cell:
        count = self._count(row)
        if row.seeds and count < len(row.runs):
            return count, f"{count} of {len(row.runs)}"
        return len(row.runs), str(len(row.runs))


def _status_cell(row: Row) -> Cell:
    statuses = Counter(run.status for run in row.runs)
    text = row.runs[0].status
    if len(statuses) > 1:
        text = ", ".join(f"{number} {status}" for status, number in statuses.most_common())
    return text, text


def _step_cell(row: Row) -> Cell:
    if all(run.global_step is None for run in row.runs):
        return None
    steps = [run.global_step or 0 for run in row.runs]
    if min(steps) == max(steps):
        return steps[0], f"{steps[0]:,}"
    return max(steps), f"{min(steps):,}–{max(steps):,}"


def _setting_cell(row: Row, key: str) -> Cell:
    """Returns a row's value of a key. An empty cell stands for a key that it lacks, not a null."""
    values = [run.config[key] for run in row.runs if key in run.config]
    if not values:
        return None
    if key == "seed" and row.seeds:
        return values[0], format_seeds(values)
    text = naming.pattern([compare.show(value) for value in values])
    if values[0] is None or any(value != values[0] for value in values):
        return text, text
    return values[0], text


def _column(title: str, cells: list[Cell]) -> Column:
    texts = []
    sort_keys = []
    for cell in cells:
        value, text = cell or (None, ABSENT)
        texts.append(visible(text))
        sort_keys.append(_sort_key(value, texts[-1]))
    return Column(visible(title), texts, sort_keys)


def _sort_key(value: object, text: str) -> float | str | None:
    if value is None:
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return text
