"""Gives a hook the whole of a sharded tensor where it asks for numbers, or pickles one.

Torch's own `gradient.norm().item()` returns the norm of this rank's shard, and `torch.save` writes
that shard alone, both without an error.
"""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from trainer_app.compat.fsdp import shard_of, subclasses_ignored
from trainer_app.distributed import shards
from trainer_app.training.parallel.fsdp.exchange import Exchange
from trainer_app.training.parallel.fsdp.lending import Lender


class WholeValues:
    """One rank may ask for a weight by itself. For anything else, all ranks must ask."""

    def __init__(self, lender: Lender, exchange: Exchange) -> None:
        self._lender = lender
        self._exchange = exchange

    def of(self, tensor: DTensor) -> torch.Tensor:
        """Returns the tensor as an ordinary one, without a graph."""
        with subclasses_ignored():
            if tensor.placements == (Replicate(),):
                return shard_of(tensor).detach()
            if shards.is_cut(tensor):
                for number, known in self._lender.numbered():
                    if _is_alias(tensor, known):
                        return self._lender.gather(known, number)
            self._exchange.meet()
            return tensor.full_tensor().detach().clone()

    def to_pickle(self, tensor: DTensor) -> torch.Tensor:
        """Does the same on the host, so that the device need not hold all that a file does."""
        whole = self.of(tensor).to("cpu", copy=True)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(whole, tensor.requires_grad)
        return whole


def _is_alias(tensor: DTensor, other: DTensor) -> bool:
    is_alike = (tensor.shape, tensor.dtype, tensor.device) == (
        other.shape,
        other.dtype,
        other.device,
    )
    return is_alike and shard_of(tensor).is_set_to(shard_of(other))
