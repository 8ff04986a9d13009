"""Thinning a run's series to its share of the page, so that every spike and dip survives."""

from collections.abc import Collection

import numpy as np

from trainer_app.report.history import Series
from trainer_app.report.metrics import LOSSES, by_interest

POINTS_PER_PAGE = 1_000_000  # 10.7 MB as the page encodes them, beside 5 MB of plotly.js.
MOST_POINTS = 4000  # Per curve: a low and a high for each pixel of a wide screen.
FEWEST_POINTS = 32  # Per curve: with less to go round, the last metrics get no curve.
MAIN_SHARES = (
    8  # The losses and the metric that matters get this many shares of what is above the fewest.
)


def thin_all(history: dict[str, Series], points: int, main: Collection[str]) -> dict[str, Series]:
    """At most `points` points in all. What a short series does not need goes to the longer ones."""
    names = by_interest(history, main)[: points // FEWEST_POINTS]
    shares = {name: MAIN_SHARES if name in main or name in LOSSES else 1 for name in names}
    spare, shares_left = points - FEWEST_POINTS * len(names), sum(shares.values())
    curves = {}
    for name in sorted(
        names, key=lambda name: min(len(history[name].steps), MOST_POINTS) / shares[name]
    ):
        curves[name] = thin(
            history[name], min(FEWEST_POINTS + spare * shares[name] // shares_left, MOST_POINTS)
        )
        spare -= len(curves[name].steps) - FEWEST_POINTS
        shares_left -= shares[name]
    return curves


def thin(series: Series, points: int) -> Series:
    """Keep both ends, and from each stretch of rows the lowest, the highest and the first that is not finite."""
    rows = len(series.values)
    if rows <= points:
        return Series(
            series.steps.copy(), series.values.copy()
        )  # A view would keep the whole file's table alive.
    stretches = (points - 2) // (2 if np.isfinite(series.values).all() else 3)
    length = -(-rows // stretches)
    grid = np.pad(series.values, (0, -rows % length), mode="edge").reshape(-1, length)
    finite, starts = np.isfinite(grid), np.arange(0, rows, length)
    lowest = starts + np.where(finite, grid, np.inf).argmin(axis=1)
    highest = starts + np.where(finite, grid, -np.inf).argmax(axis=1)
    broken = (starts + finite.argmin(axis=1))[~finite.all(axis=1)]
    keep = np.unique(np.concatenate([[0, rows - 1], lowest, highest, broken]))
    return Series(series.steps[keep], series.values[keep])
