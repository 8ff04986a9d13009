"""Copies the tensors of a batch that something is about to change in place."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection


@runtime_checkable
class _Movable(Protocol):
    """A tensor, or a batch that moves itself to a device. Lightning never looks inside those."""

    def to(self, device: torch.device) -> Any: ...


def copy_arrays(batch: Any) -> Any:
    """Returns the batch with a copy of each tensor and array in its lists, dicts and the like."""

    def copy_one(array: Any) -> Any:
        if isinstance(array, torch.Tensor):
            return array.clone()
        if isinstance(array, np.ndarray):
            return array.copy()
        return array

    return apply_to_collection(batch, (_Movable, np.ndarray), copy_one, allow_frozen=True)
