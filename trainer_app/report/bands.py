"""Averages a metric's curves over seeds, from every row and with one run in memory at a time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer_app.report.history import Series


@dataclass(frozen=True)
class Band:
    """A mean curve, with the sample standard deviation and the number of runs at each step.

    The mean is NaN where no run has a finite value, and the deviation is 0 where one has.
    """

    mean: Series
    stds: NDArray[np.float64]
    counts: NDArray[np.uint32]

    def thinned_to(self, mean: Series) -> "Band":
        """Returns the band at the steps that a thinned copy of its mean has kept."""
        rows = np.searchsorted(self.mean.steps, mean.steps)
        return Band(mean, self.stds[rows], self.counts[rows])


class RunningBand:
    """The mean and the variance of the curves added so far, by Welford's method.

    The steps are those of the first curve, and any before or after them that a later one has.
    A curve counts only from its own first step to its own last, and is interpolated between.
    """

    def __init__(self) -> None:
        self._steps = np.empty(0, np.uint32)
        self._counts = np.empty(0, np.uint32)
        self._means = np.empty(0)
        self._squares = np.empty(0)

    def add(self, series: Series) -> None:
        """Adds one run's curve. Its values that are not finite are left out."""
        series = _in_order(series)
        self._extend(series.steps)
        values = series.values
        if not np.array_equal(series.steps, self._steps):
            values = np.interp(self._steps, series.steps, values, left=np.nan, right=np.nan)

        is_finite = np.isfinite(values)
        self._counts += is_finite
        if not is_finite.all():
            values = np.where(is_finite, values, self._means)  # This changes neither sum.
        with np.errstate(over="ignore", invalid="ignore"):
            deviations = values - self._means
            self._means += deviations / np.maximum(self._counts, 1)
            self._squares += deviations * (values - self._means)

    def result(self) -> Band:
        """Returns the band of all curves."""
        means = np.where(self._counts > 0, self._means, np.nan)
        variances = self._squares / (np.maximum(self._counts, 2) - 1)
        return Band(Series(self._steps, means), np.sqrt(variances), self._counts)

    def _extend(self, steps: NDArray[np.uint32]) -> None:
        before = steps[:0]
        after = steps
        if len(self._steps):
            before = steps[steps < self._steps[0]]
            after = steps[steps > self._steps[-1]]
        padding = (len(before), len(after))
        if padding == (0, 0):
            return
        self._steps = np.concatenate([before, self._steps, after])
        self._counts = np.pad(self._counts, padding)
        self._means = np.pad(self._means, padding)
        self._squares = np.pad(self._squares, padding)


def _in_order(series: Series) -> Series:
    """Returns a series with rising steps. Of a step that was logged twice, the last value stays."""
    if (series.steps[1:] > series.steps[:-1]).all():
        return series
    steps, rows = np.unique(series.steps[::-1], return_index=True)
    return Series(steps, series.values[::-1][rows])
