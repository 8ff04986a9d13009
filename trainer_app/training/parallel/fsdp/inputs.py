"""Gives FSDP2 a unit's input tensors, and the unit its own arguments.

FSDP2 puts a hook on each input, to learn when the unit's backward pass has ended. For that it
would copy the lists and dicts among the arguments, and what the unit adds to one, such as an
auxiliary loss, would be lost.
"""

from collections.abc import Sequence
from typing import Any

import torch

from trainer_app.distributed import shards
from trainer_app.training.parallel.fsdp.tensor_trees import replace_tensors


@torch.compiler.disable
def needing_gradients(arguments: Any) -> list[torch.Tensor]:
    """Returns each such tensor once."""
    found = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not shards.is_spread(tensor) and tensor.requires_grad:
            found[id(tensor)] = tensor
        return tensor

    replace_tensors(arguments, note)
    return list(found.values())


@torch.compiler.disable
def exchanged(arguments: Any, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> Any:
    """Returns the arguments with the new tensors in the places of the old."""
    by_id = dict(zip(map(id, old), new, strict=True))
    return replace_tensors(arguments, lambda tensor: by_id.get(id(tensor), tensor))
