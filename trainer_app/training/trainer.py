"""Builds the Lightning Trainer from the config's `trainer` keys."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import CheckpointIO, ClusterEnvironment

from trainer_app.compat.lightning_patches import (
    log_replaced,
    signals_left_alone,
    spike_detection_loadable,
)
from trainer_app.config.schema import Config, TrainerConfig
from trainer_app.errors import Refused
from trainer_app.training.accelerator import accelerator_for, precision_arguments
from trainer_app.training.checkpoint.save import CheckpointCallback
from trainer_app.training.instantiate import instantiate
from trainer_app.training.metrics.loggers import NoLogger
from trainer_app.training.profiling import build_profiler
from trainer_app.training.session import Session
from trainer_app.training.strategy import RankStrategy

# Keys that we apply ourselves, as we do the limits of evaluation, and do not pass on as they are.
_APPLIED_BY_US = ("fast_dev_run", "overfit_batches", "enable_checkpointing", "plugins", "profiler")


def build_trainer(
    session: Session,
    strategy: RankStrategy,
    folder: Path,
    callbacks: Sequence[pl.Callback],
    loggers: Sequence[Logger] = (),
) -> pl.Trainer:
    """Returns a Trainer with the user's `callbacks`, whose `self.log` goes to our collector."""
    rank = session.rank
    config = rank.config.trainer
    device = session.group.device
    max_steps, max_epochs = rank.config.length

    has_several_ranks = session.group.world_size > 1
    if config.sync_batchnorm and has_several_ranks and not device.is_accelerator:
        rank.warn("trainer.sync_batchnorm works on GPUs only. Here, BatchNorm sees one microbatch.")
    devices: int | list[int] = rank.place.devices
    if device.is_accelerator:
        devices = [device.torch_device.index]

    trainer = pl.Trainer(
        accelerator=accelerator_for(device),
        devices=devices,
        num_nodes=rank.place.nodes,
        strategy=strategy,
        profiler=build_profiler(rank, folder),
        logger=list(loggers) or NoLogger(folder, rank.warn),
        callbacks=list(callbacks),
        max_steps=max_steps or -1,
        max_epochs=max_epochs or -1,
        log_every_n_steps=config.log_every_n_steps,
        gradient_clip_val=config.gradient_clip_val,
        sync_batchnorm=config.sync_batchnorm and has_several_ranks and device.is_accelerator,
        deterministic=config.deterministic or None,  # type: ignore[arg-type]
        # With True and none of the user's, Lightning would add a callback of its own.
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
        enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
        use_distributed_sampler=False,
        default_root_dir=folder,
        **precision_arguments(config.precision, _plugins(config), device),
        **_other_arguments(rank.config),
    )
    # For hooks to read. As an argument, it would also replace the loggers and limit each rank.
    trainer.fast_dev_run = config.extra.get("fast_dev_run", False)  # type: ignore[attr-defined]
    session.metrics.send_warnings_to(rank.warn)
    session.patches.enter_context(signals_left_alone(trainer))
    session.patches.enter_context(log_replaced(session.metrics.log))
    session.patches.enter_context(spike_detection_loadable())
    return trainer


def add_callbacks(trainer: pl.Trainer, ours: Sequence[pl.Callback]) -> None:
    """Adds callbacks ahead of the user's. As in Lightning, those for checkpoints come last."""
    callbacks = [*ours, *trainer.callbacks]  # type: ignore[attr-defined]
    callbacks.sort(key=lambda callback: isinstance(callback, Checkpoint))
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def prefer_users_checkpoint_callback(trainer: pl.Trainer) -> None:
    """Makes `trainer.checkpoint_callback` the user's ModelCheckpoint, if there is one.

    Call it after the `setup` hooks, in which ours must come first.
    """
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if any(isinstance(each, ModelCheckpoint) for each in callbacks):
        callbacks.sort(key=lambda each: isinstance(each, CheckpointCallback))


def _plugins(config: TrainerConfig) -> list[Any]:
    plugins = [instantiate(node, "trainer.plugins") for node in config.extra.get("plugins", [])]
    for plugin in plugins:
        if isinstance(plugin, CheckpointIO | ClusterEnvironment):
            raise Refused(
                f"trainer.plugins has a {type(plugin).__name__}, "
                "but saving and starting the ranks are done for you.\nRemove that plugin."
            )
    return plugins


def _other_arguments(config: Config) -> dict[str, Any]:
    """Returns the arguments on validation, and those that the user adds with +trainer.NAME."""
    extra = config.trainer.extra
    interval = config.trainer.val_check_interval
    validates_by_steps = isinstance(interval, int)
    arguments: dict[str, Any] = {
        "num_sanity_val_steps": 0,
        "inference_mode": False,  # as in fit, and as Lightning has it anyway without GPUs
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
        "check_val_every_n_epoch": None if validates_by_steps else 1,
    }
    for name, value in extra.items():
        if name not in _APPLIED_BY_US and not name.startswith("limit_"):
            arguments[name] = value
    if validates_by_steps or arguments["check_val_every_n_epoch"] is not None:
        arguments["val_check_interval"] = interval
    if extra.get("limit_val_batches") == 0 and config.command != "evaluate":
        arguments["limit_val_batches"] = 0
    arguments["limit_train_batches"] = extra.get("limit_train_batches")  # for hooks to read
    if extra.get("fast_dev_run"):
        arguments.update(num_sanity_val_steps=0, val_check_interval=1.0, check_val_every_n_epoch=1)
    return arguments
