"""The gradient of a loss over the whole global batch, in the memory of one microbatch.

The module has `encode_step`, which maps a microbatch to features, and `loss_step`, which maps all
samples' features to the loss. The chain rule is applied in two parts:

1. Every microbatch is encoded without gradients. The ranks gather the features, and each computes
   the loss and its gradient with respect to them.
2. Every microbatch is encoded again, under the same seed and with gradients. Its backward pass
   starts from its rows of that gradient.

A rank's first microbatch is encoded only once: its graph is kept while the loss is computed. So
without accumulation, nothing is computed twice.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch

from trainer_app.compat.lightning_loop import FitHooks
from trainer_app.data.loading import Microbatch
from trainer_app.data.steps import Step
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.protocol.heartbeat import Phase
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.parallel.base import Parallelism
from trainer_app.training.step.buffers import BufferCopy, StepBuffers
from trainer_app.training.step.features import Features, as_features, gather
from trainer_app.training.step.feeder import MicrobatchFeeder
from trainer_app.training.step.first_step import FirstStepWatcher
from trainer_app.training.step.forward import ForwardPass
from trainer_app.training.step.monitor import StepMonitor
from trainer_app.training.step.nonfinite import NonFiniteLosses
from trainer_app.training.step.padding import MetricsCopy, PaddingGuard

# How far the two encodings of a microbatch may differ, as a share of the largest feature. Kernels
# may round differently with gradients and without.
_TOLERANCE = 0.02

Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # tensors, each with the loss's gradient for it


@dataclass(frozen=True)
class _Differentiated:
    """The step's loss, and its gradients with respect to what `loss_step` has used."""

    loss: torch.Tensor
    of_features: list[torch.Tensor | None]  # for all samples; None for a feature such as a label
    own_rows: list[slice]
    of_parameters: Pairs  # such as a temperature
    with_graph: torch.Tensor | None  # the loss, whose backward pass gives those instead


@dataclass
class GlobalLoss:
    """Takes the place of `StepExecutor._compute_gradients`, whose parts it shares."""

    trainer: pl.Trainer
    group: Group
    hooks: FitHooks
    feeder: MicrobatchFeeder
    forward_pass: ForwardPass
    parallelism: Parallelism
    buffers: StepBuffers
    nonfinite: NonFiniteLosses
    metrics: MetricCollector
    monitor: StepMonitor
    first_step: FirstStepWatcher

    def compute_gradients(self, step: Step, batch_idx: int) -> dict[str, Any]:
        """Leaves the loss's gradient in `.grad`, alike on every rank. Returns the step's output."""
        padding = PaddingGuard(self.parallelism.module)
        self.parallelism.begin_step()
        encoded = self._encode_without_gradients(step, batch_idx)
        self.buffers.begin_step(step.microbatch_count)
        result: _Differentiated | None = None
        # Later microbatches must not see what loss_step does to the buffers, as fixed ones don't.
        holds_buffers_back = step.microbatch_count > 1 and not self.buffers.is_fixed
        buffer_copies: list[BufferCopy] = []  # from before loss_step, and from after it

        def forward(micro_index: int, microbatch: Microbatch) -> torch.Tensor:
            nonlocal result
            features = self._encode(microbatch, batch_idx)
            if result is None:
                encoded[0] = _rows_that_count(features, microbatch)
                if holds_buffers_back:
                    buffer_copies.append(BufferCopy(self.parallelism.module))
                result = self._differentiate_loss(encoded)
            elif self.monitor.is_first_step:
                _check_same(encoded[micro_index], _rows_that_count(features, microbatch))
            return self._linear_stand_in(features, result, micro_index)

        for micro_index in range(step.microbatch_count):
            is_last_microbatch = micro_index == step.microbatch_count - 1
            microbatch = self.feeder.fetch(micro_index)
            self.buffers.begin_microbatch(micro_index)
            if microbatch.is_padding:
                padding.save_state()

            self.monitor.enter(Phase.FORWARD)
            function = partial(forward, micro_index, microbatch)
            stand_in = self.forward_pass.as_forward_pass(function, is_last_microbatch)
            if micro_index == 0:
                self.hooks.zero_grad(batch_idx)

            self.monitor.enter(Phase.BACKWARD)
            if is_last_microbatch:
                self.monitor.own_work_is_done()
            with self.parallelism.microbatch_backward(has_weight=not microbatch.is_padding):
                self.trainer.strategy.backward(stand_in, self.trainer.optimizers[0])
            if micro_index == 0 and holds_buffers_back:
                buffer_copies.append(BufferCopy(self.parallelism.module))
                buffer_copies[0].restore()

        assert result is not None
        self.monitor.enter(Phase.UPDATING)
        self.parallelism.end_microbatches()
        padding.restore_state()
        if holds_buffers_back:
            before_loss, after_loss = buffer_copies
            after_loss.apply_changes_since(before_loss)
        self.buffers.end_step()
        if self.monitor.is_first_step:
            self.parallelism.check_for_unused_parameters()
        self.nonfinite.watch(result.loss, self.feeder.on_host(0).indices)
        self.feeder.prepare_update()
        return {"loss": result.loss}

    def _encode_without_gradients(self, step: Step, batch_idx: int) -> list[Features]:
        """Returns the features of this rank's microbatches, but for the first. Leaves no trace."""
        encoded: list[Features] = [()] * step.microbatch_count
        if step.microbatch_count == 1:
            return encoded
        module = self.parallelism.module
        traces = PaddingGuard(module)
        traces.save_state()
        buffers_at_start = BufferCopy(module)
        first_needed = 1
        if buffers_at_start and not self.buffers.is_fixed:
            first_needed = 0  # The later microbatches start from the buffers that it leaves.

        for micro_index in range(first_needed, step.microbatch_count):
            microbatch = self.feeder.fetch(micro_index, as_copy=True)
            self.metrics.mute()
            self.monitor.enter(Phase.FORWARD)
            with torch.no_grad(), self.trainer.precision_plugin.train_step_context():
                encode = partial(self._encode, microbatch, batch_idx)
                features = self.parallelism.without_backward(encode)
            encoded[micro_index] = _rows_that_count(features, microbatch)
            if self.buffers.is_fixed:
                buffers_at_start.restore()
        traces.restore_state()
        buffers_at_start.restore()
        return encoded

    def _encode(self, microbatch: Microbatch, batch_idx: int) -> Features:
        if microbatch.batch is None:
            raise Failed(
                "the collate function returned None, so encode_step has nothing to encode.\n"
                "Have it return a batch, if need be one without samples."
            )
        module: Any = self.parallelism.module
        self.first_step.before_forward()
        output = module.encode_step(*self.forward_pass.arguments(microbatch.batch, batch_idx))
        self.first_step.after_forward(microbatch, result=None)
        return as_features(output)

    def _differentiate_loss(self, encoded: list[Features]) -> _Differentiated:
        """Computes the loss of all ranks' features. Every rank gets the same result."""
        module: Any = self.parallelism.module
        gathered = gather(encoded, self.group)
        features = gathered.features
        leaves = [each.requires_grad_() for each in features if each.is_floating_point()]
        # Autograd cannot return a sharded parameter's gradient. The loss's graph is kept instead.
        keeps_graph = self.parallelism.is_sharded
        parameters = [] if keeps_graph else self.parallelism.trainable_parameters()

        self.feeder.seed_global_loss()
        # Every rank logs the same values, so only rank 0's count.
        logged_samples = len(features[0]) if self.group.rank == 0 else 0
        self.metrics.begin_training_batch(module.global_step + 1, logged_samples)
        metrics_before = MetricsCopy(module) if self.group.rank > 0 else None
        loss = _as_loss(module.loss_step(*features))
        if metrics_before:
            metrics_before.restore()

        # Small float16 gradients would vanish without the factor of the gradient scaler.
        scale = torch.ones((), device=loss.device)
        if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
            scale = scaler.scale(scale)
        with torch.autocast(loss.device.type, enabled=False):
            scaled = torch.autograd.grad(
                loss * scale, [*leaves, *parameters], retain_graph=keeps_graph, allow_unused=True
            )
        gradients = {
            id(tensor): _at_least_float32(gradient) / scale
            for tensor, gradient in zip([*leaves, *parameters], scaled, strict=True)
            if gradient is not None
        }
        return _Differentiated(
            loss.detach(),
            of_features=[gradients.get(id(each)) for each in features],
            own_rows=gathered.own_rows,
            of_parameters=[(p, gradients[id(p)]) for p in parameters if id(p) in gradients],
            with_graph=loss if keeps_graph else None,
        )

    def _linear_stand_in(
        self, features: Features, result: _Differentiated, micro_index: int
    ) -> torch.Tensor:
        """Returns a number with the loss's value, whose gradient is this microbatch's share.

        DDP averages over the ranks. The encoder's gradient is a sum over them, so it is multiplied
        by their number. That of the loss's own parameters is whole on every rank already.
        """
        rows = result.own_rows[micro_index]
        terms = []
        for tensor, gradient in zip(features, result.of_features, strict=True):
            if gradient is not None and tensor.requires_grad:
                own_gradient = gradient[rows] * self.group.world_size
                terms.append((tensor[: len(own_gradient)] * own_gradient).sum())  # padding has none
        if micro_index == len(result.own_rows) - 1:
            terms += [(parameter * gradient).sum() for parameter, gradient in result.of_parameters]
        if micro_index == 0 and result.with_graph is not None:
            terms.append(result.with_graph)
        if not terms:  # The encoder is frozen, and only the loss's own parameters are trained.
            return result.loss.clone().requires_grad_()
        total = torch.stack([term.to(terms[0].dtype) for term in terms]).sum()
        return total - total.detach() + result.loss


def _rows_that_count(features: Features, microbatch: Microbatch) -> Features:
    """Returns the features without their graph, and none of their rows for a padding batch."""
    if microbatch.is_padding:
        return tuple(each.detach()[:0].clone() for each in features)
    # A slice, such as one token's, would keep the whole of a layer's output alive.
    return tuple(each.detach().clone() for each in features)


def _as_loss(output: Any) -> torch.Tensor:
    loss = output
    if isinstance(output, dict):
        loss = output.get("loss")
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise Failed(
            f"loss_step returned {output!r:.200}.\n"
            "Return the loss: one number that is computed from the features."
        )
    return loss.reshape(())


def _at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _check_same(first: Features, second: Features) -> None:
    """Fails if a microbatch's second encoding is not its first, whose gradient it is to get."""
    for before, now in zip(first, second, strict=True):
        if not before.numel():
            continue
        largest = before.float().abs().max()
        if (
            before.shape != now.shape
            or (before.float() - now.float()).abs().max() > _TOLERANCE * largest
        ):
            raise Failed(
                "encode_step returned other features for the same microbatch the second time, "
                "so the gradient would be wrong.\n"
                "It must not depend on its earlier calls, and must draw "
                "its randomness from torch, numpy.random or random."
            )
