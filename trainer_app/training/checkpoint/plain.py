"""Turns a hyperparameter into data that `torch.load(weights_only=True)` opens, and masks it.

A value counts as plain only if a constructor can use the result as it would use the value.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from trainer_app.config import secrets
from trainer_app.config.attribute_dict import AttributeDict

_SCALAR_TYPES = (type(None), bool, int, float, complex, bytes)
_TORCH_TYPES = (torch.Tensor, torch.dtype, torch.device, torch.Size)


class NotPlain(Exception):
    """The value is or holds another Python object."""


def convert(value: Any, by_attribute: bool = False) -> Any:
    """Returns the value as plain data with its secrets masked, or raises `NotPlain`.

    A mapping that is read by attribute, such as a DictConfig, still can be. With `by_attribute`,
    every mapping can.
    """
    converted = _convert(value, str, by_attribute)
    text = _all_text(converted)
    if secrets.mask(text) == text:  # Masking each string of a long list would be slow.
        return converted
    return _convert(converted, secrets.mask, by_attribute)


def is_plain(value: Any) -> bool:
    """Returns whether `convert` takes the value."""
    try:
        _convert(value, str, by_attribute=False)
    except NotPlain:
        return False
    return True


def has_masks(converted: Any) -> bool:
    """Returns whether a secret has been masked in plain data."""
    return bool(secrets.masked_names(_all_text(converted)))


def is_read_by_attribute(value: Any) -> bool:
    """Returns whether a value is a dict whose entries are its attributes too."""
    if isinstance(value, OrderedDict) and vars(value):
        return True
    return isinstance(value, dict) and hasattr(type(value), "__getattr__")


def to_omegaconf(converted: Any) -> Any:
    """Returns a plain dict or list as a DictConfig or a ListConfig."""

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [literal(item) for item in value]
        if isinstance(value, str):
            return value.replace("${", r"\${")
        return value

    return OmegaConf.create(literal(converted), flags={"allow_objects": True})


def _convert(value: Any, change_text: Callable[[str], str], by_attribute: bool) -> Any:
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
        by_attribute = True
    if isinstance(value, np.generic):
        value = value.item()

    def inner(item: Any) -> Any:
        return _convert(item, change_text, by_attribute)

    if type(value) is str:
        return change_text(value)
    if type(value) in _SCALAR_TYPES or type(value) in _TORCH_TYPES:
        return value
    if type(value) in (list, tuple, set):
        return type(value)(inner(item) for item in value)
    if type(value) in (dict, OrderedDict) or is_read_by_attribute(value):
        entries = {inner(key): inner(item) for key, item in value.items()}
        if by_attribute or is_read_by_attribute(value):
            return AttributeDict(entries)
        return type(value)(entries)
    raise NotPlain


def _all_text(converted: Any) -> str:
    return "\n".join(_strings(converted))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings(list(value.items()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _strings(item)
