"""Reads run folders into groups of seeds, and shares the page's points among their curves."""

from collections import defaultdict
from pathlib import Path

from trainer_app.report.bands import RunningBand
from trainer_app.report.curves import thin_all
from trainer_app.report.grouping import Group, group_by_seed
from trainer_app.report.run import add_history, read_run

# A point of a band has a deviation and a count too, and takes twice the room.
_SHARES_PER_BAND = 2


def read_groups(folders: list[Path], points: int) -> list[Group]:
    """Returns the runs in groups, with curves of at most `points` points in all."""
    groups = group_by_seed([read_run(folder) for folder in folders])
    num_bands = sum(len(group.runs) > 1 for group in groups)
    num_shares = len(folders) + _SHARES_PER_BAND * num_bands
    for group in groups:
        _add_curves(group, points // num_shares)
    return groups


def _add_curves(group: Group, points: int) -> None:
    for run in group.repeats:
        add_history(run, points)
    if len(group.runs) == 1 or not points:
        for run in group.runs:
            add_history(run, points)
        return

    running: defaultdict[str, RunningBand] = defaultdict(RunningBand)
    for run in group.runs:
        for metric, series in add_history(run, points).items():
            running[metric].add(series)
    bands = {metric: band.result() for metric, band in running.items()}
    means = {metric: band.mean for metric, band in bands.items()}
    for metric, mean in thin_all(means, points, group.runs[0].named_metrics).items():
        group.bands[metric] = bands[metric].thinned_to(mean)
