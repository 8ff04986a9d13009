"""Tells plain data from other content of a checkpoint, and copies one so that training can go on.

Plain data is what `torch.load(weights_only=True)` opens.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from trainer_app.distributed import shards
from trainer_app.distributed.device import Device
from trainer_app.training.checkpoint import host_buffers

_PLAIN_TYPES = (type(None), bool, int, float, str, bytes, torch.Tensor, torch.dtype, torch.device)


# Plain data


def is_plain_data(value: Any) -> bool:
    """Returns whether a value is plain data, or can be turned into it."""
    try:
        _to_plain_data(value)
    except TypeError:
        return False
    return True


def _to_plain_data(value: Any) -> Any:
    """Returns the value as plain data, or raises TypeError."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {_to_plain_data(key): _to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_plain_data(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_to_plain_data(item) for item in value)
    if type(value) not in _PLAIN_TYPES and not shards.is_spread(value):
        raise TypeError(value)
    return value


# Copies


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Returns a deep copy with `change(tensor)` in the place of each tensor.

    NumPy's scalars become Python's.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        new_dict = copy.copy(value)  # This keeps a state dict's class and its _metadata.
        for key, item in value.items():
            new_dict[key] = map_tensors(item, change)
        return new_dict
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    return copy.deepcopy(value)


def tensors(value: Any) -> list[torch.Tensor]:
    """Returns the tensors in nested dicts, lists and tuples, in their order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if type(value) in (list, tuple):
        return [tensor for item in value for tensor in tensors(item)]
    return []


class Copier:
    """Copies checkpoints to the CPU, each into the memory of the one before.

    Fresh pages cost many times more than the copying does. So a copy is valid only until the next.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: defaultdict[Any, list[torch.Tensor]] = defaultdict(list)  # by `_buffer_kind`

    def reserve(self, state: list[torch.Tensor]) -> None:
        """Takes the pages for a copy of these tensors.

        It reads none of their values, so training may go on beside it.
        """
        for buffer in self._take_buffers(state).values():
            buffer.zero_()

    def copy(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Returns a deep copy with its tensors on the CPU. Tied weights stay one tensor."""
        buffers = self._take_buffers(tensors(checkpoint))
        filled = set()

        def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
            if not _fits_a_buffer(tensor):
                return tensor.detach().to("cpu", copy=True)
            memory = _memory_of(tensor)
            if memory not in filled:
                filled.add(memory)
                buffers[memory].copy_(tensor.detach(), non_blocking=self._device.pins_memory)
            return buffers[memory]

        copied: dict[str, Any] = map_tensors(checkpoint, copy_tensor)
        self._device.synchronize()  # The copies from a GPU did not block.
        return copied

    def _take_buffers(self, state: list[torch.Tensor]) -> dict[Any, torch.Tensor]:
        """Returns a buffer for each tensor, by `_memory_of`. It keeps those, and no others."""
        by_memory = {_memory_of(tensor): tensor for tensor in state if _fits_a_buffer(tensor)}
        buffers = {}
        lacking = {}
        for memory, tensor in by_memory.items():
            if free := self._buffers[_buffer_kind(tensor)]:
                buffers[memory] = free.pop()
            else:
                lacking[memory] = tensor
        self._buffers.clear()
        new_buffers = host_buffers.allocate_like(list(lacking.values()), self._device)
        buffers.update(zip(lacking, new_buffers, strict=True))
        for memory, tensor in by_memory.items():
            self._buffers[_buffer_kind(tensor)].append(buffers[memory])
        return buffers


def _fits_a_buffer(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is an ordinary one, which `copy_` reproduces in full."""
    if type(tensor) is not torch.Tensor:
        return False
    return tensor.layout == torch.strided and not tensor.is_quantized


def _buffer_kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Returns what tensors must have in common for one buffer to serve each of them."""
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Returns what is the same for tied weights, and differs for any other two tensors."""
    return tensor.data_ptr(), *_buffer_kind(tensor)
