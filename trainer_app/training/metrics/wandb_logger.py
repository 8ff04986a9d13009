"""Logs to Weights & Biases: one W&B run per run folder, however often that is continued."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pytorch_lightning.loggers import WandbLogger
from pytorch_lightning.utilities import rank_zero_only

from trainer_app.compat.wandb import has_credentials
from trainer_app.errors import Refused
from trainer_app.protocol.rank import Rank
from trainer_app.runs.folder import RunFolder

_TIMEOUT = 30  # seconds, for starting and for finishing


class Wandb(WandbLogger):
    """Lightning's W&B logger, except that training goes on whatever goes wrong with W&B."""

    def __init__(self, rank: Rank, folder: RunFolder, sweep: str | None) -> None:
        self._warn = rank.warn
        self._has_failed = False
        run = None
        if rank.place.rank == 0:
            run = _start_run(rank, folder, sweep)
        super().__init__(save_dir=folder.path, experiment=run)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Logs a row. The first failure gives a warning."""
        try:
            super().log_metrics(metrics, step)
        except Exception as error:
            if not self._has_failed:
                self._warn(
                    f"W&B failed ({error}). Training goes on, and metrics.csv has every value."
                )
            self._has_failed = True

    @rank_zero_only
    def close(self, failed: bool) -> None:
        """Finishes the W&B run."""
        with suppress(Exception):
            self.experiment.finish(exit_code=int(failed))


def _start_run(rank: Rank, folder: RunFolder, sweep: str | None) -> Any:
    """Starts the W&B run. It is offline if there is no API key, or no connection."""
    import wandb

    mode = rank.config.logger.mode or os.environ.get("WANDB_MODE", "online")
    why_offline = None
    try:
        if mode == "online" and not has_credentials():
            mode = "offline"
            why_offline = "W&B has no API key"
        run = _init(rank, folder, sweep, mode)
    except wandb.errors.UsageError as error:
        raise Refused(f"W&B refuses its settings: {error}\nCorrect the logger keys.") from None
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        mode = "offline"
        why_offline = f"W&B cannot be reached ({first_line})"
        if wandb.run is None:  # else it is the Python caller's own, which would end too
            wandb.teardown()
        run = _init(rank, folder, sweep, mode)

    upload = f"To upload: wandb sync {folder.path}/wandb/offline-run-*"
    if why_offline:
        rank.warn(f"{why_offline}, so it logs offline. {upload}")
    elif mode == "offline":
        rank.show(f"W&B logs offline. {upload}")
    # W&B drops a row whose own step goes back, as it does after a crash. So our step is logged as
    # a metric, and made the x axis.
    run.define_metric("*", step_metric="trainer/global_step")
    return run


def _init(rank: Rank, folder: RunFolder, sweep: str | None, mode: Any) -> Any:
    import wandb

    config = rank.config.logger
    settings = wandb.Settings(
        silent=True,
        console="off",
        init_timeout=_TIMEOUT,
        finish_timeout=_TIMEOUT,
        x_disable_meta=True,  # it would upload the command line, which may hold a secret
    )
    return wandb.init(
        id=folder.identity(),
        resume="allow" if mode == "online" else None,
        name=folder.path.name if sweep else rank.config.name,
        group=sweep,
        project=config.project,
        entity=config.entity,
        tags=config.tags,
        dir=folder.path,
        mode=mode,
        reinit="create_new" if wandb.run else "default",  # a Python caller may have its own
        settings=settings,
    )
