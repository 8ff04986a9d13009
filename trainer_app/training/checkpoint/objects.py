"""Pickles hyperparameters that are Python objects, with their tensors kept apart."""

import io
import math
import pickle
from pathlib import PurePath
from typing import Any, TypedDict

import torch
from torch import nn
from torchmetrics import Metric

from trainer_app.config import secrets
from trainer_app.distributed import shards
from trainer_app.training.checkpoint.pretrained import without_compile_prefix
from trainer_app.training.parallel.fsdp.access import is_addition

_MAX_BYTES = 16 * 2**20  # of an object that every save pickles; a larger one is likely a data set
_PROTOCOL = 2  # torch.save's


class Pickled(TypedDict):
    """An object as plain data. Checkpoints store it, so these names must not change."""

    content: bytes
    tensors: list[torch.Tensor]


def dump(value: Any, owner: object = None) -> Pickled | None:
    """Returns the pickled value. None if it is too large, holds a secret or cannot be pickled.

    Of the owner's submodules it keeps only the public attributes, as the state dict has the rest.
    """
    pickler = _Pickler(_submodules(owner), _MAX_BYTES)
    if not pickler.try_dump(value):
        return None
    tensors = [tensor.detach().to("cpu", copy=True) for tensor in pickler.tensors]
    return Pickled(content=pickler.file.getvalue(), tensors=tensors)


def load(pickled: Pickled, owner: object = None) -> Any:
    """Undoes `dump`, and sets the attributes of the owner's submodules. This can run any code.

    It raises KeyError if the owner lacks a submodule that it had then.
    """
    return _Unpickler(pickled, _submodules(owner)).load()


def are_same(first: Pickled, second: Pickled) -> bool:
    """Returns whether one object was in the same state both times that it was dumped."""
    if first["content"] != second["content"]:
        return False
    pairs = zip(first["tensors"], second["tensors"], strict=True)
    return all(one.to_dense().equal(other.to_dense()) for one, other in pairs)


def can_be_saved(value: Any) -> bool:
    """Returns whether torch.save can write a value of any size, and would write no secret."""
    return _Pickler({}, math.inf).try_dump(value)


def _submodules(owner: object) -> dict[str, nn.Module]:
    """Returns them by the names that they have whether or not a hook has compiled one."""
    if not isinstance(owner, nn.Module):
        return {}
    # A compiled layer comes after its wrapper, and so takes the wrapper's place.
    return {without_compile_prefix(f".{name}."): module for name, module in owner.named_modules()}


def _public_attributes(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Returns those of the module and of each one inside it. A metric's are only its counts."""
    attributes = {}
    for path, inner in _submodules(module).items():
        if not isinstance(inner, Metric):
            attributes[path] = {
                name: value
                for name, value in vars(inner).items()
                if not name.startswith("_") and name != "training" and not is_addition(value)
            }
    return attributes


class _LimitedFile(io.BytesIO):
    """Ends the pickling of a large object early."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self._bytes_left = limit

    def count(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise pickle.PicklingError("the object is too large")

    def write(self, content: Any) -> int:
        self.count(len(content))
        return super().write(content)


class _Pickler(pickle.Pickler):
    """Writes references in place of tensors and of the given submodules."""

    def __init__(self, submodules: dict[str, nn.Module], limit: float) -> None:
        self.file = _LimitedFile(limit)
        super().__init__(self.file, _PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self._tensor_numbers: dict[int, int] = {}
        self._submodule_names = {id(module): name for name, module in submodules.items()}
        self._texts: list[str] = []

    def try_dump(self, value: Any) -> bool:
        """Returns whether the value could be pickled, and holds no secret."""
        try:
            self.dump(value)
        except Exception:  # An object's own __reduce__ or __getstate__ may raise anything.
            return False
        text = "\n".join(self._texts)
        # A mask stands in the value itself where the secret's variable is not set.
        return not secrets.masked_names(secrets.mask(text))

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, str | PurePath):
            self._texts.append(str(value))
        if id(value) in self._submodule_names:
            return "submodule", self._submodule_names[id(value)], _public_attributes(value)
        if not isinstance(value, torch.Tensor):
            return None
        if shards.is_spread(value):
            raise pickle.PicklingError("this rank has only a shard of the tensor")
        if id(value) not in self._tensor_numbers:
            self.file.count(value.numel() * value.element_size())
            self._tensor_numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        number = self._tensor_numbers[id(value)]
        if isinstance(value, nn.Parameter):
            return "parameter", number, value.requires_grad
        return "tensor", number


class _Unpickler(pickle.Unpickler):
    """Follows the references that `_Pickler` has written."""

    def __init__(self, pickled: Pickled, submodules: dict[str, nn.Module]) -> None:
        super().__init__(io.BytesIO(pickled["content"]))
        self._tensors = list(pickled["tensors"])
        self._submodules = submodules

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case "submodule", name, attributes:
                inner = _submodules(self._submodules[name])
                for path, values in attributes.items():
                    vars(inner[path]).update(values)
                return self._submodules[name]
            case "parameter", number, requires_grad:
                if not isinstance(self._tensors[number], nn.Parameter):  # tied ones stay one
                    self._tensors[number] = nn.Parameter(self._tensors[number], requires_grad)
                return self._tensors[number]
            case "tensor", number:
                return self._tensors[number]
        raise pickle.UnpicklingError(f"unknown reference {reference}")
