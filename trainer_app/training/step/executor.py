"""Takes one optimizer step. Read `run_next`, then `_optimize`, then `_compute_gradients`.

To Lightning, the whole step is one batch: `on_train_batch_start` and `on_train_batch_end` run
once per step, and get the first microbatch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pytorch_lightning as pl
import torch

from trainer_app.compat.lightning_loop import FitHooks
from trainer_app.data.steps import Position, Step
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.protocol.heartbeat import Phase
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.parallel.base import Parallelism
from trainer_app.training.step import closure_loss
from trainer_app.training.step.buffers import StepBuffers
from trainer_app.training.step.feeder import MicrobatchFeeder
from trainer_app.training.step.first_step import FirstStepWatcher
from trainer_app.training.step.forward import ForwardPass
from trainer_app.training.step.global_loss import GlobalLoss
from trainer_app.training.step.loss_scaling import LossScaler
from trainer_app.training.step.manual import ManualOptimization
from trainer_app.training.step.monitor import StepMonitor
from trainer_app.training.step.nonfinite import NonFiniteLosses
from trainer_app.training.step.padding import PaddingGuard
from trainer_app.training.user_hooks import UserHooks

_ANY_LOSS = torch.zeros(())


@dataclass(frozen=True)
class FinishedStep:
    """What the training loop needs to know of the step that was just taken."""

    samples: int  # over all ranks
    batch_idx: int  # its place in the epoch, from 0
    ends_epoch: bool


@dataclass
class StepExecutor:
    """Runs all of this rank's microbatches of a step, and updates the weights."""

    trainer: pl.Trainer
    group: Group
    position: Position  # how far the run has come; each step advances it
    hooks: FitHooks  # calls the user's hooks
    user_hooks: UserHooks  # knows which hooks the user has
    feeder: MicrobatchFeeder  # loads and seeds each microbatch
    forward_pass: ForwardPass  # calls training_step
    parallelism: Parallelism  # one device, DDP or FSDP; a new kind subclasses it
    loss_scaler: LossScaler  # scales each loss by its share of the step
    buffers: StepBuffers  # gives each fixed microbatch the same buffers
    global_loss: GlobalLoss | None  # for a module with encode_step and loss_step
    manual: ManualOptimization  # for a module that calls backward and step itself
    nonfinite: NonFiniteLosses  # notices NaN and infinite losses
    metrics: MetricCollector  # receives self.log
    monitor: StepMonitor  # reports progress, and measures throughput
    first_step: FirstStepWatcher  # tells the user what only a real step shows
    weighted_losses: list[closure_loss.WeightedLoss] = field(default_factory=list, init=False)

    def run_next(self, steps: Iterator[Step]) -> FinishedStep | None:
        """Takes the epoch's next step.

        Returns None if the epoch is over: no step is left, or the module has skipped the rest.
        """
        self.monitor.begin_step()
        step = next(steps, None)
        if step is None:
            return None
        self._refuse_lightnings_accumulation()
        batch_idx = self.position.index
        self.hooks.set_is_last_batch(step.is_last)
        self.metrics.begin_step()
        first_batch = self.feeder.begin_step(step)

        if not self.hooks.on_train_batch_start(first_batch, batch_idx):
            self.hooks.step_schedulers()  # as Lightning does for the batch that it skips
            self.metrics.end_batch()
            return None

        with self.hooks.profile("run_training_batch"):
            if self.trainer.lightning_module.automatic_optimization:
                output = self._optimize(step, batch_idx)
            else:
                output = self._let_module_optimize(step, first_batch, batch_idx)
        self.hooks.step_schedulers()

        self.first_step.end_step()
        self.position.advance(step)
        self.monitor.report_position(self.position)
        if self.user_hooks.reads_metrics_each_step:  # otherwise the loop does it, less often
            self.metrics.reduce_step()
        self.hooks.on_train_batch_end(output, first_batch, batch_idx)
        self.metrics.end_batch()
        return FinishedStep(step.samples, batch_idx, step.is_last)

    def _optimize(self, step: Step, batch_idx: int) -> dict[str, Any]:
        """Computes the gradients, clips them and updates the weights.

        As in Lightning, the optimizer drives this: it calls the closure for the gradients, and
        LBFGS does so several times. After each call, Lightning runs `on_before_optimizer_step`
        and clips. Returns the output of the first microbatch, for `on_train_batch_end`.
        """
        needs_step_loss = self.user_hooks.has_optimizer_step or closure_loss.is_read_by(
            self.trainer.optimizers[0]
        )
        logged_before = self.metrics.step_values()
        output = None

        @torch.enable_grad()
        def closure() -> torch.Tensor | None:
            nonlocal output
            if output is not None:  # as in Lightning, only the last call's values are logged
                self.metrics.rewind_step(logged_before)
            if self.global_loss:
                output = self.global_loss.compute_gradients(step, batch_idx)
                return output["loss"]
            output = self._compute_gradients(step, batch_idx)
            total_weight = self.loss_scaler.total_weight
            if total_weight == 0:
                return None  # makes the gradient scaler of 16-mixed precision skip the update
            if needs_step_loss:
                return closure_loss.mean(self.weighted_losses, total_weight, self.group)
            # Nothing reads the loss, so any will do, and it need not cost an all-reduce.
            return output.get("loss", _ANY_LOSS)

        self.hooks.optimizer_step(batch_idx, closure)
        if output is None:
            raise Failed(
                "the module's optimizer_step did not run its closure, so nothing was trained.\n"
                "Call optimizer.step(closure=optimizer_closure) in it."
            )
        return output

    def _compute_gradients(self, step: Step, batch_idx: int) -> dict[str, Any]:
        """Leaves the gradient of the whole step's mean loss in `.grad`, alike on every rank."""
        module = self.trainer.lightning_module
        padding = PaddingGuard(module)
        self.parallelism.begin_step()
        self.weighted_losses = []
        must_be_final = self._cannot_correct_gradients_later()
        self.loss_scaler.begin_step(step.samples, must_be_final, step.weight)
        self.buffers.begin_step(step.microbatch_count)

        for micro_index in range(step.microbatch_count):
            is_last_microbatch = micro_index == step.microbatch_count - 1
            microbatch = self.feeder.fetch(micro_index)
            self.buffers.begin_microbatch(micro_index)
            if microbatch.is_padding:
                padding.save_state()

            self.monitor.enter(Phase.FORWARD)
            self.first_step.before_forward()
            result = self.forward_pass.run(microbatch, batch_idx, sync_gradients=is_last_microbatch)
            self.first_step.after_forward(self.feeder.on_host(micro_index), result)
            if micro_index == 0:
                first_output = result.detached_output()
                self.hooks.zero_grad(batch_idx)  # Lightning, too, does it after the forward pass
                self.parallelism.after_zero_grad()

            self.monitor.enter(Phase.BACKWARD)
            if result.weight > 0:
                self.nonfinite.watch(result.loss, microbatch.indices)
                self.weighted_losses.append((result.loss.detach(), result.weight))
            if is_last_microbatch:
                self.monitor.own_work_is_done()
            loss = self.loss_scaler.scale(
                result.loss, result.weight, result.is_count, is_last_microbatch
            )
            # The last backward pass also averages the gradients over the ranks.
            with self.parallelism.microbatch_backward(has_weight=result.weight > 0):
                self.trainer.strategy.backward(loss, self.trainer.optimizers[0])

        self.monitor.enter(Phase.UPDATING)
        self.parallelism.end_microbatches()
        padding.restore_state()
        self.buffers.end_step()
        if self.monitor.is_first_step:
            self.parallelism.check_for_unused_parameters()
        self.loss_scaler.finish_step()
        if self.loss_scaler.total_weight == 0:
            module.zero_grad()  # every microbatch was left out: no gradient, so no update
        self.monitor.count_tokens(self.loss_scaler.own_count)
        self.feeder.prepare_update()
        return first_output

    def _let_module_optimize(self, step: Step, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Runs a step with manual optimization, which has one microbatch on each rank."""
        self.parallelism.begin_step()
        microbatch = self.feeder.fetch(0)
        padding = PaddingGuard(self.trainer.lightning_module)
        if microbatch.is_padding:
            padding.save_state()
        self.monitor.enter(Phase.FORWARD)
        self.manual.begin_step(step, microbatch)
        self.first_step.before_forward()
        arguments = self.forward_pass.arguments(batch, batch_idx)
        output = self.parallelism.manual_step(lambda: self.hooks.manual_training_step(arguments))
        self.first_step.after_forward(microbatch, result=None)
        padding.restore_state()
        self.buffers.end_step()
        return output

    def _cannot_correct_gradients_later(self) -> bool:
        """Returns whether gradients must have their final scale after the last backward pass.

        A hook may read them there, and float16 has no room for a scale that is far off.
        """
        is_float16 = self.trainer.precision in ("16-mixed", "16-true")
        return is_float16 or self.user_hooks.reads_gradients_in_backward

    def _refuse_lightnings_accumulation(self) -> None:
        if self.trainer.accumulate_grad_batches != 1:
            raise Failed(
                "a hook set trainer.accumulate_grad_batches, which would change the global batch.\n"
                "Remove that, and set data.global_batch_size."
            )
