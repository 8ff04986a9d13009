"""Knows the parameters, and which other tensors hold copies of them, such as a weight average."""

import weakref
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

Storage = torch.UntypedStorage


def is_plain(value: Any) -> TypeGuard[torch.Tensor]:
    """Returns whether the value is a dense tensor on the CPU, of no subclass but Parameter."""
    if type(value) not in (torch.Tensor, nn.Parameter) or not value.is_cpu:
        return False
    if value.layout != torch.strided or value.is_quantized or value.is_nested:
        return False
    try:
        return value.untyped_storage().data_ptr() != 0
    except RuntimeError:  # It has no memory, like the tensors inside torch.func.
        return False


class Origins:
    """Goes by storages, since `p.data`, `p.detach()` and `state_dict()` are all other tensors.

    It keeps nothing alive.
    """

    def __init__(self) -> None:
        self._parameters = WeakIdKeyDictionary()  # used as a set
        self._sources = WeakIdKeyDictionary()  # for a storage, the parameters that it comes from

    def note(self, parameter: torch.Tensor) -> None:
        """Notes a parameter with its present storage."""
        self._parameters[parameter] = None
        self._sources_in(parameter.untyped_storage())[id(parameter)] = parameter

    def note_copy(self, source: Storage, copy: Storage) -> None:
        """Notes that `copy` comes from whichever parameters `source` comes from."""
        if source is not copy and self.is_known(source):
            self._sources_in(copy).update(self._sources[source])

    def is_known(self, storage: Storage) -> bool:
        """Returns whether the storage is a parameter's, or comes from one."""
        return storage in self._sources

    def parameters(self) -> list[torch.Tensor]:
        """Returns the parameters that have been noted, and still exist."""
        return list(self._parameters)

    def originals_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Returns the parameters of the tensor's shape of which it is an alias or a copy."""
        sources = self._sources.get(tensor.untyped_storage(), {})
        return [each for each in sources.values() if each.shape == tensor.shape]

    def _sources_in(self, storage: Storage) -> "weakref.WeakValueDictionary[int, torch.Tensor]":
        if storage not in self._sources:
            self._sources[storage] = weakref.WeakValueDictionary()
        return self._sources[storage]
