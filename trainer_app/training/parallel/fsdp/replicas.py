"""Ordinary parameters that stand for the replicated ones in a pass, and share their memory."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from trainer_app.compat.fsdp import shard_of, subclasses_ignored
from trainer_app.training.parallel.fsdp.stand_ins import keep_freezing, stand_in_for


class Replicas:
    """Each collects this rank's own gradient, which `Gradients` then averages."""

    def __init__(self, on_gradient: Callable[[DTensor, torch.Tensor], None]) -> None:
        self._on_gradient = on_gradient
        self._by_id: dict[int, nn.Parameter] = {}

    def of(self, parameter: DTensor) -> nn.Parameter:
        """Returns the replica of one of the model's parameters."""
        with subclasses_ignored():
            is_trained = parameter.requires_grad
        values = shard_of(parameter).detach()
        if id(parameter) not in self._by_id:
            with torch.inference_mode(False):
                self._by_id[id(parameter)] = nn.Parameter(values, is_trained)
                on_gradient = partial(self._on_gradient, parameter)
                stand_in_for(parameter, self._by_id[id(parameter)], on_gradient)
        replica = self._by_id[id(parameter)]
        if replica.data_ptr() != values.data_ptr():
            replica.data = values
        replica.requires_grad_(is_trained)
        return replica

    def keep_changes(self, parameter: DTensor) -> None:
        """Copies back a replica whose `.data` was set, or that was frozen or thawed."""
        replica = self._by_id[id(parameter)]
        keep_freezing(parameter, replica)
        if replica.data_ptr() != shard_of(parameter).data_ptr():
            shard_of(parameter).detach().copy_(replica.detach())

    def take_gradients(self) -> dict[int, torch.Tensor]:
        """Returns this rank's gradients by the ids of the parameters, and clears them."""
        gradients = {}
        for key, replica in self._by_id.items():
            if replica.grad is not None:
                gradients[key] = replica.grad
                replica.grad = None
        return gradients
