"""Refuses, or names in the plan, what would not behave here as it does under stock Lightning."""

import pytorch_lightning as pl
from pytorch_lightning.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging

from trainer_app.config.schema import Config
from trainer_app.data.steps import StepSource
from trainer_app.errors import Refused
from trainer_app.training import layers
from trainer_app.training.user_hooks import UserHooks


def check_callbacks(callbacks: list[pl.Callback], module: pl.LightningModule) -> None:
    """Checks the callbacks, with those that the module configures."""
    for callback in callbacks:
        if isinstance(callback, GradientAccumulationScheduler):
            raise Refused(
                "GradientAccumulationScheduler would change the global batch.\n"
                "Remove that callback."
            )
        if isinstance(callback, StochasticWeightAveraging) and layers.batch_norms(module):
            raise Refused(
                "StochasticWeightAveraging adds an epoch of one step for BatchNorm, "
                "which is not supported.\nUse Lightning's WeightAveraging callback."
            )


def describe(
    config: Config, module: pl.LightningModule, user_hooks: UserHooks, steps: StepSource
) -> list[str]:
    """Returns a line for the plan on each hook, callback or setting that works differently here."""
    lines = []
    if steps.batch.accumulation > 1 and user_hooks.reads_step_output:
        lines.append("on_train_batch_end runs once per step, and gets only the first microbatch")
    return lines
