"""Refuses, before the first step, a module or a callback that cannot keep the guarantees."""

import inspect

import pytorch_lightning as pl

from trainer_app.config.schema import Config, TrainerConfig
from trainer_app.data.steps import StepSource
from trainer_app.errors import Refused
from trainer_app.training.project import Project


def check_module(project: Project, config: Config) -> None:
    """Checks the module's methods."""
    project.require_method(config, "training_step")
    project.require_method(config, "configure_optimizers")
    if "dataloader_iter" in inspect.signature(project.module.training_step).parameters:
        raise Refused(
            "training_step takes dataloader_iter, so its batches cannot be weighted.\n"
            "Have it take a batch."
        )


def check_steps(steps: StepSource, module: pl.LightningModule, config: TrainerConfig) -> None:
    """Checks the config against the data and the batch, once those are known."""
    interval = config.val_check_interval
    if isinstance(interval, float) and interval < 1 and not steps.steps_per_epoch:
        raise Refused(
            f"trainer.val_check_interval={interval}, but an iterable's epoch has no length.\n"
            "Give steps."
        )
    we_accumulate_or_clip = steps.batch.accumulation > 1 or config.gradient_clip_val
    if we_accumulate_or_clip and not module.automatic_optimization:
        raise Refused(
            "the model uses manual optimization, so it must accumulate and clip by itself.\n"
            "Leave out trainer.gradient_clip_val, and let each device take its share of "
            f"data.global_batch_size={steps.batch.size} at once, or use more devices."
        )
