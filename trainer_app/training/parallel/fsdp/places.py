"""The attributes of the user's modules in which a parameter stands."""

from collections.abc import Iterable

import torch
from torch import nn

from trainer_app.compat.fsdp import own_parameters

Place = tuple[nn.Module, str]


def places_by_id(model: nn.Module) -> dict[int, list[Place]]:
    """Returns the places of each parameter. A tied one has several."""
    places: dict[int, list[Place]] = {}
    for module in model.modules():
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                places.setdefault(id(parameter), []).append((module, name))
    return places


def show(places: Iterable[Place], tensor: torch.Tensor) -> None:
    """Puts the tensor into those places."""
    for module, name in places:
        if type(module).__setattr__ is nn.Module.__setattr__:
            own_parameters(module)[name] = tensor
        else:  # A recurrent layer, for one, keeps a second reference.
            setattr(module, name, tensor)
