"""Finishes a sum, a norm or a maximum over shards at once, so that every rank has the result.

Torch leaves each rank with a partial result, and combines those when it thinks that it must. It
sometimes thinks so too late: `weight.norm(dim=0).sum()` is then wrong without an error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainer_app.compat.fsdp import run_by_dtensor
from trainer_app.distributed import shards
from trainer_app.training.parallel.fsdp.tensor_trees import map_tensors, tensors_in

# Torch's operators that may reduce along the dimension that is cut.
OPERATORS = (
    *("sum", "nansum", "mean", "prod", "linalg_vector_norm", "count_nonzero", "any", "all"),
    *("max", "min", "amax", "amin", "dot", "mv", "mm", "bmm"),
)
# Torch takes the mean of the shards' means for these, however many rows each shard has.
LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss")


def reduce(meet: Callable[[], None], operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs one of `OPERATORS`, of which some argument is a DTensor. `meet` waits for all ranks."""
    result = run_by_dtensor(operator, args, kwargs)
    if not shards.is_spread(result) or not result.placements[0].is_partial():
        return result
    meet()
    return shards.spread(result.full_tensor().clone(), result.shape, result.device_mesh, cut=False)


def on_whole(
    gather: Callable[[DTensor], torch.Tensor], operator: Any, args: Any, kwargs: Any
) -> Any:
    """Runs one of `LOSSES` on whole tensors, which `gather` returns."""
    mesh = next(filter(shards.is_spread, tensors_in(args))).device_mesh
    whole_args = map_tensors(args, lambda each: gather(each) if shards.is_spread(each) else each)
    result = operator(*whole_args, **kwargs)
    return shards.spread(result, result.shape, mesh, cut=False)
