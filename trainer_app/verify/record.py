"""A rank's part in `command=verify`: runs the real training for a few steps, and records them."""

import signal
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from trainer_app.data.sample_steps import SampleStepSource
from trainer_app.distributed import shards
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.training import fit, summary
from trainer_app.training.assembly import Training
from trainer_app.training.project import has_global_loss
from trainer_app.training.session import open_session
from trainer_app.training.step.closure_loss import WeightedLoss
from trainer_app.verify import attributes, experiments, holders, probes
from trainer_app.verify.first_run import FirstRunTensors, trained_parameters
from trainer_app.verify.gaps import Tensors
from trainer_app.verify.samples import SampleRecorder
from trainer_app.verify.trace import StepTrace, Trace, VerifyTask


def main(rank: Rank, task: VerifyTask) -> Outcome:
    """Trains for a few steps, and writes their trace."""

    def make_recorder(training: Training) -> Recorder:
        return Recorder(training, task)

    may_save = task.role == "stopped"
    with open_session(rank) as session:
        return fit.train(session, task.train, may_save, [make_recorder])


@dataclass
class _CurrentStep:
    """What the hooks have seen of the step that is running."""

    manual_losses: list[WeightedLoss] = field(default_factory=list)
    attribute_digests: dict[str, str] = field(default_factory=dict)
    learning_rates: list[float] = field(default_factory=list)
    weights_before: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)


class Recorder(pl.Callback):
    """Writes the trace of a run after each step, and ends the run after the task's last step."""

    def __init__(self, training: Training, task: VerifyTask) -> None:
        self._training = training
        self._rank = training.session.rank
        self._group = training.session.group
        self._project = training.session.project
        self._role = task.role
        self._is_first_run = task.role == "layout"
        self._steps_left = task.steps
        self._trace_path = Path(task.scratch) / f"{task.role}.json"
        self._current = _CurrentStep()
        self._sample_recorder = SampleRecorder()
        training.loaders.add_listener(self._sample_recorder.attach)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        probes.drop_users_checkpoints(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Stores or compares the initial weights, which a resumed run does not have."""
        if self._holder is None or self._role == "resumed":
            return
        if self._is_first_run:
            self._first_run.save_initial_weights()
        else:
            self._trace.initial = self._first_run.initial_gaps()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        """Notes the state that the step starts from, and asks for the stop if it is due."""
        self._current = _CurrentStep()
        if self._role == "stopped" and self._steps_left == 1:
            self._rank.heartbeat.signal = signal.SIGTERM
        if self._group.rank == 0:
            state = attributes.find(pl_module, self._project.callbacks.values())
            self._current.attribute_digests = attributes.digests(state)
            self._current.learning_rates = probes.learning_rates(trainer)
        if self._holder and not self._is_first_run:
            self._current.weights_before = probes.copy_of_weights(pl_module)

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: torch.Tensor
    ) -> None:
        """Notes a loss of manual optimization, which is already scaled by this rank's share."""
        if not pl_module.automatic_optimization:
            self._current.manual_losses.append((loss.detach(), 1.0))

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any
    ) -> None:
        """Notes the gradients, before clipping."""
        if self._holder:
            probes.add_gradients(self._current.gradients, trainer, optimizer)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Adds the step to the trace, and goes on from the first run's weights."""
        self._rank.mark(Phase.GATHERING, slow=True)
        samples, losses = self._gather_samples_and_losses(outputs)
        if self._holder:
            self._record_step(self._holder, samples, losses)
        holds_a_copy = self._group.world_size > 1 and not shards.is_sharded(pl_module)
        if holds_a_copy and not self._is_first_run:
            for parameter in trained_parameters(pl_module).values():
                self._group.broadcast_tensor(parameter)

        self._steps_left -= 1
        is_last_step = self._steps_left == 0
        if is_last_step and self._role == "reference":
            self._trace.causes = experiments.find_causes(self._training)
        if self._group.rank == 0:
            self._trace.write(self._trace_path)
        self._group.barrier("verify's trace")
        if is_last_step and self._role != "stopped":  # which ends as any stopped run does
            raise Ended(Outcome("finished"))

    @cached_property
    def _holder(self) -> holders.OneHolder | None:
        """This rank's part in measuring, if it has one. It is known once training has started."""
        if shards.is_sharded(self._project.module):
            return holders.ShardHolders(self._project.module, self._group)
        if self._group.rank == 0:
            return holders.OneHolder()
        return None

    @cached_property
    def _first_run(self) -> FirstRunTensors:
        assert self._holder is not None
        return FirstRunTensors(self._trace_path.parent, self._project.module, self._holder)

    @cached_property
    def _trace(self) -> Trace:
        """The trace so far. It is made on first use, once the training data has been built."""
        steps = self._training.loaders.steps()
        return Trace(
            layout=summary.layout(self._rank, self._group.device),
            split=steps.batch.describe(),
            size=steps.batch.size,
            world=steps.batch.world,
            accumulation=steps.batch.accumulation,
            micro=steps.batch.micro,
            precision=str(self._training.trainer.precision),
            on_gpu=self._group.device.is_accelerator,
            data=steps.key,
            own_order=steps.order_depends_on_layout,
            microbatches=steps.batch.microbatches,
            is_fixed=steps.batch.fixed is not None,
            runs_own_iter=isinstance(steps, SampleStepSource) and steps.source.runs_own_iter,
            is_manual=not self._project.module.automatic_optimization,
            has_global_loss=has_global_loss(self._project.module),
            is_sharded=shards.is_sharded(self._project.module),
        )

    def _gather_samples_and_losses(
        self, outputs: Any
    ) -> tuple[list[list[str]], list[tuple[float, float]]]:
        """Returns, on rank 0, all ranks' samples of the step, and their losses with weights."""
        weighted_losses = self._current.manual_losses
        if has_global_loss(self._project.module):
            weighted_losses = [(outputs["loss"], 1.0)]  # the same on every rank
        elif self._project.module.automatic_optimization:
            weighted_losses = self._training.executor.weighted_losses
        local_losses = [(float(loss), weight) for loss, weight in weighted_losses]
        gathered = self._group.gather((self._sample_recorder.samples, local_losses))
        samples = []
        losses = []
        for rank_samples, rank_losses in gathered:
            samples += rank_samples
            losses += rank_losses
        return samples, losses

    def _record_step(
        self, holder: holders.OneHolder, samples: list[list[str]], losses: list[tuple[float, float]]
    ) -> None:
        gradients = self._current.gradients
        total_weight = sum(weight for _, weight in losses) or 1
        step = StepTrace(
            step=self._training.position.step,
            samples=sorted(samples),
            unit=self._training.loaders.steps().unit,
            loss=sum(loss * weight for loss, weight in losses) / total_weight,
            loss_size=sum(abs(loss) * weight for loss, weight in losses) / total_weight,
            rates=self._current.learning_rates,
            attributes=self._current.attribute_digests,
            overflowed=any(holder.gather(probes.have_overflowed(gradients))),
        )
        if self._is_first_run:
            self._first_run.save_step(step.step, gradients)
        else:
            self._first_run.compare_and_align(step, gradients, self._current.weights_before)
        self._trace.steps.append(step)
        self._trace.size_changes |= self._training.loaders.steps().batch.size != self._trace.size
