"""Calls a module's `training_step` on chosen samples, outside the training loop."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from trainer_app.compat.lightning_loop import batch_to_device
from trainer_app.data.generators import HeldGenerators
from trainer_app.protocol.heartbeat import Phase
from trainer_app.training.assembly import Training
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.step.buffers import BufferCopy
from trainer_app.verify import attributes
from trainer_app.verify.reductions import MicrobatchLoss
from trainer_app.verify.trace import GENERATOR_SUFFIX

# The relative difference between two losses that rounding can explain.
_FLOAT32_NOISE = 5e-5
_TF32_NOISE = 2e-3  # a GPU may multiply in TF32
_HALF_PRECISION_NOISE = 2e-2


class StepRunner:
    """Computes the loss of any samples as one microbatch, with a given seed and no update."""

    def __init__(self, training: Training, collate: Callable[[list[Any]], Any]) -> None:
        self._trainer = training.trainer
        self._forward_pass = training.executor.forward_pass
        self._parallelism = training.parallelism
        self._collate = collate
        self._has_fixed_microbatches = training.loaders.steps().batch.fixed is not None
        self._module = training.session.project.module
        self._rank = training.session.rank
        self._seeder = training.session.seeder
        self._device = training.session.group.device
        self._uses_autocast = False  # its rounding would hide a small flaw
        self._pinned_state: list[tuple[attributes.Attribute, Any]] = []
        self.noise = self._noise_without_autocast()

    @property
    def has_pinned_state(self) -> bool:
        """Whether `pin_state` has found anything to put back."""
        return bool(self._pinned_state)

    def use_autocast_if_needed(self, samples: list[Any]) -> None:
        """Tries a step, and turns autocast on if it fails: a kernel may need half precision."""
        try:
            self.loss(samples)
        except Exception:
            self._uses_autocast = True
            self.noise = _HALF_PRECISION_NOISE

    def pin_state(self, samples: list[Any]) -> list[str]:
        """Returns the names of the attributes that a step changes.

        From now on they are put back before each step, except for random generators.
        """
        state = attributes.find(self._module)
        before = attributes.digests(state)
        self.loss(samples)
        after = attributes.digests(state)
        changed = [name for name in state if after[name] != before[name]]
        for name in changed:
            if not name.endswith(GENERATOR_SUFFIX):
                self._pinned_state.append((state[name], _deep_copy(state[name].value)))
        return changed

    def loss(self, samples: list[Any], seed: int = 0, restore_state: bool = True) -> MicrobatchLoss:
        """Returns the loss of the samples, which is NaN if the step returns none."""
        self._rank.mark(Phase.FORWARD, slow=True)
        if restore_state:
            for attribute, value in self._pinned_state:
                setattr(attribute.owner, attribute.name, _deep_copy(value))
        batch = batch_to_device(self._trainer, self.collate(samples, seed=0))
        self._seeder.seed_with(seed)
        with self._precision_context(), self._as_fixed_microbatch(seed):
            step = partial(self._module.training_step, *self._forward_pass.arguments(batch, 0))
            output: Any = self._parallelism.without_backward(step)
        if not isinstance(output, Mapping):
            output = {"loss": output}

        weight = float(len(samples))
        if output.get("weight") is not None:
            weight = float(output["weight"])
        if output["loss"] is None:
            return MicrobatchLoss(samples, math.nan, weight)
        return MicrobatchLoss(samples, float(output["loss"].detach()), weight)

    def collate(self, samples: list[Any], seed: int) -> Any:
        """Returns a batch of copies of the samples, since a collate function may alter them."""
        self._seeder.seed_with(seed)
        return self._collate([_deep_copy(sample) for sample in samples])

    @contextmanager
    def _as_fixed_microbatch(self, seed: int) -> Iterator[None]:
        """Seeds the module's own generators and undoes its buffers, where training does so."""
        if not self._has_fixed_microbatches:
            yield
            return
        buffers = BufferCopy(self._module)
        generators = HeldGenerators.of(self._module)
        with generators.preserved():
            generators.seed(seed)
            yield
        buffers.restore()

    def _precision_context(self) -> AbstractContextManager[Any]:
        if self._uses_autocast:
            return self._trainer.precision_plugin.train_step_context()
        return nullcontext()

    def _noise_without_autocast(self) -> float:
        dtypes = {parameter.dtype for parameter in self._module.parameters()}
        if dtypes & {torch.float16, torch.bfloat16}:
            return _HALF_PRECISION_NOISE
        if self._device.is_accelerator:
            return _TF32_NOISE
        return _FLOAT32_NOISE


def _deep_copy(value: Any) -> Any:
    return snapshot.map_tensors(value, lambda tensor: tensor.detach().clone())
