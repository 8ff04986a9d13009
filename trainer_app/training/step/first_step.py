"""Watches a process's first step for what the plan could not know before it."""

from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
import torch

from trainer_app.data.generators import HeldGenerators, all_states
from trainer_app.data.loading import Microbatch
from trainer_app.distributed.group import Group
from trainer_app.training.layout_limits import LayoutLimits
from trainer_app.training.step.forward import ForwardResult

_IGNORE_INDEX = -100  # the label that torch's cross entropy leaves out of its mean
_TOKEN_MODELS = ("LM", "LMHeadModel", "ForConditionalGeneration", "ForTokenClassification")


class FirstStepWatcher:
    """Notices random draws in the forward pass, and a mean over tokens that has no `weight`.

    It only observes, and costs nothing after the first step.
    """

    def __init__(self, module: pl.LightningModule, group: Group, limits: LayoutLimits) -> None:
        self._module = module
        self._group = group
        self._limits = limits
        self._is_watching = True
        self._held = HeldGenerators([])
        self._states_before: object = None
        self._has_drawn = False
        self._lacks_token_weight = False

    def before_forward(self) -> None:
        """Notes the state of every random generator."""
        if not self._is_watching:
            return
        if self._states_before is None:
            self._held = HeldGenerators.of_model(self._module)
        self._states_before = self._random_states()

    def after_forward(self, on_host: Microbatch, result: ForwardResult | None) -> None:
        """Looks at what the pass has done. There is no `result` where it returns no weight."""
        if not self._is_watching:
            return
        self._has_drawn |= self._random_states() != self._states_before
        if result and result.weight > 0 and not result.is_count:
            self._lacks_token_weight |= _has_ignored_labels(on_host.batch)
            self._lacks_token_weight |= any(map(_scores_tokens, self._module.modules()))

    def end_step(self) -> None:
        """Tells the user what any rank has seen."""
        if not self._is_watching:
            return
        self._is_watching = False
        seen = self._group.max(
            [self._has_drawn, self._lacks_token_weight], "the first step's habits"
        )
        self._limits.after_first_step(has_drawn=bool(seen[0]), lacks_token_weight=bool(seen[1]))

    def _random_states(self) -> object:
        return all_states(self._held), self._group.device.random_state()


def _has_ignored_labels(batch: Any) -> bool:
    """Returns whether a batch has labels that the loss skips, as padded text has."""
    if isinstance(batch, torch.Tensor):
        is_labels = batch.dtype == torch.int64 and batch.layout == torch.strided
        return is_labels and not batch.is_nested and bool((batch == _IGNORE_INDEX).any())
    if isinstance(batch, Mapping):
        return any(map(_has_ignored_labels, batch.values()))
    return isinstance(batch, list | tuple) and any(map(_has_ignored_labels, batch))


def _scores_tokens(layer: torch.nn.Module) -> bool:
    """Returns whether it is a Hugging Face model whose `.loss` is a mean over tokens."""
    cls = type(layer)
    return cls.__module__.startswith("transformers.") and cls.__name__.endswith(_TOKEN_MODELS)
