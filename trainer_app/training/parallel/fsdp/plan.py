"""Decides, for each parameter, whether it is cut into shards or kept whole on every rank.

FSDP2 takes no scalars, and only one dtype in a unit. What it cannot take is replicated, as in DDP.
"""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from trainer_app.config.schema import TrainerConfig
from trainer_app.training.parallel.fsdp import units
from trainer_app.training.parallel.fsdp.units import ROOT

_TRUE_DTYPES = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}
_AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_NEVER_CAST = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_LARGE = 2**20  # elements. A parameter of this size is taken for a matrix, whatever its name.


@dataclass(frozen=True)
class Placement:
    """How the ranks hold one parameter."""

    dtype: torch.dtype
    is_cut: bool  # or else replicated


@dataclass(frozen=True)
class ShardingPlan:
    """The units of a model, and the placement of its parameters."""

    unit_paths: list[str]  # in the model's order, without the root
    placements: dict[str, Placement]  # by the names of `named_parameters`
    gathered_dtypes: dict[str, torch.dtype]  # of the units that are gathered in 16 bits


def make_plan(model: nn.Module, config: TrainerConfig, precision: str, ranks: int) -> ShardingPlan:
    """Returns the plan for a model that is yet to be cut into so many shards."""
    if config.shard_units == "auto":
        paths = units.find_repeated(model)
    else:
        paths = units.find_named(model, config.shard_units)
    members: dict[str, dict[str, nn.Parameter]] = {}
    for name, path in units.owners(model, paths).items():
        members.setdefault(path, {})[name] = model.get_parameter(name)

    placements = {}
    gathered_dtypes = {}
    for path, parameters in members.items():
        dtypes = {name: _final_dtype(each, precision) for name, each in parameters.items()}
        candidates = {name: each for name, each in parameters.items() if _can_be_cut(each, ranks)}
        cut = _of_commonest_dtype(candidates, dtypes)
        if precision in _AUTOCAST_DTYPES and path != ROOT:
            matrices = {name: each for name, each in cut.items() if _is_autocast(model, name, each)}
            if _size(matrices) > _size(cut) / 2:
                cut = matrices
                gathered_dtypes[path] = _AUTOCAST_DTYPES[precision]
        for name in parameters:
            placements[name] = Placement(dtypes[name], is_cut=name in cut)
    in_order = {name: placements[name] for name, _ in model.named_parameters()}
    return ShardingPlan([path for path in paths if path in members], in_order, gathered_dtypes)


def _final_dtype(parameter: nn.Parameter, precision: str) -> torch.dtype:
    """Returns the dtype that Lightning will give the parameter."""
    if parameter.is_floating_point():
        return _TRUE_DTYPES.get(precision, parameter.dtype)
    return parameter.dtype


def _can_be_cut(parameter: nn.Parameter, ranks: int) -> bool:
    """Avoids empty shards where that costs little, since a hook's `max()` would fail on one."""
    if parameter.dim() == 0 or parameter.numel() == 0 or parameter.is_complex():
        return False
    rows = len(parameter)
    leaves_a_rank_empty = -(-rows // ranks) * (ranks - 1) >= rows
    return not leaves_a_rank_empty or (rows > 1 and parameter.numel() >= _LARGE)


def _of_commonest_dtype(
    candidates: dict[str, nn.Parameter], dtypes: dict[str, torch.dtype]
) -> dict[str, nn.Parameter]:
    """Returns the parameters of one unit that FSDP2 can shard together."""
    sizes: Counter[torch.dtype] = Counter()
    for name, parameter in candidates.items():
        sizes[dtypes[name]] += parameter.numel()
    commonest = [dtype for dtype, _ in sizes.most_common(1)]
    return {name: each for name, each in candidates.items() if dtypes[name] in commonest}


def _is_autocast(model: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    """Returns whether mixed precision would compute with a 16-bit copy of the parameter.

    Autograd keeps those copies for the backward pass, which would put the whole model on every
    device. So such weights are gathered in 16 bits. The unit's others, its biases and norms, are
    small and must not be rounded, so they are replicated.
    """
    layer = model.get_submodule(name.rpartition(".")[0])
    if parameter.dtype != torch.float32 or parameter.dim() < 2 or isinstance(layer, _NEVER_CAST):
        return False
    return name.endswith("weight") or parameter.numel() >= _LARGE


def _size(parameters: dict[str, nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters.values())
