"""A row of the report's table: one run, or the seeds of one config."""

import math
from dataclasses import dataclass, field

from trainer_app.report.bands import Band
from trainer_app.report.run import Run


@dataclass(frozen=True)
class Row:
    """One row of the table.

    Attributes:
        place: Its rank, such as "2", or "2.1" for the first seed of that row.
        label: A run's folder, or the pattern of several.
        runs: The runs whose mean it shows.
        seeds: If those are several, a row for each, and then for each repeat of a seed.
        bands: If they are several, their mean curves.
        is_repeat: Whether it is a run that its row's mean leaves out, for another of its seed.
    """

    place: str
    label: str
    runs: list[Run]
    seeds: list["Row"] = field(default_factory=list)
    bands: dict[str, Band] = field(default_factory=dict)
    is_repeat: bool = False


def failure(run: Run, metric: str | None) -> str | None:
    """Returns how a run has gone wrong, in words that follow its name, or None if it has not."""
    if run.diverged_at is not None:
        return f"diverged at step {run.diverged_at:,}"
    if run.status == "damaged":
        return "is damaged"
    if run.status == "failed":
        return f"failed at step {run.global_step or 0:,}"
    if metric in run.metrics and not math.isfinite(run.metrics[metric].last):
        return f"diverged: its last {metric} is {run.last(metric)}"
    return None


def notes(row: Row, metric: str | None) -> list[str]:
    """Returns all that makes a row's mean less than the mean of its seeds' finished runs."""
    if not row.seeds:
        return []
    sentences = []
    for run in row.runs:
        if shortfall := _shortfall(run, metric):
            sentences.append(f"Seed {run.seed} {shortfall}.")
    if any(failure(run, metric) for run in row.runs):
        sentences.append("This row ranks after those in which no seed went wrong.")
    for seed in row.seeds:
        if seed.is_repeat:
            sentences.append(f"Seed {seed.runs[0].seed} ran again: {seed.label} does not count.")
    return sentences


def _shortfall(run: Run, metric: str | None) -> str | None:
    if text := failure(run, metric):
        return text
    if run.status != "finished":
        return f"is {run.status}, at step {run.global_step or 0:,}"
    if metric is not None and metric not in run.metrics:
        return f"has no {metric}"
    return None
