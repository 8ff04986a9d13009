"""The logger that writes metrics.csv, which every run has. Only rank 0 writes."""

import errno
from collections.abc import Callable, Mapping
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from trainer_app.data.steps import Position
from trainer_app.runs.files import display_path
from trainer_app.runs.folder import RunFolder
from trainer_app.runs.metrics import MetricsFile

Rows = dict[int, dict[str, float]]  # by step

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _NoExperiment:
    """Takes what a module sends to `logger.experiment`, such as images, and drops it."""

    def __init__(self, warn: Callable[[str], None], should_warn: bool) -> None:
        self._warn = warn
        self._should_warn = should_warn

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)

        def drop(*args: Any, **kwargs: Any) -> None:
            if self._should_warn:
                self._should_warn = False
                self._warn(
                    f"logger.experiment.{name}() does nothing with logger=csv.\n"
                    "Use logger=tensorboard or wandb."
                )

        return drop


class CsvLogger(Logger):
    """Appends to metrics.csv, and touches nothing until training begins.

    Lightning's own CSV logger deletes a file that is already there.
    """

    name = ""
    version = ""

    def __init__(self, folder: RunFolder, warn: Callable[[str], None], is_only_logger: bool):
        super().__init__()
        self.experiment = _NoExperiment(warn, should_warn=is_only_logger)
        self.problem: str | None = None  # why the file cannot be written
        self.unwritten: Rows = {}  # the rows since then, which the next checkpoint takes along
        self._folder = folder
        self._warn = warn
        self._file: MetricsFile | None = None
        self._position = Position()
        self._newest_step = 0
        self._newest_row: dict[str, float] = {}

    @property
    def save_dir(self) -> str:
        """The run folder."""
        return str(self._folder.path)

    log_dir = save_dir

    def follow(self, position: Position) -> None:
        """Takes the run's step from this position from now on."""
        self._position = position

    @rank_zero_only
    def begin(self, step: int, unwritten: Rows | None) -> None:
        """Opens the file at `step`, and writes what has been logged before.

        A run that is continued gives its checkpoint's `unwritten` rows. Those are written instead,
        since the file already has what the start hooks log.
        """
        self._file = MetricsFile(self._folder.metrics, step or None, self._warn)
        rows = unwritten
        if rows is None:
            rows = {step: self._newest_row}
        self._newest_step = 0
        self._newest_row = {}
        for row_step, row in rows.items():
            if row:
                self._add(row, row_step)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Adds values to the row of the run's present step.

        Lightning's callbacks log under the step before, which is kept. Any other `step` is not the
        run's, such as a count of epochs or of validation batches, and would displace other rows.
        """
        present = self._position.step
        if step != present - 1:
            step = present
        self._add(metrics, step)

    def _add(self, metrics: Mapping[str, float], step: int) -> None:
        """Adds values to the step's row. A failure is kept in `problem`, and not raised."""
        values = {name: _as_number(value) for name, value in metrics.items()}
        if self._file and step > self._newest_step:
            self._newest_step = step
            self._newest_row = {}
        self._newest_row.update(values)

        if self._file and not self.problem:
            try:
                self._file.add(step, values)
            except OSError as error:
                self.problem = self._explain(error)
        if self.problem:
            self.unwritten[self._newest_step] = self._newest_row

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since the run folder has config.yaml."""

    def _explain(self, error: OSError) -> str:
        path = display_path(self._folder.metrics)
        if isinstance(error, FileNotFoundError):
            return (
                f"{path} was moved or deleted while the run was writing to it.\n"
                "Put it back to keep its rows."
            )
        if error.errno in _DISK_IS_FULL:
            return f"cannot write {path}: {error.strerror}.\nFree some space."
        return f"cannot write {path}: {error.strerror}.\nMake it writable."


def _as_number(value: Any) -> float:
    """Returns an int as it is, so that it is written without a point, and all else as a float."""
    if type(value) is int:
        return value
    return float(value)
