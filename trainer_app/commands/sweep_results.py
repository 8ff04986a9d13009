"""What a sweep's jobs came to: the objective for the sweeper, the table, and the exit status."""

import math
from collections import defaultdict
from dataclasses import dataclass

from hydra.core.utils import JobReturn, JobStatus

from trainer_app.commands.job import Job, key_of
from trainer_app.errors import Failed
from trainer_app.protocol.messages import JobSubmitted, RunSummary
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs import naming, scores

_DEFAULT_OBJECTIVE = "val/loss"
_WORST_OBJECTIVE = {"minimize": math.inf, "maximize": -math.inf}
_MODES = {"minimize": "min", "maximize": "max"}


@dataclass(frozen=True)
class JobResult:
    """One job of a sweep, and how it ended."""

    job: Job
    outcome: Outcome

    @property
    def objective_name(self) -> str:
        """The metric that the job returns to a sweeper."""
        return self.job.config.objective or _DEFAULT_OBJECTIVE

    @property
    def objective(self) -> float | None:
        """The value of that metric, or None if the job failed or has no value for it."""
        if self.outcome.error:
            return None
        return self.outcome.metrics.get(self.objective_name)

    @property
    def has_diverged(self) -> bool:
        """Whether the job's loss or its objective became NaN or infinite."""
        if scores.diverged_at(self.outcome.error) is not None:
            return True
        value = self.outcome.metrics.get(self.objective_name, 0.0)
        return value is None or not math.isfinite(value)

    @property
    def was_refused(self) -> bool:
        """Whether the job was refused, and so never ran."""
        return self.outcome.status == "refused"


def job_return(result: JobResult, overrides: list[str], direction: object) -> JobReturn:
    """Returns what Hydra's sweeper is told of a job.

    A sweeper ends at the first job that is marked as failed. So one that has a `direction`, such
    as Optuna, gets the worst possible value for a job that failed, diverged or was only planned.
    """
    value: float | Failed | None = result.objective
    status = JobStatus.COMPLETED
    if value is None:
        worst_value = _WORST_OBJECTIVE.get(str(direction))
        if worst_value is not None and not _never_logs_objective(result):
            value = worst_value
        else:
            status = JobStatus.FAILED
            value = Failed(result.outcome.error or _not_logged_message(result))
    returned = JobReturn(overrides=overrides, status=status)
    returned.return_value = value
    return returned


def exit_status(results: list[JobResult]) -> int:
    """Returns 0 if no job had an error, 2 if all were refused, and otherwise 1."""
    if not any(result.outcome.error for result in results):
        return 0
    if all(result.was_refused for result in results):
        return 2
    return 1


def format_table(results: dict[str, JobResult], direction: object = None) -> str:
    """Returns a table with a row for each job, given at least one result by the job's name.

    If some jobs differ only in their seed, a second table ranks their means, and the jobs are
    listed in its order.

    Args:
        results: The jobs' results.
        direction: The sweeper's "minimize" or "maximize", if it has one.
    """
    first_result = next(iter(results.values()))
    groups = _group_by_seed(results)
    has_means = any(len(group.results) > 1 for group in groups)
    if not has_means or not any(group.score for group in groups):
        return _format_jobs(results)

    mode = _mode(first_result, direction)
    groups.sort(key=lambda group: group.rank(mode))
    ranked = {name: result for group in groups for name, result in group.results.items()}
    title = (
        f"Ranked by the mean over seeds of the last {first_result.objective_name} "
        f"({scores.direction(mode)})."
    )
    if any(group.has_failure for group in groups):
        title += "\nRows in which a seed failed or diverged come last."
    return f"{_format_jobs(ranked)}\n\n{title}\n{_format_means(groups)}"


@dataclass(frozen=True)
class _SeedGroup:
    """Jobs that differ only in their seed, by name."""

    results: dict[str, JobResult]

    @property
    def score(self) -> scores.Spread | None:
        """The mean objective of the jobs that have a finite one."""
        values = [result.objective for result in self.results.values()]
        finite = [value for value in values if value is not None and math.isfinite(value)]
        return scores.spread(finite)

    @property
    def has_failure(self) -> bool:
        """Whether a job failed or diverged, so that the mean of the rest flatters their config."""
        return any(result.outcome.error or result.has_diverged for result in self.results.values())

    def rank(self, mode: str) -> tuple[bool, bool, float]:
        """Returns what sorts the best group first."""
        return self.score is None, self.has_failure, scores.rank_key(self.score, mode)


def _group_by_seed(results: dict[str, JobResult]) -> list[_SeedGroup]:
    """Groups jobs by their other overrides, in which a `${seed}` is still unresolved."""
    groups: dict[tuple[str, ...], dict[str, JobResult]] = defaultdict(dict)
    for name, result in results.items():
        others = tuple(argument for argument in result.job.arguments if key_of(argument) != "seed")
        groups[others][name] = result
    return [_SeedGroup(group) for group in groups.values()]


def _mode(result: JobResult, direction: object) -> str:
    """Returns whether the best objective is the "min" or the "max"."""
    if str(direction) in _MODES:
        return _MODES[str(direction)]
    checkpoint = result.job.config.checkpoint
    if checkpoint.monitor == result.objective_name:
        return checkpoint.mode
    return scores.guess_mode(result.objective_name)


def _format_jobs(results: dict[str, JobResult]) -> str:
    first_result = next(iter(results.values()))
    rows = [["job", "status", "step", first_result.objective_name]]
    for name, result in results.items():
        rows.append(_table_row(name, result))
    return _align(rows)


def _format_means(groups: list[_SeedGroup]) -> str:
    rows = [["#", "jobs", "mean", "std", "seeds", ""]]
    for place, group in enumerate(groups, start=1):
        score = group.score or scores.Spread(math.nan, None, 0)
        mean = "-"
        if score.count:
            mean = f"{score.mean:.6g}"
        std = "-"
        if score.std is not None:
            std = f"{score.std:.3g}"
        count = str(score.count)
        if score.count < len(group.results):
            count += f" of {len(group.results)}"
        notes = "; ".join(filter(None, map(_note, group.results.values())))
        rows.append([str(place), naming.pattern(list(group.results)), mean, std, count, notes])
    return _align(rows)


def _note(result: JobResult) -> str | None:
    """Returns why a job does not add a finished run's objective to the mean, if it does not."""
    seed = f"seed {result.job.config.seed}"
    if result.has_diverged:
        return f"{seed} diverged"
    if result.outcome.error:
        return f"{seed} failed"
    if result.outcome.status == "stopped":
        return f"{seed} stopped early"
    if result.objective is None:
        return f"{seed} has no {result.objective_name}"
    return None


def _align(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _table_row(name: str, result: JobResult) -> list[str]:
    outcome = result.outcome
    status: str = outcome.status
    if isinstance(outcome.result, JobSubmitted):
        status = "submitted"
    step = "-"
    if isinstance(outcome.result, RunSummary):
        step = str(outcome.result.step)
    objective = "-"
    if result.objective is not None:
        objective = f"{result.objective:.6g}"
    return [name, status, step, objective]


def _never_logs_objective(result: JobResult) -> bool:
    """Returns whether a job ran well without the objective, as every later job would."""
    if result.outcome.error or result.job.config.command == "plan":
        return False
    return result.objective_name not in result.outcome.metrics


def _not_logged_message(result: JobResult) -> str:
    if result.outcome.metrics:
        fix = f"Name one that is: {', '.join(result.outcome.metrics)}."
    else:
        fix = "Log it in the model."
    return f"objective={result.objective_name} is not logged.\n{fix}"
