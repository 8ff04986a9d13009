"""Records the steps of one side. Both sides use the same hooks, so their traces can be compared."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.training.project import Project
from trainer_app.verify import probes
from trainer_app.verify.digests import digests_by_part
from trainer_app.verify.first_run import FirstRunTensors
from trainer_app.verify.gaps import Tensors
from trainer_app.verify.holders import OneHolder
from trainer_app.verify.stock.same_seeds import SameSeeds
from trainer_app.verify.stock.trace import OURS, SideTask, SideTrace
from trainer_app.verify.trace import StepTrace


@dataclass
class _CurrentStep:
    """What the hooks have seen of the step that is running."""

    batches: list[dict[str, str]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    learning_rates: list[float] = field(default_factory=list)
    weights_before: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)


class SideObserver(pl.Callback, ABC):
    """Seeds and notes each batch, writes the trace after each step, and ends the run.

    A subclass says when a step ends, and what its loss was.
    """

    def __init__(self, rank: Rank, project: Project, seeds: SameSeeds, task: SideTask) -> None:
        self._rank = rank
        self._module = project.module
        self._seeds = seeds
        self._task = task
        self._is_ours = task.side == OURS
        self._tensors = FirstRunTensors(
            Path(task.folder), project.module, OneHolder(), with_frozen=True
        )
        self._trace = SideTrace()
        self._current = _CurrentStep()
        self._watch_batches(project)
        probes.watch_method(self._module, "training_step", lambda *_: self._seed_batch("step"))

    @abstractmethod
    def _ends_step(self, trainer: pl.Trainer) -> bool:
        """Returns whether the batch that has just ended was its step's last."""

    @abstractmethod
    def _shares_of_loss(self, outputs: Any) -> list[float]:
        """Returns what the batch that has just ended adds to the loss of an automatic step."""

    @abstractmethod
    def _steps_per_epoch(self, trainer: pl.Trainer) -> int | None:
        """Returns the length of the first epoch, if it is known."""

    @abstractmethod
    def _known_differences(self, trainer: pl.Trainer, step: StepTrace) -> dict[str, int | None]:
        """Returns the documented differences that this step shows, as in `SideTrace.known`."""

    @abstractmethod
    def _adjustments(self) -> list[str]:
        """Returns the kinds of thing that this side does otherwise than it would by itself."""

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        probes.drop_users_checkpoints(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Stores or compares the initial weights."""
        self._trace.steps_per_epoch = self._steps_per_epoch(trainer)
        if self._is_ours:
            self._tensors.save_initial_weights()
        else:
            self._trace.initial = self._tensors.initial_gaps()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        """Notes the state that a step starts from, and seeds the user's hooks."""
        self._seed_batch("start")
        if len(self._current.batches) > 1:
            return
        self._current.learning_rates = probes.learning_rates(trainer)
        if not self._is_ours:
            self._current.weights_before = probes.copy_of_weights(pl_module)

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: torch.Tensor
    ) -> None:
        """Notes a loss of manual optimization."""
        if not pl_module.automatic_optimization:
            self._current.losses.append(float(loss.detach().sum()))

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any
    ) -> None:
        """Notes the gradients, and seeds the update."""
        probes.add_gradients(self._current.gradients, trainer, optimizer)
        if pl_module.automatic_optimization:
            self._seeds.seed("update", self._step_number)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Adds a finished step to the trace. The stock side then goes on from our weights."""
        self._rank.mark(Phase.GATHERING, slow=True)
        if pl_module.automatic_optimization:
            self._current.losses += self._shares_of_loss(outputs)
        if not self._ends_step(trainer):
            return
        step = StepTrace(
            step=self._step_number,
            samples=[],
            batches=self._current.batches,
            loss=sum(self._current.losses),
            loss_size=sum(abs(loss) for loss in self._current.losses),
            rates=self._current.learning_rates,
            attributes={},
            overflowed=probes.have_overflowed(self._current.gradients),
        )
        if self._is_ours:
            self._tensors.save_step(step.step, self._current.gradients)
        else:
            self._tensors.compare_and_align(
                step, self._current.gradients, self._current.weights_before
            )
        for kind, first_step in self._known_differences(trainer, step).items():
            if self._trace.known.get(kind) is None:
                self._trace.known[kind] = first_step
        self._trace.adjustments = self._adjustments()
        self._trace.steps.append(step)
        self._trace.write(Path(self._task.folder), self._task.side)
        if step.step == self._task.steps:
            raise Ended(Outcome("finished"))
        self._seeds.seed("after", step.step)
        self._current = _CurrentStep()

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._rank.mark(Phase.EVALUATING, slow=True)

    @property
    def _step_number(self) -> int:
        return len(self._trace.steps) + 1

    def _watch_batches(self, project: Project) -> None:
        """Wraps the first hook that a batch reaches, since no callback runs that early."""
        owner: pl.LightningModule | pl.LightningDataModule = project.module
        if project.datamodule and is_overridden("on_before_batch_transfer", project.datamodule):
            owner = project.datamodule
        probes.watch_method(owner, "on_before_batch_transfer", self._note_batch)

    def _note_batch(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        if not self._module.trainer.training:
            return
        self._rank.mark(Phase.FORWARD, slow=True)
        self._current.batches.append(digests_by_part(batch, "batch"))
        self._seed_batch("transfer")

    def _seed_batch(self, purpose: str) -> None:
        self._seeds.seed(purpose, self._step_number, len(self._current.batches))
