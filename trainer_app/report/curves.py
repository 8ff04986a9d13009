"""Thins a run's series to its share of the page, so that every spike and dip survives."""

from collections.abc import Collection

import numpy as np

from trainer_app.plan.batch import ceil_div
from trainer_app.report.history import Series
from trainer_app.report.metrics import LOSSES, by_interest

# The page encodes this many points in 10.7 MB, beside 5 MB of plotly.js.
POINTS_PER_PAGE = 1_000_000
# This gives a low and a high for each pixel of a wide screen.
MAX_POINTS_PER_CURVE = 4000
# Where the points do not suffice for this, the least interesting metrics get no curve.
MIN_POINTS_PER_CURVE = 32
# Of the points above the minimum, a loss or a main metric gets this many shares, and others one.
MAIN_METRIC_SHARES = 8


def thin_all(
    history: dict[str, Series], points: int, main_metrics: Collection[str]
) -> dict[str, Series]:
    """Returns curves with at most `points` points in all.

    The points that a short series does not need go to the longer ones.
    """
    max_curves = points // MIN_POINTS_PER_CURVE
    names = by_interest(history, first=main_metrics)[:max_curves]
    shares = dict.fromkeys(names, 1)
    for name in names:
        if name in main_metrics or name in LOSSES:
            shares[name] = MAIN_METRIC_SHARES

    def points_wanted_per_share(name: str) -> float:
        return min(len(history[name].steps), MAX_POINTS_PER_CURVE) / shares[name]

    spare_points = points - MIN_POINTS_PER_CURVE * len(names)
    shares_left = sum(shares.values())
    curves = {}
    for name in sorted(names, key=points_wanted_per_share):
        allowance = MIN_POINTS_PER_CURVE + spare_points * shares[name] // shares_left
        curve = thin(history[name], min(allowance, MAX_POINTS_PER_CURVE))
        curves[name] = curve
        spare_points -= len(curve.steps) - MIN_POINTS_PER_CURVE
        shares_left -= shares[name]
    return curves


def thin(series: Series, points: int) -> Series:
    """Returns a series with at most `points` of its points.

    It keeps both ends. The rows are cut into buckets, and of each it keeps the lowest value, the
    highest, and the first that is not finite.
    """
    num_rows = len(series.values)
    if num_rows <= points:
        # A view would keep the table of the whole file alive.
        return Series(series.steps.copy(), series.values.copy())

    points_per_bucket = 2
    if not np.isfinite(series.values).all():
        points_per_bucket = 3
    num_buckets = (points - 2) // points_per_bucket
    bucket_size = ceil_div(num_rows, num_buckets)
    padding = -num_rows % bucket_size
    buckets = np.pad(series.values, (0, padding), mode="edge").reshape(-1, bucket_size)
    bucket_starts = np.arange(0, num_rows, bucket_size)

    is_finite = np.isfinite(buckets)
    lowest_rows = bucket_starts + np.where(is_finite, buckets, np.inf).argmin(axis=1)
    highest_rows = bucket_starts + np.where(is_finite, buckets, -np.inf).argmax(axis=1)
    has_non_finite = ~is_finite.all(axis=1)
    non_finite_rows = (bucket_starts + is_finite.argmin(axis=1))[has_non_finite]

    end_rows = [0, num_rows - 1]
    kept_rows = np.unique(np.concatenate([end_rows, lowest_rows, highest_rows, non_finite_rows]))
    return Series(series.steps[kept_rows], series.values[kept_rows])
