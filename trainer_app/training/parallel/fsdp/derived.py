"""Keeps track of the sharded tensors that the user's code has derived from the parameters.

Those are the parameters of a copy of the model, and attributes such as the weights that a hook has
put aside. For one rank to gather such a tensor, the others must know which is meant. So each gets
a number in the exchange, in an order that is the same on all ranks.
"""

import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from trainer_app.compat.torch import own_buffers
from trainer_app.distributed import shards
from trainer_app.training.parallel.fsdp.bundle import Bundle
from trainer_app.training.parallel.fsdp.exchange import Exchange

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class _Slot:
    """An attribute of a module, or an item of one.

    It is the module that is referred to weakly, since `module.to()` fails on such a parameter.
    """

    module: weakref.ref[nn.Module]
    name: str
    key: Hashable = None

    def tensor(self) -> DTensor | None:
        value: Any = getattr(self.module(), self.name, None)
        if self.key is not None and isinstance(value, dict):
            value = value.get(self.key)
        elif isinstance(self.key, int) and isinstance(value, list | tuple):
            value = value[self.key] if self.key < len(value) else None
        return value if shards.is_cut_or_replicated(value) else None

    def bundle(self) -> Bundle | None:
        tensor = self.tensor()
        return None if tensor is None else Bundle([tensor], None)


class DerivedTensors:
    """The slots in which such tensors have been seen."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._numbers: dict[_Slot, int] = {}

    def add_parameters(self, module: nn.Module, names: list[str]) -> None:
        """Notes those parameters of a copied module, which need not have them yet."""
        for name in names:
            self._add(_Slot(weakref.ref(module), name))

    def find_attributes(self, model: nn.Module) -> None:
        """Notes the attributes and buffers that are sharded, and the items of lists and dicts."""
        for module in model.modules():
            attributes = vars(module) | own_buffers(module)
            for name in sorted(attributes.keys() - _OF_EVERY_MODULE):
                for key in _keys_of_sharded(attributes[name]):
                    self._add(_Slot(weakref.ref(module), name, key))

    def current(self) -> Iterator[tuple[int, DTensor]]:
        """Yields each tensor that is in a slot now, with its number."""
        for slot, number in list(self._numbers.items()):
            if slot.module() is None:
                del self._numbers[slot]
            elif (tensor := slot.tensor()) is not None:
                yield number, tensor

    def _add(self, slot: _Slot) -> None:
        if slot not in self._numbers:
            self._numbers[slot] = self._exchange.add(slot.bundle, is_derived=True)


def _keys_of_sharded(value: Any) -> list[Hashable]:
    """Returns the keys of a container's items if it holds sharded tensors, or None for one."""
    if shards.is_spread(value):
        return [None]
    if isinstance(value, dict) and shards.is_spread(next(iter(value.values()), None)):
        return list(value)
    if isinstance(value, list | tuple) and value and shards.is_spread(value[0]):
        return list(range(len(value)))
    return []
