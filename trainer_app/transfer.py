"""Moves a batch to its device, and keeps its labels at hand on the host: to count them there, nothing waits."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from trainer_app.compat.torch import edit_count

_originals = WeakTensorKeyDictionary()


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: torch.device) -> Any: ...


def to_device(batch: Any, device: torch.device) -> Any:
    def one(item: Any) -> Any:
        moved = move_data_to_device(item, device)
        if isinstance(item, Tensor) and item.is_cpu and not item.is_floating_point():
            _originals[moved] = item, edit_count(moved)
        return moved

    if device.type == "cpu" or not torch.is_grad_enabled():
        return move_data_to_device(batch, device)
    return apply_to_collection(batch, (Tensor, _Movable), one)


@torch.compiler.disable
def count_on_host(count: Callable[[Tensor], Any], labels: Tensor, on_device: Tensor) -> Any:
    """`count(labels)` from their original. Where they have none, or have changed since, that is `on_device`."""
    original, edits = _originals.get(labels, (None, None))
    return count(original) if original is not None and edits == edit_count(labels) else on_device
