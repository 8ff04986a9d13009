"""Finds the state that a module or a callback holds beside its parameters."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torchmetrics import Metric

from trainer_app.compat.lightning_patches import HYPERPARAMETER_ATTRIBUTES
from trainer_app.verify.digests import GENERATORS, SCALARS, digest
from trainer_app.verify.trace import GENERATOR_SUFFIX


@dataclass
class Attribute:
    """Refers to an attribute of an object, whose value may be replaced later."""

    owner: object
    name: str

    @property
    def value(self) -> Any:
        """The current value, or None if the attribute has been deleted."""
        return getattr(self.owner, self.name, None)


def find(module: nn.Module, callbacks: Iterable[pl.Callback] = ()) -> dict[str, Attribute]:
    """Returns the plain data, the buffers and the random generators, by dotted name.

    A generator's name ends in `GENERATOR_SUFFIX`.
    """
    attributes = {}
    for prefix, owner in _named_owners(module, callbacks):
        for name, value in _user_attributes(owner).items():
            dotted_name = f"{prefix}.{name}".lstrip(".")
            if isinstance(value, GENERATORS):
                attributes[dotted_name + GENERATOR_SUFFIX] = Attribute(owner, name)
            elif _is_plain_data(value):
                attributes[dotted_name] = Attribute(owner, name)
    return attributes


def digests(attributes: dict[str, Attribute]) -> dict[str, str]:
    """Returns the digest of each attribute's current value."""
    return {name: digest(attribute.value) for name, attribute in attributes.items()}


def _named_owners(module: nn.Module, callbacks: Iterable[pl.Callback]) -> list[tuple[str, object]]:
    """Returns the submodules that are not metrics, and the callbacks, each with its name."""
    owners: list[tuple[str, object]] = []
    for name, submodule in module.named_modules():
        if not isinstance(submodule, Metric):
            owners.append((name, submodule))
    for callback in callbacks:
        owners.append((type(callback).__name__, callback))
    return owners


def _user_attributes(owner: object) -> dict[str, Any]:
    """Returns an object's attributes and buffers, without those that Lightning puts there."""
    values = dict(vars(owner))
    if isinstance(owner, nn.Module):
        values.update(owner.named_buffers(recurse=False))
    return {name: value for name, value in values.items() if name not in _lightning_attributes()}


@cache
def _lightning_attributes() -> set[str]:
    return {*vars(pl.LightningModule()), *HYPERPARAMETER_ATTRIBUTES}


def _is_plain_data(value: Any) -> bool:
    """Returns whether it holds only scalars, arrays and tensors that are not parameters."""
    if isinstance(value, dict):
        return all(_is_plain_data(item) for item in value.values())
    if isinstance(value, list | tuple | set | deque):
        return all(_is_plain_data(item) for item in value)
    if isinstance(value, nn.Parameter):
        return False
    return isinstance(value, (*SCALARS, torch.Tensor, np.ndarray))
