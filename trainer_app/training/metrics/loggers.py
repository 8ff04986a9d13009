"""A run's loggers: metrics.csv always, and W&B or TensorBoard where the config asks for one."""

import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, TensorBoardLogger

from trainer_app.errors import Refused
from trainer_app.protocol.rank import Rank
from trainer_app.runs.folder import RunFolder
from trainer_app.training.metrics.csv_logger import CsvLogger, Rows
from trainer_app.training.metrics.wandb_logger import Wandb


class Loggers:
    """Opens, feeds and closes the loggers of a `kind`, for a run that stands at `step`."""

    def __init__(self, rank: Rank, folder: RunFolder, kind: str, sweep: str | None, step: int):
        self.csv = CsvLogger(folder, rank.warn, is_only_logger=kind == "csv")
        self._other: Wandb | TensorBoardLogger | None = None
        self._problem: str | None = None
        if kind == "wandb":
            self._other = Wandb(rank, folder, sweep)
        elif kind == "tensorboard":
            self._other = _tensorboard(folder, step)

    @property
    def for_trainer(self) -> list[Logger]:
        """The loggers. The first is the module's `self.logger`."""
        if self._other is None:
            return [self.csv]
        return [self._other, self.csv]

    def begin(self, step: int, config: dict[str, Any], unwritten: Rows | None) -> None:
        """Starts to write. See `CsvLogger.begin` for `unwritten`."""
        self.csv.begin(step, unwritten)
        if isinstance(self._other, Wandb):
            self._other.log_hyperparams(config)

    def write(self, loggers: Iterable[Logger], row: dict[str, float], step: int) -> None:
        """Hands a row to the Trainer's loggers. A failure is kept for `problem`, and not raised."""
        for logger in loggers:
            try:
                logger.log_metrics(row, step)
            except OSError as error:
                self._problem = (
                    f"{type(logger).__name__} cannot write its log: {error}.\nMake room for it."
                )

    def problem(self) -> str | None:
        """Returns the message for a log that cannot be written. Only rank 0 can know."""
        return self.csv.problem or self._problem

    def close(self, failed: bool) -> None:
        """Ends the logs."""
        if isinstance(self._other, Wandb):
            self._other.close(failed)


class NoLogger(Logger):
    """The module's `self.logger` in `command=evaluate` and `command=predict`, which keep no log.

    It takes the calls that are meant for any logger or its `experiment`, and warns at the first.
    """

    name = ""
    version = ""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._folder = folder
        self.experiment = self
        self._warn = warn
        self._has_warned = False

    @property
    def save_dir(self) -> str:
        """The run folder."""
        return str(self._folder)

    log_dir = save_dir

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._drop

    def _drop(self, *args: Any, **kwargs: Any) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                "what is sent to self.logger is kept only in training.\n"
                "Use self.log for a score, and write anything else to a file."
            )

    log_metrics = log_hyperparams = _drop


def _tensorboard(folder: RunFolder, step: int) -> TensorBoardLogger:
    """Returns a logger that drops what an earlier start wrote after `step`."""
    if not importlib.util.find_spec("tensorboard"):
        raise Refused(
            'logger=tensorboard needs TensorBoard.\nInstall it: pip install ".[tensorboard]".'
        )
    return TensorBoardLogger(
        folder.path, name="tensorboard", version="", default_hp_metric=False, purge_step=step + 1
    )
