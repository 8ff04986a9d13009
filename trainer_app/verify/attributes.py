"""The state that a module or a callback holds beside its parameters."""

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

from trainer_app.verify.digests import GENERATORS, SCALARS, digest
from trainer_app.verify.trace import RANDOM


@dataclass
class Attribute:
    owner: object
    name: str

    @property
    def value(self) -> Any:
        return getattr(self.owner, self.name, None)


@cache
def _lightnings() -> set[str]:
    return {*vars(pl.LightningModule()), "_hparams", "_hparams_initial", "_hparams_name"}


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | deque):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*SCALARS, torch.Tensor, np.ndarray)) and not isinstance(
        value, nn.Parameter
    )


def find(module: nn.Module, callbacks: Iterable[pl.Callback] = ()) -> dict[str, Attribute]:
    """Plain data, buffers and random generators, by dotted name. A generator's name ends in `RANDOM`."""
    owners: list[tuple[str, Any]] = [
        (n, each) for n, each in module.named_modules() if not isinstance(each, Metric)
    ]
    owners += [(type(each).__name__, each) for each in callbacks]
    found = {}
    for prefix, owner in owners:
        buffers = dict(owner.named_buffers(recurse=False)) if isinstance(owner, nn.Module) else {}
        for name, value in (vars(owner) | buffers).items():
            if name not in _lightnings() and (isinstance(value, GENERATORS) or _is_data(value)):
                found[f"{prefix}.{name}".lstrip(".") + RANDOM * isinstance(value, GENERATORS)] = (
                    Attribute(owner, name)
                )
    return found


def digests(attributes: dict[str, Attribute]) -> dict[str, str]:
    return {name: digest(attribute.value) for name, attribute in attributes.items()}
