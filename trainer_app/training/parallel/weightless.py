"""Takes away the gradients that only padding batches and left-out microbatches have made.

Such a pass has no weight, so it leaves zeros. For a parameter that no real sample has reached, such
as a dropped layer's, a zero is not the same as None: momentum and weight decay would move it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from trainer_app.distributed import shards
from trainer_app.distributed.group import Group


class WeightlessPasses:
    """Call `begin_pass` for each microbatch of a step, and then `drop_their_gradients`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.has_seen_one = False
        self._has_weight = True
        self._unreached: dict[int, torch.Tensor] = {}  # by this rank's passes with weight

    def begin_pass(self, has_weight: bool) -> None:
        """Call it before a backward pass. Those before the first without weight may be left out."""
        self._has_weight = has_weight
        self.has_seen_one |= not has_weight
        for parameter in self._module.parameters():
            if parameter.requires_grad and parameter.grad is None:
                self._unreached[id(parameter)] = parameter

    def note_use(self, parameter: torch.Tensor) -> None:
        """Notes that this rank's backward pass has reached the parameter."""
        if self._has_weight:
            self._unreached.pop(id(parameter), None)

    @contextmanager
    def noting_uses(self) -> Iterator[None]:
        """Has autograd call `note_use`."""
        with ExitStack() as hooks:
            for parameter in self._unreached.values():
                if parameter.requires_grad:  # The step may have frozen it since.
                    hook = parameter.register_post_accumulate_grad_hook(self.note_use)
                    hooks.enter_context(hook)
            yield

    def drop_their_gradients(self, group: Group | None = None) -> None:
        """Sets those gradients to None. All ranks of the group must call it."""
        is_needed = self.has_seen_one
        if group:
            is_needed = group.any(is_needed, "the passes without weight")
        if is_needed:
            self._drop(group)
        self.has_seen_one = False
        self._unreached.clear()

    def _drop(self, group: Group | None) -> None:
        parameters = list(self._module.parameters())
        are_real = [self._is_real(parameter) for parameter in parameters]
        if group:
            are_real = group.any_each(are_real)
        for parameter, is_real in zip(parameters, are_real, strict=True):
            if not is_real:
                parameter.grad = None

    def _is_real(self, parameter: torch.Tensor) -> bool:
        if parameter.grad is None:
            return False
        if id(parameter) not in self._unreached:
            return True
        return bool(shards.local(parameter.grad).any())  # A hook may have added to it.
