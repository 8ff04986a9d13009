"""Finds the copies of a model's weights that were made before it is sharded, such as an average.

Each is spread as its original is, so that the two can be combined shard by shard.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from trainer_app.compat.fsdp import own_parameters
from trainer_app.training.building.builder import Builder
from trainer_app.training.checkpoint.pieces import is_ordinary
from trainer_app.training.parallel.fsdp.held import Held
from trainer_app.training.parallel.fsdp.starting_values import Fingerprint, fingerprint


@dataclass
class Copy:
    """A tensor, and the name of the parameter that it is a copy of."""

    held: Held
    original: str


def find_copies(model: nn.Module, held: list[Held], builder: Builder) -> list[Copy]:
    """Returns those that the builder saw being made, and those that only their values give away.

    The latter came through a pickle, as the objects of `trainer_app.run` do.
    """
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    by_holder: dict[int, list[Held]] = {}
    for each in held:
        if is_ordinary(each.tensor) and not each.tensor.is_meta:
            by_holder.setdefault(id(each.holder), []).append(each)

    by_values = _ByValues(model)
    copies = []
    for siblings in by_holder.values():
        seen_being_made = []
        for each in siblings:
            originals = [names.get(id(tensor)) for tensor in builder.originals_of(each.tensor)]
            if original := next(filter(None, originals), None):
                seen_being_made.append(Copy(each, original))
        copies += seen_being_made or by_values.copies_among(siblings)
    return copies


class _ByValues:
    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self._shapes = {parameter.shape for parameter in self._parameters.values()}
        self._buffer_keys = tuple(f"[{name!r}]" for name, _ in model.named_buffers())
        self._names: dict[Fingerprint, str] = {}

    def copies_among(self, siblings: list[Held]) -> list[Copy]:
        """Returns the tensors that equal a parameter, unless that may be chance, as with zeros."""
        copies = []
        for each in siblings:
            if each.tensor.shape in self._shapes and not each.path.endswith(self._buffer_keys):
                original = self._name_of(each.tensor)
                if original:
                    copies.append(Copy(each, original))
        if all(_may_be_constant(copy.held.tensor) for copy in copies):
            return []
        return copies

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        if not self._names:
            self._names = {fingerprint(each): name for name, each in self._parameters.items()}
        return self._names.get(fingerprint(tensor))


def _may_be_constant(tensor: torch.Tensor) -> bool:
    first = tensor.detach().flatten()[:1024]
    return bool((first == first[:1]).all())


def callable_copies(
    model: nn.Module, copies: list[Copy], spread: Mapping[int, torch.Tensor], device: torch.device
) -> list[nn.Module]:
    """Returns the modules whose parameters are to be gathered when the model's code uses them.

    `spread` has the DTensors, by the ids of the tensors that they replace.
    A copied module's buffers join its parameters on the device. The model's loose copies, such as
    the anchors of a penalty, are put into a module of their own.
    """
    modules = {}
    loose = nn.Module()
    buffers = set(map(id, model.buffers()))  # which a conversion replaces
    for number, copy in enumerate(copies):
        held = copy.held
        if isinstance(held.holder, nn.Module):
            modules[id(held.holder)] = held.holder
        elif held.is_in_model and id(spread[id(held.tensor)]) not in buffers:
            own_parameters(loose)[str(number)] = spread[id(held.tensor)]
    for module in modules.values():
        for layer in module.modules():
            for name, buffer in list(layer.named_buffers(recurse=False)):
                setattr(layer, name, buffer.to(device))
    if own_parameters(loose):
        return [*modules.values(), loose]
    return list(modules.values())
