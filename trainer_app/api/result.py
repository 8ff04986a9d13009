"""What `trainer_app.run` returns, and what it raises."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Result:
    """How a call of `trainer_app.run` ended.

    Attributes:
        status: "stopped" after a signal or `trainer.max_time`, and "submitted" for a Slurm job
            that is not waited for.
        run_dir: The run's folder. None for a command that has none, such as command=plan.
        global_step: The optimizer steps that the run has taken, over all of its starts.
        metrics: The latest value of all that was logged, or the scores of command=evaluate.
        checkpoint: The newest checkpoint in `run_dir`, if it has one.
    """

    status: Literal["finished", "stopped", "submitted"]
    run_dir: Path | None
    global_step: int
    metrics: dict[str, float]
    checkpoint: Path | None


class RunError(Exception):
    """A run was refused or has failed. The text is the command line's message.

    Attributes:
        exit_status: 2 if the input was refused, and 1 if the job failed.
        run_dir: The run's folder, if it has one.
    """

    def __init__(self, message: str, exit_status: int = 1, run_dir: Path | None = None) -> None:
        super().__init__(message)
        self.exit_status = exit_status
        self.run_dir = run_dir
