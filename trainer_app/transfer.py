"""Moves a batch to its device, and remembers the CPU originals of its integer tensors.

A recipe can then count its labels on the CPU. To read a count from the device would make the CPU
wait for it.
"""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from trainer_app.compat.torch import edit_count

# For each tensor that was moved: its original, and its own edit count just after the move.
_originals = WeakTensorKeyDictionary()


@runtime_checkable
class _Movable(Protocol):
    """An object that moves itself, as Lightning lets any part of a batch do."""

    def to(self, device: torch.device) -> Any:
        """Returns the object on the device."""


def to_device(batch: Any, device: torch.device) -> Any:
    """Returns the batch on the device, as Lightning's `move_data_to_device` does.

    While gradients are enabled, it also remembers the originals for `count_on_host`.
    """
    if device.type == "cpu" or not torch.is_grad_enabled():
        return move_data_to_device(batch, device)
    return apply_to_collection(batch, (Tensor, _Movable), _move_and_remember, device)


@torch.compiler.disable
def count_on_host(count: Callable[[Tensor], Any], labels: Tensor, on_device: Any) -> Any:
    """Returns `count(labels)`, computed from the labels' original on the CPU.

    If they have no original, or have been changed in place since the move, it returns `on_device`,
    which is the same count as the caller has computed it on the device.
    """
    original = original_of(labels)
    if original is None:
        return on_device
    return count(original)


def original_of(moved: Tensor) -> Tensor | None:
    """Returns the tensor's original on the CPU, or None if it has none or has changed since."""
    original, edits_after_move = _originals.get(moved, (None, None))
    if original is None or edit_count(moved) != edits_after_move:
        return None
    return original


def _move_and_remember(item: Any, device: torch.device) -> Any:
    moved = move_data_to_device(item, device)
    if isinstance(item, Tensor) and item.is_cpu and not item.is_floating_point():
        _originals[moved] = (item, edit_count(moved))
    return moved
