"""metrics.csv, W&B and TensorBoard. Only rank 0 writes."""

import errno
import importlib.util
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger
from pytorch_lightning.utilities import rank_zero_only

from trainer_app.errors import Refused
from trainer_app.protocol.rank import Rank
from trainer_app.runs.files import shown
from trainer_app.runs.folder import RunFolder
from trainer_app.runs.metrics import MetricsFile

_WANDB_PATIENCE = 30  # seconds
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Nowhere:
    """Takes what a module sends to `logger.experiment`, such as images, for which a CSV file has no place."""

    def __init__(self, warn: Callable[[str], None] | None) -> None:
        self._warn = warn

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)

        def drop(*args: Any, **kwargs: Any) -> None:
            warn, self._warn = self._warn, None
            if warn:
                warn(
                    f"logger.experiment.{name}() does nothing with logger=csv.\nUse logger=tensorboard or wandb."
                )

        return drop


class CsvLogger(Logger):
    """Lightning's own deletes an existing file. This one touches nothing until training begins."""

    name = ""
    version = ""

    def __init__(
        self, folder: RunFolder, warn: Callable[[str], None], is_only_logger: bool
    ) -> None:
        super().__init__()
        self.experiment = _Nowhere(warn if is_only_logger else None)
        self.folder, self._warn = folder, warn
        self.trouble: str | None = None  # why the file cannot be written
        self.unwritten: dict[
            int, dict[str, float]
        ] = {}  # the rows since then, which the next checkpoint takes along
        self._file: MetricsFile | None = None
        self._step = 0
        self._row: dict[str, float] = {}  # the newest

    @property
    def save_dir(self) -> str:
        return str(self.folder.path)

    log_dir = save_dir

    @rank_zero_only
    def begin(self, step: int, unwritten: dict[int, dict[str, float]] | None) -> None:
        """Opens the file. A resume gives its checkpoint's `unwritten`: what its start hooks logged is there already."""
        self._file = MetricsFile(self.folder.metrics, step or None, self._warn)
        rows = {step: self._row} if unwritten is None else unwritten
        self._step, self._row = 0, {}
        for number, row in rows.items():
            if row:
                self.log_metrics(row, number)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {
            name: value if type(value) is int else float(value) for name, value in metrics.items()
        }
        if self._file and step and step > self._step:
            self._step, self._row = step, {}
        self._row.update(values)
        if self._file and not self.trouble:
            try:
                self._file.add(step or 0, values)
            except OSError as error:
                self.trouble = self._explain(error)
        if self.trouble:
            self.unwritten[self._step] = self._row

    def _explain(self, error: OSError) -> str:
        path = shown(self.folder.metrics)
        if isinstance(error, FileNotFoundError):
            return f"{path} was moved or deleted while the run was writing to it.\nPut it back to keep its rows."
        fix = "Free some space." if error.errno in _NO_ROOM else "Make it writable."
        return f"cannot write {path}: {error.strerror}.\n{fix}"

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        pass


class Wandb(WandbLogger):
    """One W&B run per run folder. Whatever goes wrong with it, training goes on."""

    def __init__(self, rank: Rank, folder: RunFolder, group: str | None) -> None:
        self.warn: Callable[[str], None] = rank.warn
        self._failed = False
        run = _start_wandb(rank, folder, group) if rank.place.rank == 0 else None
        super().__init__(save_dir=folder.path, experiment=run)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        try:
            super().log_metrics(metrics, step)
        except Exception as error:
            if not self._failed:
                self.warn(
                    f"W&B failed ({error}). Training goes on, and metrics.csv has every value."
                )
            self._failed = True

    @rank_zero_only
    def close(self, failed: bool) -> None:
        with suppress(Exception):
            self.experiment.finish(exit_code=int(failed))


def _start_wandb(rank: Rank, folder: RunFolder, group: str | None) -> Any:
    import wandb

    config = rank.config.logger
    mode, why = config.mode or os.environ.get("WANDB_MODE", "online"), ""
    if mode == "online" and not _has_key(wandb):
        mode, why = "offline", "W&B has no API key"

    def start(mode: Any) -> Any:
        # The command line may hold what a user typed as a secret; the config says all that it does.
        settings = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=_WANDB_PATIENCE,
            finish_timeout=_WANDB_PATIENCE,
            x_disable_meta=True,
        )
        return wandb.init(
            id=folder.identity(),
            resume="allow" if mode == "online" else None,
            name=folder.path.name if group else rank.config.name,
            group=group,
            project=config.project,
            entity=config.entity,
            tags=config.tags,
            dir=folder.path,
            mode=mode,
            settings=settings,
        )

    try:
        run = start(mode)
    except wandb.errors.UsageError as error:
        raise Refused(f"W&B refuses its settings: {error}\nCorrect the logger keys.") from None
    except Exception as error:
        mode, why = "offline", f"W&B cannot be reached ({str(error).partition(chr(10))[0]})"
        wandb.teardown()
        run = start(mode)
    if mode == "offline":
        text = f"{why + ', so it' if why else 'W&B'} logs offline. To upload: wandb sync {folder.path}/wandb/offline-run-*"
        (rank.warn if why else rank.show)(text)
    # W&B drops a row whose own step goes back, as it does after a crash. Ours is a metric, and the x axis.
    run.define_metric("*", step_metric="trainer/global_step")
    return run


def _has_key(wandb: Any) -> bool:
    import netrc
    from urllib.parse import urlsplit

    if any(os.environ.get(name) for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")):
        return True
    with suppress(OSError, netrc.NetrcParseError):
        return (
            urlsplit(wandb.setup().settings.base_url).netloc
            in netrc.netrc(os.environ.get("NETRC")).hosts
        )
    return False


class Loggers:
    def __init__(self, rank: Rank, folder: RunFolder, group: str | None, step: int) -> None:
        self.csv = CsvLogger(folder, rank.warn, is_only_logger=rank.config.logger.kind == "csv")
        self.other: Wandb | TensorBoardLogger | None = None
        if rank.config.logger.kind == "wandb":
            self.other = Wandb(rank, folder, group)
        elif rank.config.logger.kind == "tensorboard":
            if not importlib.util.find_spec("tensorboard"):
                raise Refused(
                    'logger=tensorboard needs TensorBoard.\nInstall it: pip install ".[tensorboard]".'
                )
            self.other = TensorBoardLogger(
                folder.path, "tensorboard", "", default_hp_metric=False, purge_step=step + 1
            )

    @property
    def all(self) -> list[Logger]:
        """The first is a module's `self.logger`."""
        return [self.csv] if self.other is None else [self.other, self.csv]

    def begin(
        self, step: int, described: dict[str, Any], unwritten: dict[int, dict[str, float]] | None
    ) -> None:
        self.csv.begin(step, unwritten)
        if isinstance(self.other, Wandb):
            self.other.log_hyperparams(described)

    def close(self, failed: bool) -> None:
        if isinstance(self.other, Wandb):
            self.other.close(failed)
