"""Finds the runs whose loss blew up, so that the page can fit its axes to the others."""

from pathlib import Path

import numpy as np

from trainer_app.report.metrics import LOSSES, is_loss
from trainer_app.report.run import Run

# A loss has blown up if it rises to this many times its first value.
_RISE = 10
# It may do so before its first row. Then it starts this many times as high as another run's.
_HIGH_START = 100


def find_blowups(runs: list[Run]) -> set[Path]:
    """Returns the folders of the runs that diverged, or whose loss shot up, given best first."""
    folders = {run.folder for run in runs if run.diverged_at is not None}
    for metric in _losses(runs):
        best_start = None
        for run in runs:
            if metric not in run.curves:
                continue
            values = run.curves[metric].values
            if not np.isfinite(values).all():
                folders.add(run.folder)
                continue
            # The lowest value stands in for the first of a loss that starts near 0 and falls.
            start = max(abs(values[0]), abs(values.min()))
            best_start = best_start or start
            if values.max() > _RISE * start or start > _HIGH_START * best_start:
                folders.add(run.folder)
    return folders


def _losses(runs: list[Run]) -> set[str]:
    """Returns the usual losses, or all that are named as one if the runs log neither."""
    logged = {metric for run in runs for metric in run.curves}
    return logged.intersection(LOSSES) or set(filter(is_loss, logged))
