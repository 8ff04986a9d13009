"""The other side of the comparison: Lightning's own Trainer, loop and strategy, with no patch."""

import functools
import logging
import math
import warnings
from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.utilities import rank_zero_only

from trainer_app.compat.lightning_names import one_lightning
from trainer_app.config.schema import Config
from trainer_app.distributed.device import Device, device_for
from trainer_app.distributed.group import Group
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.training.accelerator import accelerator_for, precision_arguments
from trainer_app.training.checkpoint import pretrained
from trainer_app.training.checkpoint.read import read_file
from trainer_app.training.instantiate import instantiate
from trainer_app.training.project import Project
from trainer_app.training.seeding import Seeder
from trainer_app.verify import probes
from trainer_app.verify.stock import loaders
from trainer_app.verify.stock.observer import SideObserver
from trainer_app.verify.stock.same_seeds import SameSeeds
from trainer_app.verify.stock.trace import SideTask
from trainer_app.verify.trace import StepTrace

# Keys under `trainer` that Lightning is not given as they are.
_NOT_PASSED_ON = ("enable_checkpointing", "fast_dev_run", "plugins", "profiler")


def main(rank: Rank, task: SideTask) -> Outcome:
    """Trains for a few steps, and writes their trace."""
    config = rank.config
    rank.mark(Phase.STARTING, slow=True)
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    _silence_lightning()
    device = device_for(rank.place)
    device.make_current()
    if config.trainer.tf32:
        device.allow_tf32()

    with one_lightning():  # only a second name, without which the config's classes are refused
        seeder = Seeder(config.seed, device)
        project = Project.build(config, seeder)
        seeds = SameSeeds(project, seeder, config.seed, task)
        loaders.attach(project, config, task)
        prepare_weights = functools.partial(_prepare_weights, project.module, config, task)
        probes.watch_method(project.module, "configure_optimizers", prepare_weights)

        callbacks = [
            _Observer(rank, project, seeds, task),
            seeds,
            loaders.EpochSetter(),
            *(each for each in project.callbacks.values() if not probes.is_users_checkpoint(each)),
        ]
        trainer = _build_trainer(config, device, callbacks, task)
        try:
            trainer.fit(project.module, datamodule=project.datamodule)
        except Ended as ended:
            return ended.outcome
    return Outcome("finished")


def _build_trainer(
    config: Config, device: Device, callbacks: list[pl.Callback], task: SideTask
) -> pl.Trainer:
    """Returns the Trainer that the config's `trainer` keys describe, on one device."""
    max_steps, max_epochs = config.length
    devices: int | list[int] = 1
    if device.is_accelerator:
        devices = [device.torch_device.index]
    arguments: dict[str, Any] = {"num_sanity_val_steps": 0, "enable_model_summary": False}
    for name, value in config.trainer.extra.items():
        if name not in _NOT_PASSED_ON:
            arguments[name] = value

    # Where these two are whole numbers, we count steps and Lightning counts batches.
    interval = config.trainer.val_check_interval
    if isinstance(interval, int):
        interval *= task.accumulation
        arguments["check_val_every_n_epoch"] = None
    if isinstance(arguments.get("limit_train_batches"), int):
        arguments["limit_train_batches"] *= task.accumulation

    return pl.Trainer(
        accelerator=accelerator_for(device),
        strategy=SingleDeviceStrategy(device.torch_device),
        devices=devices,
        accumulate_grad_batches=task.accumulation,
        max_steps=max_steps or -1,
        max_epochs=max_epochs or -1,
        val_check_interval=interval,
        log_every_n_steps=config.trainer.log_every_n_steps,
        gradient_clip_val=config.trainer.gradient_clip_val,
        deterministic=config.trainer.deterministic or None,  # type: ignore[arg-type]
        callbacks=callbacks,
        logger=CSVLogger(task.train.folder),
        default_root_dir=task.train.folder,
        enable_checkpointing=False,
        enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
        enable_autolog_hparams=arguments.pop("enable_autolog_hparams", False),
        **_precision_and_plugins(config, device),
        **arguments,
    )


def _precision_and_plugins(config: Config, device: Device) -> dict[str, Any]:
    nodes = config.trainer.extra.get("plugins", [])
    plugins = [instantiate(node, "trainer.plugins") for node in nodes]
    plugins.append(LightningEnvironment())  # or Lightning would act on a launcher's variables
    return precision_arguments(config.trainer.precision, plugins, device)


class _OneProcess(Group):
    """A group of one rank that joins no process group, since stock Lightning has none."""

    def __init__(self) -> None:
        self.rank = 0
        self.world_size = 1


def _prepare_weights(module: pl.LightningModule, config: Config, task: SideTask) -> None:
    """Applies init_from and freeze, as a script would before it makes its optimizers."""
    if path := task.train.init_from:
        content = read_file(path, "init_from", config.trust_checkpoint, _OneProcess())
        pretrained.load_weights(module, content, path)
    pretrained.freeze(module, config.freeze)


def _silence_lightning() -> None:
    """Hides its banners, and all warnings: the runs before this one have shown the user's."""
    for name in "pytorch_lightning", "lightning_fabric":
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")


class _Observer(SideObserver):
    """Records Lightning's loop, in which a batch's hooks run for each batch of a step."""

    def _ends_step(self, trainer: pl.Trainer) -> bool:
        return len(self._current.batches) == self._task.accumulation or trainer.is_last_batch

    def _shares_of_loss(self, outputs: Any) -> list[float]:
        if isinstance(outputs, Mapping) and "loss" in outputs:
            return [float(outputs["loss"])]  # which Lightning has divided by the accumulation
        return []

    def _steps_per_epoch(self, trainer: pl.Trainer) -> int | None:
        if math.isinf(trainer.num_training_batches):
            return None
        return math.ceil(trainer.num_training_batches / self._task.accumulation)

    def _adjustments(self) -> list[str]:
        if loaders.epoch_setters(self._module.trainer):
            return ["set_epoch"]
        return []

    def _known_differences(self, trainer: pl.Trainer, step: StepTrace) -> dict[str, int | None]:
        if not self._module.automatic_optimization and trainer.global_step != step.step:
            return {"manual_steps": step.step + 1}
        return {}
