"""Finds and replaces the tensors that the user's objects hold, beside the layers' own parameters.

A Parameter cannot become a DTensor in place. So every reference to it has to be rewritten, such as
that in a list of parameter groups which `__init__` has made.
"""

import logging
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any
from weakref import ProxyTypes

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainer_app.compat.building import INITIAL_HYPERPARAMETERS

_DEEPEST = 8  # attributes and containers, below a callback or a layer
_LEAVES = (str, bytes, int, float, type(None), type, ModuleType, logging.Logger)
_LARGE = (pl.Trainer, pl.LightningDataModule, Dataset, DataLoader)
_NOT_SEARCHED: tuple[Any, ...] = (*_LEAVES, *ProxyTypes, *_LARGE)


@dataclass
class Held:
    """A tensor that is neither a parameter of the model nor a buffer of a layer with parameters."""

    path: str  # such as "EMA.shadow['net.weight']"
    tensor: torch.Tensor
    holder: Any  # the outermost nn.Module of which it is a parameter, or else its container
    is_in_model: bool  # and not in a callback


def find_held(model: nn.Module, callbacks: list[pl.Callback]) -> list[Held]:
    """Returns those of the model's layers and of the callbacks, in the same order on every rank."""
    return _Walk(model, callbacks, {}).found


def replace_held(
    model: nn.Module, callbacks: list[pl.Callback], replacements: Mapping[int, torch.Tensor]
) -> None:
    """Puts the replacements, given by the old tensors' ids, wherever those or their ids stand."""
    _Walk(model, callbacks, replacements)


def _whole_buffers(module: nn.Module) -> list[torch.Tensor]:
    """Returns the buffers that are never sharded, since a forward pass may update them by rank.

    The others are in layers without parameters, where they may be an average of the weights.
    """
    layers = [layer for layer in module.modules() if next(layer.parameters(), None) is not None]
    return [buffer for layer in layers for buffer in layer.buffers(recurse=False)]


class _Walk:
    def __init__(
        self,
        model: nn.Module,
        callbacks: list[pl.Callback],
        replacements: Mapping[int, torch.Tensor],
    ) -> None:
        self.found: list[Held] = []
        self._replacements = replacements
        self._seen = set(map(id, [*model.modules(), *model.parameters(), *_whole_buffers(model)]))
        self._is_in_model = True
        for path, layer in model.named_modules(prefix="model"):
            self._visit_attributes(layer, path, depth=0)
        self._is_in_model = False
        for callback in callbacks:
            self._visit(callback, type(callback).__name__, None, depth=0)

    def _visit(self, value: Any, path: str, holder: Any, depth: int) -> Any:
        """Returns what is to stand in the value's place."""
        if type(value) is int and value in self._replacements:
            return id(self._replacements[value])
        # By its type, since `isinstance` raises an error on a weak proxy whose object is gone.
        if issubclass(type(value), _NOT_SEARCHED) or depth > _DEEPEST:
            return value
        if isinstance(value, tuple | frozenset):
            return self._visit_immutable(value, path, depth + 1)
        if id(value) not in self._seen:
            self._seen.add(id(value))
            if isinstance(value, torch.Tensor):
                self.found.append(Held(path, value, holder, self._is_in_model))
            else:
                self._visit_inside(value, path, depth + 1)
        return self._replacements.get(id(value), value)

    def _visit_inside(self, owner: Any, path: str, depth: int) -> None:
        if isinstance(owner, nn.Module):
            self._visit_module(owner, path, depth)
        elif isinstance(owner, dict):
            self._visit_dict(owner, path, depth)
        elif isinstance(owner, list | deque):
            for number, item in enumerate(list(owner)):
                if (new := self._visit(item, f"{path}[{number}]", owner, depth)) is not item:
                    owner[number] = new
        elif isinstance(owner, set):
            before = frozenset(owner)
            if (after := self._visit_immutable(before, path, depth)) is not before:
                owner.clear()
                owner.update(after)
        elif isinstance(owner, FunctionType):
            self._visit_closure(owner, path, depth)
        elif type(owner).__dictoffset__:  # It has attributes, whatever its __getattr__ does.
            self._visit_attributes(owner, path, depth)

    def _visit_module(self, module: nn.Module, path: str, depth: int) -> None:
        self._seen.update(map(id, [*module.modules(), *_whole_buffers(module)]))
        for name, parameter in module.named_parameters(prefix=path):
            self._visit(parameter, name, module, depth)
        for name, layer in module.named_modules(prefix=path):
            self._visit_attributes(layer, name, depth)

    def _visit_attributes(self, owner: Any, path: str, depth: int) -> None:
        attributes = vars(owner)
        for name, value in list(attributes.items()):
            if name != INITIAL_HYPERPARAMETERS:
                new = self._visit(value, f"{path}.{name}", attributes, depth)
                if new is not value:
                    attributes[name] = new

    def _visit_dict(self, owner: dict[Any, Any], path: str, depth: int) -> None:
        items = []
        has_changed = False
        for key, value in list(owner.items()):
            label = repr(key) if isinstance(key, str) else "..."
            new_key = self._visit(key, path, owner, depth)
            new_value = self._visit(value, f"{path}[{label}]", owner, depth)
            items.append((new_key, new_value))
            has_changed = has_changed or new_key is not key or new_value is not value
        if has_changed:
            owner.clear()
            for key, value in items:
                owner[key] = value

    def _visit_immutable(self, owner: Any, path: str, depth: int) -> Any:
        items = [self._visit(item, f"{path}[...]", owner, depth) for item in owner]
        if all(new is old for new, old in zip(items, owner, strict=True)):
            return owner
        if hasattr(owner, "_fields"):  # a named tuple
            return type(owner)(*items)
        return type(owner)(items)

    def _visit_closure(self, function: FunctionType, path: str, depth: int) -> None:
        names = function.__code__.co_freevars
        for name, cell in zip(names, function.__closure__ or (), strict=True):
            value = None
            with suppress(ValueError):  # it has none yet
                value = cell.cell_contents
            if (new := self._visit(value, f"{path}'s {name}", function, depth)) is not value:
                cell.cell_contents = new
