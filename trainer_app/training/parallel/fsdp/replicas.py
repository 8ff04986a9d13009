"""Ordinary parameters that stand for the replicated ones in a pass, and share their memory."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from trainer_app.compat.fsdp import shard_of, subclasses_ignored


class Replicas:
    """Each collects this rank's own gradient, which `Gradients` then averages."""

    def __init__(self) -> None:
        self._by_id: dict[int, nn.Parameter] = {}

    def of(self, parameter: DTensor) -> nn.Parameter:
        """Returns the replica of one of the model's parameters."""
        with subclasses_ignored():
            is_trained = parameter.requires_grad
        values = shard_of(parameter).detach()
        if id(parameter) not in self._by_id:
            with torch.inference_mode(False):
                self._by_id[id(parameter)] = nn.Parameter(values, is_trained)
        replica = self._by_id[id(parameter)]
        if replica.data_ptr() != values.data_ptr():
            replica.data = values
        replica.requires_grad_(is_trained)
        return replica

    def keep_changes(self, parameter: DTensor) -> None:
        """Copies back a replica whose `.data` was set."""
        replica = self._by_id[id(parameter)]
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
