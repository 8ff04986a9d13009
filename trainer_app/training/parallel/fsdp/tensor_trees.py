"""Finds the tensors among the arguments or the results of a function."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import torch


def map_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """Returns the value with the function applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(item, function) for item in value])
    if type(value) is dict:
        return {key: map_tensors(item, function) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Returns those tensors."""
    tensors: list[torch.Tensor] = []
    map_tensors(value, tensors.append)
    return tensors


def replace_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Does what `map_tensors` does, in place, since the user's code may hold the containers too."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, tuple):
        items = [replace_tensors(item, function) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list | dict):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := replace_tensors(item, function)) is not item:
                value[key] = new
    elif is_dataclass(value) and not isinstance(value, type):
        replace_tensors(getattr(value, "__dict__", None), function)
    return value
