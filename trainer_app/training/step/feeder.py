"""Hands the executor one microbatch after another: loaded, seeded and on the device."""

from functools import cached_property
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app.compat.lightning_loop import batch_to_device
from trainer_app.data.copying import copy_arrays
from trainer_app.data.generators import HeldGenerators
from trainer_app.data.loading import Microbatch
from trainer_app.data.steps import Position, Step
from trainer_app.distributed.group import Group
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.seeding import Seeder
from trainer_app.training.step.monitor import StepMonitor
from trainer_app.training.user_hooks import UserHooks

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_NO_MICROBATCH = -1


class MicrobatchFeeder:
    """Serves this rank's microbatches of the current step, by their index.

    It keeps them on the host until the step ends, because LBFGS goes through them several times.

    With `is_repeatable`, what a microbatch's forward pass draws depends on the step and on the
    microbatch's number alone. The hooks that come before it then draw under seeds of their own.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        group: Group,
        position: Position,
        seeder: Seeder,
        metrics: MetricCollector,
        monitor: StepMonitor,
        user_hooks: UserHooks,
        is_repeatable: bool,
    ) -> None:
        self._trainer = trainer
        self._group = group
        self._position = position
        self._seeder = seeder
        self._metrics = metrics
        self._monitor = monitor
        self._user_hooks = user_hooks
        self._is_repeatable = is_repeatable
        self._step = Step(samples=0, microbatch_count=0, microbatches=iter(()), is_last=False)
        self._on_host: list[Microbatch] = []
        self._first_on_device = Microbatch(None, ())
        self._current_index = 0

    def begin_step(self, step: Step) -> Any:
        """Fetches the step's first microbatch, and returns its batch for Lightning's hooks."""
        self._step = step
        self._on_host = []
        first = self._select(0)
        self._monitor.end_loading()
        self._first_on_device = self._to_device(first)
        if self._hooks_may_draw:  # What on_train_batch_start draws is then the same on all ranks.
            self._seed("batch start")
        if first.batch is None:  # the collate function has dropped every sample
            return batch_to_device(self._trainer, {})
        return self._first_on_device.batch

    def fetch(self, micro_index: int, as_copy: bool = False) -> Microbatch:
        """Returns a microbatch on the device. Random draws and `self.log` now belong to it.

        With `as_copy`, neither the transfer hooks nor the caller can change what a later call gets.
        """
        if micro_index == 0:
            # Where the optimizer goes through a step again, its microbatches are seeded again.
            # A step's only microbatch is not unless it is repeatable, and draws on from the update.
            if self._current_index != 0:
                self._select(0)
            microbatch = self._first_on_device
            if as_copy:
                microbatch = microbatch.with_batch(copy_arrays(microbatch.batch))
        else:
            self._monitor.begin_loading()
            microbatch = self._select(micro_index)
            self._monitor.end_loading()
            if as_copy:
                microbatch = microbatch.with_batch(copy_arrays(microbatch.batch))
            microbatch = self._to_device(microbatch)
        if self._hooks_may_draw:
            self._seed("step", self._number_of(micro_index))
        return microbatch

    def on_host(self, micro_index: int) -> Microbatch:
        """Returns a microbatch that has been fetched, as the loader gave it."""
        return self._on_host[micro_index]

    def prepare_update(self) -> None:
        """Sets the seed and the logging for the hooks that follow the last backward pass.

        The seed is the same on all ranks, so an optimizer that draws noise keeps them alike.
        """
        self._metrics.begin_training_batch(self._position.step + 1, self._on_host[0].samples)
        self._seed("update")
        if self._is_repeatable:
            self._current_index = _NO_MICROBATCH

    def seed_global_loss(self) -> None:
        """Sets the seed for `loss_step`, which is the same on all ranks."""
        self._seed("loss")

    def _select(self, micro_index: int) -> Microbatch:
        """Loads the microbatch if it is new, and makes it the current one."""
        if micro_index == len(self._on_host):
            # The loader seeds the host for each sample, but a collate function may draw on a GPU.
            self._seeder.seed_device("load", self._position.step + 1, self._number_of(micro_index))
            self._on_host.append(next(self._step.microbatches))
        microbatch = self._on_host[micro_index]
        self._current_index = micro_index
        self._metrics.begin_training_batch(self._position.step + 1, microbatch.samples)
        if self._hooks_may_draw:
            self._seed("transfer", self._number_of(micro_index))
        else:
            self._seed("step", self._number_of(micro_index))
        return microbatch

    def _number_of(self, micro_index: int) -> int:
        """Returns a microbatch's number among those of all ranks, which get them in turn."""
        return micro_index * self._group.world_size + self._group.rank

    def _seed(self, purpose: str, *names: int) -> None:
        number = self._seeder.seed(purpose, self._position.step + 1, *names)
        self._generators_of_module.seed(number)

    @cached_property
    def _hooks_may_draw(self) -> bool:
        """Whether a hook could use up random numbers that are meant for the forward pass."""
        if not self._is_repeatable:
            return False
        datamodule = self._trainer.datamodule  # type: ignore[attr-defined]
        in_datamodule = any(is_overridden(hook, datamodule) for hook in _TRANSFER_HOOKS)
        hooks = (*_TRANSFER_HOOKS, "on_train_batch_start")
        return in_datamodule or any(map(self._user_hooks.has, hooks))

    @cached_property
    def _generators_of_module(self) -> HeldGenerators:
        if not self._is_repeatable:
            return HeldGenerators([])
        return HeldGenerators.of_model(self._trainer.lightning_module)

    def _to_device(self, microbatch: Microbatch) -> Microbatch:
        if microbatch.batch is None:
            return microbatch
        return microbatch.with_batch(batch_to_device(self._trainer, microbatch.batch))
