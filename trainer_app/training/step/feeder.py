"""Hands the executor one microbatch after another: loaded, seeded and on the device."""

from typing import Any

import pytorch_lightning as pl

from trainer_app.compat.lightning_loop import batch_to_device
from trainer_app.data.loading import Microbatch
from trainer_app.data.steps import Position, Step
from trainer_app.distributed.group import Group
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.seeding import Seeder
from trainer_app.training.step.monitor import StepMonitor


class MicrobatchFeeder:
    """Serves this rank's microbatches of the current step, by their index.

    It keeps them on the host until the step ends, because LBFGS goes through them several times.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        group: Group,
        position: Position,
        seeder: Seeder,
        metrics: MetricCollector,
        monitor: StepMonitor,
    ) -> None:
        self._trainer = trainer
        self._group = group
        self._position = position
        self._seeder = seeder
        self._metrics = metrics
        self._monitor = monitor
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
        if first.batch is None:  # the collate function has dropped every sample
            self._first_on_device = first
            return batch_to_device(self._trainer, {})
        self._first_on_device = self._to_device(first)
        return self._first_on_device.batch

    def fetch(self, micro_index: int) -> Microbatch:
        """Returns a microbatch on the device. Random draws and `self.log` now belong to it."""
        if micro_index == 0:
            # Where the optimizer goes through a step again, its microbatches are seeded again.
            # A step's only microbatch is not, and draws on from the update's seed.
            if self._current_index != 0:
                self._select(0)
            return self._first_on_device
        self._monitor.begin_loading()
        microbatch = self._select(micro_index)
        self._monitor.end_loading()
        if microbatch.batch is None:
            return microbatch
        return self._to_device(microbatch)

    def prepare_update(self) -> None:
        """Sets the seed and the logging for the hooks that follow the last backward pass.

        The seed is the same on all ranks, so an optimizer that draws noise keeps them alike.
        """
        step_number = self._position.step + 1
        self._metrics.begin_training_batch(step_number, len(self._on_host[0].indices))
        self._seeder.seed("update", step_number)

    def _select(self, micro_index: int) -> Microbatch:
        """Loads the microbatch if it is new, and makes it the current one."""
        if micro_index == len(self._on_host):
            self._on_host.append(next(self._step.microbatches))
        microbatch = self._on_host[micro_index]
        self._current_index = micro_index

        step_number = self._position.step + 1
        self._metrics.begin_training_batch(step_number, len(microbatch.indices))
        # Microbatches are dealt to the ranks in turn. This is its number among those of all ranks.
        global_index = micro_index * self._group.world_size + self._group.rank
        self._seeder.seed("step", step_number, global_index)
        return microbatch

    def _to_device(self, microbatch: Microbatch) -> Microbatch:
        return Microbatch(batch_to_device(self._trainer, microbatch.batch), microbatch.indices)
