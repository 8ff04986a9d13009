"""A checkpoint's content as plain data, and as a copy that training can run on past."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from trainer_app.config import secrets

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_PLAIN = (type(None), bool, int, float, str, bytes, torch.Tensor, torch.dtype, torch.device)


def _plain(value: Any) -> Any:
    """Raises TypeError for what `torch.load(weights_only=True)` would refuse."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if type(value) not in _PLAIN:
        raise TypeError(value)
    return value


def is_plain_data(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` would open it."""
    try:
        _plain(value)
    except TypeError:
        return False
    return True


def simplify(checkpoint: dict[str, Any]) -> list[str]:
    """Leaves out the hyperparameters that are not plain data, and returns their names."""
    left_out = []
    for key in filter(checkpoint.__contains__, _HYPERPARAMETERS):
        kept = {}
        for name, value in checkpoint[key].items():
            try:
                kept[name] = secrets.mask(_plain(value))
            except TypeError:
                left_out.append(str(name))
        checkpoint[key] = kept
    for key in "hparams_type", "datamodule_hparams_type":
        checkpoint.pop(key, None)
    return left_out


def rebuilt(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A deep copy with each tensor changed, and with Python's numbers for NumPy's."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        made = copy.copy(value)  # keeps a state dict's class and its _metadata
        for key, item in value.items():
            made[key] = rebuilt(item, change)
        return made
    if type(value) in (list, tuple):
        return type(value)(rebuilt(item, change) for item in value)
    return value.item() if isinstance(value, np.generic) else copy.deepcopy(value)


def tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    rebuilt(value, found.append)
    return found


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    )


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def _buffer(tensor: torch.Tensor) -> torch.Tensor:
    with torch.cuda.device_of(
        tensor
    ):  # in a new thread, pinning would start the first GPU, which may be another's
        return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)


class Copier:
    """Holds one copy on the host, and reuses its memory: fresh pages cost many times more than the copying."""

    def __init__(self) -> None:
        self._buffers: defaultdict[Any, list[torch.Tensor]] = defaultdict(list)

    def reserve(self, state: list[torch.Tensor]) -> None:
        """Takes the pages for a copy of these. It reads no value, so training may go on beside it."""
        for tensor in filter(_is_plain, state):
            self._buffers[_form(tensor)].append(_buffer(tensor).zero_())

    def copy(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        spare, self._buffers = self._buffers, defaultdict(list)
        copies: dict[Any, torch.Tensor] = {}  # tied weights stay one tensor

        def one(tensor: torch.Tensor) -> torch.Tensor:
            if not _is_plain(tensor):
                return tensor.detach().to("cpu", copy=True)
            form = _form(tensor)
            key = tensor.device, tensor.data_ptr(), form
            if key not in copies:
                buffer = spare[form].pop() if spare[form] else _buffer(tensor)
                self._buffers[form].append(buffer)
                copies[key] = buffer.copy_(tensor.detach(), non_blocking=True)
            return copies[key]

        made: dict[str, Any] = rebuilt(checkpoint, one)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return made
