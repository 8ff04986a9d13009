"""Pickles the Python objects that a user's hook has put into a checkpoint, apart from the rest.

A DTensor inside such an object goes to the shards like any other, and the pickle has its number.
"""

import io
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch

from trainer_app.distributed.shards import is_spread

_read_tensor: ContextVar[Callable[[int], torch.Tensor]] = ContextVar("read_tensor")


def tensor_in_shards(number: int) -> torch.Tensor:
    """Stands for a DTensor in the pickle. Its module and name are part of the stored format."""
    return _read_tensor.get()(number)


def dump(objects: list[Any]) -> tuple[bytes, list[torch.Tensor]]:
    """Returns the objects as `torch.save` writes them, and the DTensors that it has left out."""
    left_out: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not is_spread(value):
                return NotImplemented
            left_out.append(value)
            return tensor_in_shards, (len(left_out) - 1,)

    file = io.BytesIO()
    torch.save(objects, file, pickle_module=SimpleNamespace(__name__="pickle", Pickler=Pickler))
    return file.getvalue(), left_out


def needing_trust(pickled: bytes) -> list[str]:
    """Returns the classes and functions for which `weights_only=True` refuses the pickle."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(pickled))
    return [name for name in names if name != f"{__name__}.{tensor_in_shards.__name__}"]


def load(pickled: bytes, trust: bool, read_tensor: Callable[[int], torch.Tensor]) -> list[Any]:
    """Returns the objects. Without `trust`, it raises UnpicklingError for any that can run code."""
    token = _read_tensor.set(read_tensor)
    try:
        with torch.serialization.safe_globals([tensor_in_shards]):
            return list(torch.load(io.BytesIO(pickled), "cpu", weights_only=not trust))
    finally:
        _read_tensor.reset(token)
