"""Refuses, or names in the plan, what would not behave here as it does under stock Lightning.

docs/lightning.md lists all of it, and tests/conformance holds that page to what happens.
"""

import inspect

import pytorch_lightning as pl
from pytorch_lightning.callbacks import (
    BatchSizeFinder,
    DeviceStatsMonitor,
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateFinder,
    LearningRateMonitor,
    ProgressBar,
    StochasticWeightAveraging,
    Timer,
    WeightAveraging,
)
from pytorch_lightning.trainer.states import TrainerFn

from trainer_app.config.schema import Config
from trainer_app.data.sample_steps import SampleStepSource
from trainer_app.data.steps import Position, StepSource
from trainer_app.errors import Refused
from trainer_app.training import layers
from trainer_app.training.loop.schedule import Schedule
from trainer_app.training.step.executor import FinishedStep
from trainer_app.training.user_hooks import UserHooks

_EVALUATION_STEPS = {
    TrainerFn.FITTING: "validation_step",
    TrainerFn.VALIDATING: "validation_step",
    TrainerFn.TESTING: "test_step",
    TrainerFn.PREDICTING: "predict_step",
}
_IGNORES_THE_BATCH = (DeviceStatsMonitor, LearningRateMonitor, ProgressBar)
_IGNORES_A_LAST_VALIDATION = (EarlyStopping, ProgressBar, Timer, WeightAveraging)
_AFTER_VALIDATION = ("on_validation_epoch_end", "on_validation_end")
_MAY_GATHER = (
    "training_step",
    "validation_step",
    "on_train_epoch_end",
    "on_validation_batch_end",
    *_AFTER_VALIDATION,
)


def check_before_setup(callbacks: list[pl.Callback], module: pl.LightningModule) -> None:
    """Checks what would go wrong in a `setup` hook already, for any command."""
    function = module.trainer.state.fn
    assert function is not None
    for callback in callbacks:
        if isinstance(callback, BatchSizeFinder):
            raise Refused(
                "BatchSizeFinder would change the global batch.\n"
                "Remove it. With data.global_batch_size, a microbatch that fits is found for you."
            )
        if isinstance(callback, LearningRateFinder) and function == TrainerFn.FITTING:
            raise Refused(
                "LearningRateFinder would train and rewind inside the run.\n"
                "Remove it, and compare learning rates with a sweep: -m model.lr=1e-4,1e-3."
            )
    step = _EVALUATION_STEPS[function]
    method = getattr(module, step)
    if method is not None and "dataloader_iter" in inspect.signature(method).parameters:
        raise Refused(
            f"{step} takes dataloader_iter, so its samples cannot be counted.\n"
            "Have it take a batch."
        )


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
    lines = _describe_hooks(user_hooks, steps)
    if type(module).__module__.startswith("trainer_app."):
        return lines  # a recipe has no past under stock Lightning to differ from
    lines += _describe_accumulation(config, steps)
    if module.trainer.enable_validation:
        lines += _describe_validation(config, module.trainer, user_hooks, steps)
    if not module.automatic_optimization:
        lines.append("global_step and max_steps count calls of training_step, not of an optimizer")
    return lines


def _describe_hooks(user_hooks: UserHooks, steps: StepSource) -> list[str]:
    lines = []
    if steps.batch.world * steps.batch.accumulation > 1:
        if user_hooks.has("on_train_batch_start", ignoring=_IGNORES_THE_BATCH):
            lines.append(_gets_one_microbatch("on_train_batch_start"))
        if user_hooks.reads_step_output:
            lines.append(_gets_one_microbatch("on_train_batch_end"))
    if user_hooks.reads_metrics_in_microbatch:
        lines.append("callback_metrics gets a step's values only after its last backward pass")
    if steps.batch.world == 1 and "all_gather" in user_hooks.names_in(_MAY_GATHER):
        lines.append("self.all_gather adds a first dimension for the ranks, also on one process")

    read_by_loader = user_hooks.names_in(["train_dataloader"])
    set_too_late = sorted(user_hooks.attributes_set_in("on_fit_start") & read_by_loader)
    if set_too_late:
        lines.append(
            f"train_dataloader runs before on_fit_start, so set {', '.join(set_too_late)} in setup"
        )
    return lines


def _gets_one_microbatch(hook: str) -> str:
    return f"{hook} runs once per step, and gets only the first microbatch"


def _describe_accumulation(config: Config, steps: StepSource) -> list[str]:
    """Returns lines only for an accumulation that the user has set, as one does in Lightning."""
    if config.trainer.accumulate_grad_batches == "auto" or steps.batch.accumulation == 1:
        return []
    lines = ["batch_idx, intervals and logged values are by optimizer step, not by microbatch"]
    if not isinstance(steps, SampleStepSource):  # Whole batches weigh what they do in Lightning.
        return lines
    all_steps_are_full = bool(steps.length and steps.length % steps.batch.size == 0)
    if not all_steps_are_full and not steps.source.drop_last:
        lines.append("a short last step takes its true mean, and is not scaled down")
    return lines


def _describe_validation(
    config: Config, trainer: pl.Trainer, user_hooks: UserHooks, steps: StepSource
) -> list[str]:
    lines = []
    interval = config.trainer.val_check_interval
    # Lightning counts on only with check_val_every_n_epoch=None, and refuses a longer interval.
    restarts_in_stock = config.trainer.extra.get("check_val_every_n_epoch", 1) is not None
    if isinstance(interval, int) and restarts_in_stock:
        per_epoch = steps.steps_per_epoch
        if per_epoch is None or (interval < per_epoch and per_epoch % interval != 0):
            lines.append("val_check_interval counts on across epochs, and does not start again")

    has_hooks = any(user_hooks.has(hook, _IGNORES_A_LAST_VALIDATION) for hook in _AFTER_VALIDATION)
    if has_hooks and _ends_between_validations(config, trainer, steps):
        lines.append("the final weights are validated too, so validation hooks run once more")
    return lines


def _ends_between_validations(config: Config, trainer: pl.Trainer, steps: StepSource) -> bool:
    """Returns whether no validation is due after the last step, if all epochs are like this one."""
    per_epoch = steps.steps_per_epoch
    total = Schedule(config, Position()).total_steps(per_epoch)
    if total is None or config.trainer.extra.get("fast_dev_run"):
        return False
    epoch, batch_idx = divmod(total - 1, per_epoch or total)
    last_step = FinishedStep(samples=0, batch_idx=batch_idx, ends_epoch=batch_idx + 1 == per_epoch)
    at_the_end = Schedule(config, Position(step=total))
    every_n_epochs = trainer.check_val_every_n_epoch
    return not at_the_end.validation_is_due(last_step, epoch, every_n_epochs, per_epoch)
