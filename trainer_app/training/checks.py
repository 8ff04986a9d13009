"""Refuses, before the first step, a module or a callback that cannot keep the guarantees."""

import inspect
from collections.abc import Callable

import pytorch_lightning as pl
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app.config.schema import Config, TrainerConfig
from trainer_app.data.steps import StepSource
from trainer_app.errors import Refused
from trainer_app.phrases import count
from trainer_app.training import instantiate, layers
from trainer_app.training.parallel.fsdp import units
from trainer_app.training.project import Project, has_global_loss
from trainer_app.training.seeding import Seeder


def check_module(project: Project, config: Config, seeder: Seeder) -> None:
    """Checks the module's methods."""
    module = project.module
    if has_global_loss(module) and not module.automatic_optimization:
        raise Refused(
            "the model has encode_step and loss_step, whose gradients manual optimization cannot "
            "compute.\nLeave automatic_optimization on."
        )
    has_one_half = hasattr(module, "encode_step") != hasattr(module, "loss_step")
    if has_one_half and not is_overridden("training_step", module):
        raise Refused(
            f"model._target_={config.model['_target_']} has only one of encode_step() and "
            "loss_step().\nAdd the other, or a training_step()."
        )
    project.require_method(config, "training_step")
    project.require_method(config, "configure_optimizers")
    if "dataloader_iter" in inspect.signature(project.module.training_step).parameters:
        raise Refused(
            "training_step takes dataloader_iter, so its batches cannot be weighted.\n"
            "Have it take a batch."
        )
    if config.test:
        _check_test(project, config, seeder)


def _check_test(project: Project, config: Config, seeder: Seeder) -> None:
    """Refuses now what would keep test=true from scoring the run once it has finished."""
    if not is_overridden("test_step", project.module):
        raise Refused(
            f"test=true, but model._target_={config.model['_target_']} has no test_step().\n"
            "Add one, or leave test=true out."
        )
    if project.has_data("test"):
        if not project.has_own_loaders:  # The user's own loader may need setup("test") first.
            instantiate.Datasets(config, seeder).test_dataloader()
        return
    if project.has_own_loaders:
        owner = type(project.data_owner).__name__
        raise Refused(
            f"test=true, but {owner} has no test_dataloader().\nAdd one, or leave test=true out."
        )
    raise Refused(
        "test=true, but data.test_dataset is not set.\n"
        "Give it as +data.test_dataset._target_=my.Dataset, or leave test=true out."
    )


def check_steps(steps: StepSource, module: pl.LightningModule, config: TrainerConfig) -> None:
    """Checks the config against the data and the batch, once those are known."""
    interval = config.val_check_interval
    if isinstance(interval, float) and interval < 1 and not steps.steps_per_epoch:
        raise Refused(
            f"trainer.val_check_interval={interval}, but an iterable's epoch has no length.\n"
            "Give steps."
        )
    if config.shards and config.shard_units != "auto":  # also on one rank, which shards nothing
        units.find_named(module, config.shard_units)
    batch = steps.batch
    if batch.fixed and batch.fixed != batch.world and config.sync_batchnorm:
        raise Refused(
            f"trainer.sync_batchnorm joins the microbatches of the {batch.world} ranks, so "
            f"data.microbatches_per_step={batch.fixed} would not be the same run on another layout."
            f"\nTurn it off, or use {batch.fixed} ranks."
        )
    counts_microbatches = batch.fixed or batch.size is None
    if counts_microbatches and batch.accumulation > 1 and not module.automatic_optimization:
        raise Refused(
            "the model uses manual optimization, so a rank can run only one microbatch in a step, "
            f"and this one has {batch.microbatches} for {count(batch.world, 'rank')}.\n"
            f"Use {batch.microbatches} ranks. For a new run, you may instead set "
            f"data.microbatches_per_step={batch.world} "
            "and leave trainer.accumulate_grad_batches at auto."
        )
    if batch.size is None and config.gradient_clip_val and not module.automatic_optimization:
        raise Refused(
            "the model uses manual optimization, so it must clip by itself.\n"
            "Leave out trainer.gradient_clip_val."
        )
    we_accumulate_or_clip = steps.batch.accumulation > 1 or config.gradient_clip_val
    if we_accumulate_or_clip and not module.automatic_optimization:
        raise Refused(
            "the model uses manual optimization, so it must accumulate and clip by itself.\n"
            "Leave out trainer.gradient_clip_val, and let each device take its share of "
            f"data.global_batch_size={steps.batch.size} at once, or use more devices."
        )


def warn_of_eval_mode(module: pl.LightningModule, warn: Callable[[str], None]) -> None:
    """Warns of dropout that is off because nobody has called `train()`. Lightning never does."""
    if names := layers.left_in_eval_mode(module):
        warn(
            f"a part of the model is trained in eval mode, so its dropout ({names[0]}) is off.\n"
            "Unless you mean that, call train() on it, as after from_pretrained or eval()."
        )
