"""Experiments on a module's `training_step` that show what makes it depend on the layout.

Each cause that is found is switched off before the next is tried. That spoils the module, so run
the experiments last.
"""

import itertools
import operator
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_app.data.sample_steps import SampleStepSource
from trainer_app.data.steps import Position
from trainer_app.training import layers
from trainer_app.training.assembly import Training
from trainer_app.training.project import has_global_loss
from trainer_app.verify import reductions
from trainer_app.verify.digests import digest
from trainer_app.verify.step_runner import StepRunner
from trainer_app.verify.trace import Cause, generator_names

_SAMPLE_COUNT = 32
_LARGEST_MICROBATCH = 8
_SAME_SEEDS = (0, 0, 0)
_DIFFERENT_SEEDS = (0, 1, 2)


def find_causes(training: Training) -> list[Cause]:
    """Returns the traits of the module that can make its training depend on the layout."""
    training.session.metrics.mute()
    causes = []
    # An experiment that the module does not survive shows nothing. The causes that were found
    # before it stand, and so does the comparison of the runs.
    with torch.compiler.set_stance("force_eager"), suppress(Exception):
        for cause in _causes(training):
            causes.append(cause)
    return causes


def _causes(training: Training) -> Iterator[Cause]:
    """Runs the experiments that the module and its data allow."""
    module = training.session.project.module
    steps = training.loaders.steps()
    # Other steps cannot be called without training, or have no loss of their own.
    can_call_step = module.automatic_optimization and not has_global_loss(module)

    if not isinstance(steps, SampleStepSource) or steps.batch.fixed:
        # Every layout has the same microbatches, so only what one leaves to the next can matter.
        if can_call_step:
            runner = StepRunner(training, collate=operator.itemgetter(0))
            last_batch = training.executor.feeder.on_host(0).batch
            yield from _Experiments(runner, module, [last_batch], 1).on_state()
        return

    samples = _first_samples(steps)
    if can_call_step and samples:
        runner = StepRunner(training, steps.source.collate)
        yield from _Experiments(runner, module, samples, steps.batch.micro).on_everything()
        return
    causes = _causes_from_layers(module)
    if not causes and not module.automatic_optimization:
        causes = [Cause("manual")]
    yield from causes


def _first_samples(steps: SampleStepSource) -> list[Any]:
    """Returns the first samples, or none if `__getitems__` gives no single ones."""
    samples = list(itertools.islice(steps.upcoming(Position()), _SAMPLE_COUNT))
    if steps.source.is_stream or not steps.source.fetches_in_bulk:
        return samples
    if all(isinstance(each, list) and len(each) == 1 for each in samples):
        return [sample for [sample] in samples]
    return []


def _causes_from_layers(module: nn.Module) -> list[Cause]:
    """Returns what the module's layers suggest, without running it."""
    causes = []
    if batch_norms := layers.batch_norms(module):
        causes.append(Cause("batch_norm", batch_norms[0]))
    if dropouts := layers.dropouts(module):
        causes.append(Cause("dropout", dropouts[0]))
    return causes


class _Experiments:
    """The experiments on one module, with some samples of its training data."""

    def __init__(
        self, runner: StepRunner, module: nn.Module, samples: list[Any], microbatch_size: int
    ) -> None:
        self._runner = runner
        self._module = module
        self._microbatch_size = microbatch_size
        self._samples = samples
        self._microbatch = samples[: min(_LARGEST_MICROBATCH, microbatch_size)]

    def on_state(self) -> Iterator[Cause]:
        """Yields the cause, if the same microbatch does not always give the same loss."""
        self._runner.use_autocast_if_needed(self._microbatch)
        changed_state = self._runner.pin_state(self._microbatch)
        if self._loss_varies(_SAME_SEEDS):
            yield Cause("unseeded_step", ", ".join(generator_names(changed_state)))
        elif self._runner.has_pinned_state and self._loss_varies(_SAME_SEEDS, restore_state=False):
            yield Cause("moving_state", ", ".join(changed_state))

    def on_everything(self) -> Iterator[Cause]:
        """Yields each cause as it is found. It ends at one that cannot be switched off."""
        self._runner.use_autocast_if_needed(self._microbatch)
        changed_state = self._runner.pin_state(self._microbatch)
        if self._loss_varies(_SAME_SEEDS):
            yield Cause("unseeded_step", ", ".join(generator_names(changed_state)))
            return

        batch_norms = self._bypass_batch_norms()
        if batch_norms:
            yield Cause("batch_norm", batch_norms[0])

        if self._runner.has_pinned_state and self._loss_varies(_SAME_SEEDS, restore_state=False):
            names = [name for name in changed_state if _owner_name(name) not in batch_norms]
            yield Cause("moving_state", ", ".join(names))

        if self._collate_is_random():
            yield Cause("random_collate")
            return

        if self._loss_varies(_DIFFERENT_SEEDS):
            cause = self._switch_off_dropout()
            yield cause
            if cause.kind != "dropout":
                return

        if flaw := reductions.find_flaw(self._runner.loss, self._groups(), self._runner.noise):
            yield Cause(flaw)

    def _loss_varies(self, seeds: tuple[int, ...], restore_state: bool = True) -> bool:
        """Runs the step once with each seed, and returns whether the losses differ."""
        losses = [self._runner.loss(self._microbatch, seed, restore_state).value for seed in seeds]
        tolerance = self._runner.noise * abs(losses[0])
        return any(abs(loss - losses[0]) > tolerance for loss in losses[1:])

    def _bypass_batch_norms(self) -> list[str]:
        """Bypasses the layers that normalize over the batch, and names those that a step calls."""
        called: list[str] = []

        def bypass(name: str, features: torch.Tensor) -> torch.Tensor:
            called.append(name)
            return features

        names = layers.batch_norms(self._module)
        for name in names:
            self._module.get_submodule(name).forward = partial(bypass, name)
        if names:
            self._runner.loss(self._microbatch)
        return called

    def _collate_is_random(self) -> bool:
        """Returns whether the batch is the same for one seed, and differs between seeds."""
        digests = [digest(self._runner.collate(self._microbatch, seed)) for seed in (0, 0, 1, 2)]
        return digests[0] == digests[1] and len(set(digests)) > 1

    def _switch_off_dropout(self) -> Cause:
        """Returns why the loss depends on the seed: dropout, or else another random draw."""
        names = layers.dropouts(self._module)
        for name in names:
            self._module.get_submodule(name).training = False
        if names and not self._loss_varies(_DIFFERENT_SEEDS):
            return Cause("dropout", names[0])

        self._module.eval()  # functional dropout follows its module's mode
        if self._loss_varies(_DIFFERENT_SEEDS):
            return Cause("random_step")
        if names:
            return Cause("dropout", names[0])
        return Cause("dropout")

    def _groups(self) -> list[list[Any]]:
        """Cuts the samples into pairs if three pairs fit in a microbatch, or else into singles."""
        size = 1
        if min(self._microbatch_size, len(self._samples)) >= 6:
            size = 2
        starts = range(0, len(self._samples) - size + 1, size)
        return [self._samples[start : start + size] for start in starts]


def _owner_name(attribute_name: str) -> str:
    return attribute_name.rpartition(".")[0]
