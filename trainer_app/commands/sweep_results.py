"""What a sweep's jobs came to: the objective for the sweeper, the table, and the exit status."""

import math
from dataclasses import dataclass

from hydra.core.utils import JobReturn, JobStatus

from trainer_app.commands.job import Job
from trainer_app.errors import Failed
from trainer_app.protocol.messages import JobSubmitted, RunSummary
from trainer_app.protocol.outcome import Outcome

_DEFAULT_OBJECTIVE = "val/loss"
_WORST_OBJECTIVE = {"minimize": math.inf, "maximize": -math.inf}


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


def format_table(results: dict[str, JobResult]) -> str:
    """Returns a table with a row for each job, given at least one result by the job's name."""
    first_result = next(iter(results.values()))
    rows = [["job", "status", "step", first_result.objective_name]]
    for name, result in results.items():
        rows.append(_table_row(name, result))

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
