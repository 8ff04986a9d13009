"""Draws random numbers for a sharded tensor as for a whole one, as in `reset_parameters()`.

Hooks run with the same seed on every rank. Drawn shard by shard on the CPU, all shards would be
equal. So each rank draws all the numbers, and keeps those of its own rows.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainer_app.compat.fsdp import shard_of
from trainer_app.distributed import shards
from trainer_app.training.parallel.fsdp.tensor_trees import map_tensors, tensors_in

# Torch's operators that draw for each element by itself.
OPERATORS = (
    *("normal_", "uniform_", "bernoulli_", "exponential_", "random_"),
    *("normal", "bernoulli", "randn_like", "rand_like", "randint_like", "native_dropout"),
)


def draw(operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs such an operator, of which some argument is a DTensor."""
    first = next(filter(shards.is_spread, tensors_in([args, kwargs])))
    whole_args, whole_kwargs = map_tensors([args, kwargs], _whole)
    result = operator(*whole_args, **whole_kwargs)

    def own_part(whole: torch.Tensor) -> DTensor:
        return shards.spread_like(first, whole[shards.own_part(first)].clone())

    if result is whole_args[0]:  # It has worked in place.
        shard_of(first).copy_(shard_of(own_part(result).redistribute(placements=first.placements)))
        return first
    return map_tensors(result, own_part)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    if shards.is_cut(tensor):
        return shards.with_zeros_elsewhere(tensor)
    return tensor.full_tensor() if shards.is_spread(tensor) else tensor
