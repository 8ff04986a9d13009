"""Prepares a unit's output for the hook in which FSDP2 gathers the weights for backward."""

from collections.abc import Callable
from typing import Any

import torch

from trainer_app.training.parallel.fsdp.tensor_trees import replace_tensors


class _Alias(torch.autograd.Function):
    """Returns the same memory as a tensor that autograd does not take for a view."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def through_last_node(output: Any, before_backward: Callable[[], None]) -> Any:
    """Returns the output from a node of the graph that is newer than all of the unit's.

    The backward pass then reaches the hook before any node that needs the weights, also those of
    an auxiliary loss that the unit has put aside. And an in-place operation on a view, which is
    what `nn.Linear` returns for a batch of sequences, would drop the hook.
    """

    def alias_of(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad:
            return tensor
        alias: torch.Tensor = _Alias.apply(tensor)
        alias.register_hook(lambda _: before_backward())
        return alias

    return replace_tensors(output, alias_of)


def may_hide_tensors(output: Any) -> bool:
    """Returns whether the unit's result is inside an object of some class, or was not returned."""
    if isinstance(output, tuple | list):
        return all(map(may_hide_tensors, output))
    if isinstance(output, dict):
        return all(map(may_hide_tensors, output.values()))
    return not isinstance(output, torch.Tensor)
