"""A run's loggers: metrics.csv always, and those that the config asks for."""

import importlib.util
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import (
    CSVLogger,
    Logger,
    MLFlowLogger,
    TensorBoardLogger,
    WandbLogger,
)
from pytorch_lightning.utilities import rank_zero_only

from trainer_app.config.schema import LoggerConfig
from trainer_app.errors import Refused
from trainer_app.protocol.rank import Rank
from trainer_app.runs.folder import RunFolder
from trainer_app.training.instantiate import instantiate_as
from trainer_app.training.metrics.csv_logger import CsvLogger, Rows
from trainer_app.training.metrics.wandb_logger import Wandb


class Loggers:
    """Opens, feeds and closes the loggers of a run that stands at `step`.

    Without `settings`, there is only metrics.csv.
    """

    def __init__(
        self,
        rank: Rank,
        folder: RunFolder,
        settings: LoggerConfig | None,
        sweep: str | None,
        step: int,
    ) -> None:
        self._warn = rank.warn
        self._problem: str | None = None
        self._others: list[Logger] = []
        self._from_nodes: list[Logger] = []
        if settings is not None:
            # These come first, so that a refusal of one leaves no W&B run behind.
            self._from_nodes = [_build(node, key, folder) for key, node in settings.nodes.items()]
            for kind in dict.fromkeys(settings.kind):
                if kind == "wandb":
                    self._others.append(Wandb(rank, folder, sweep))
                elif kind == "tensorboard":
                    self._others.append(_tensorboard(folder, step))
            self._others += self._from_nodes
        self.csv = CsvLogger(folder, rank.warn, is_only_logger=not self._others)

    @property
    def for_trainer(self) -> list[Logger]:
        """The loggers. The first is the module's `self.logger`."""
        return [*self._others, self.csv]

    def begin(self, step: int, config: dict[str, Any], unwritten: Rows | None) -> None:
        """Starts to write. See `CsvLogger.begin` for `unwritten`."""
        self.csv.begin(step, unwritten)
        for logger in self._others:
            if isinstance(logger, Wandb):
                logger.log_hyperparams(config)
        for logger in self._from_nodes:
            try:
                logger.log_hyperparams(config)
            except Exception as error:  # MLflow, for one, refuses other values for a continued run
                self._warn(f"{type(logger).__name__} did not take the config: {error}")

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
        for logger in self._others:
            if isinstance(logger, Wandb):
                logger.close(failed)
            elif logger in self._from_nodes:
                _close(logger, failed)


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


def _build(node: dict[str, Any], key: str, folder: RunFolder) -> Logger:
    """Builds a logger from its node, on every rank as in stock Lightning."""
    hint = "Give a subclass of Lightning's Logger."
    try:
        logger = instantiate_as(Logger, node, key, hint)  # type: ignore[type-abstract]
    except ModuleNotFoundError as error:  # Lightning's loggers look for their packages only now
        raise Refused(f"{key} needs a package: {error}\nInstall it.") from None
    if isinstance(logger, CSVLogger) and Path(logger.log_dir).resolve() == folder.path.resolve():
        raise Refused(
            f"{key} would replace the run's own metrics.csv.\nGive it a folder: +{key}.name=csv."
        )
    return logger


@rank_zero_only
def _close(logger: Logger, failed: bool) -> None:
    """Ends a logger's run. Lightning would call a stop a failure, and leave W&B open."""
    with suppress(Exception):
        if isinstance(logger, WandbLogger):
            logger.experiment.finish(exit_code=int(failed))
        elif isinstance(logger, MLFlowLogger) and not failed:
            logger.finalize("success")
