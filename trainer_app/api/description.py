"""Describes a given object in plain values, which stand for it in the run's config.

A resume compares them as it compares a config's arguments, and refuses a change by name.
"""

import inspect
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

_MAX_ITEMS = 100
_MAX_TEXT = 1000
_OUR_NAMES = ("key", "class")
_NOT_PLAIN = object()


def describe(value: Any) -> dict[str, Any]:
    """Returns the object's class, its plain arguments, and its size."""
    description: dict[str, Any] = {"class": type(value).__name__}
    if isinstance(value, DataLoader):
        return description | {"dataset": describe(value.dataset)}
    for name, argument in _plain(_arguments(value)).items():
        if name not in _OUR_NAMES:
            description[name] = argument
    if isinstance(value, torch.nn.Module):
        parameters = [each for each in value.parameters() if not is_lazy(each)]
        description["parameter_count"] = sum(each.numel() for each in parameters)
    elif isinstance(value, Dataset) and isinstance(value, Sized):
        with suppress(TypeError, NotImplementedError):
            description["sample_count"] = len(value)
    return description


def _arguments(value: Any) -> dict[str, Any]:
    """Returns the hyperparameters, and the attributes that are named after an argument."""
    attributes = getattr(value, "__dict__", {})
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a built-in may have no signature
        names = list(inspect.signature(type(value).__init__).parameters)
    arguments = {name: attributes[name] for name in names if name in attributes}
    hyperparameters = getattr(value, "hparams", {})
    if isinstance(hyperparameters, Mapping):
        return dict(hyperparameters) | arguments
    return arguments


def _plain(value: Any) -> Any:
    """Returns a value as a config can hold it, less the parts that it cannot."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, float):  # NumPy's
        return float(value)
    if type(value) is str and len(value) <= _MAX_TEXT and "${" not in value and value != "???":
        return value
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, Mapping) and len(value) <= _MAX_ITEMS:
        names = [name for name in value if isinstance(name, str) and not name.startswith("_")]
        entries = {name: _plain(value[name]) for name in names}
        return {name: entry for name, entry in entries.items() if entry is not _NOT_PLAIN}
    if isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS:
        items = [_plain(item) for item in value]
        if not any(item is _NOT_PLAIN for item in items):
            return items
    return _NOT_PLAIN
