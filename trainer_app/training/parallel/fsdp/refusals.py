"""Names what cannot work with sharded weights, and the way out."""

from collections.abc import Mapping, Sequence

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelPruning
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from trainer_app.compat.fsdp import has_post_accumulate_hooks
from trainer_app.compat.torch import ignored_by_ddp
from trainer_app.distributed import shards
from trainer_app.errors import Refused
from trainer_app.training.parallel.zero_loss import sparse_weights

_LOWEST_TORCH = "2.10"
OR_DDP = "or use trainer.strategy=ddp."
_NEED_WHOLE_TENSORS = ("LBFGS", "Adafactor", "Muon", "SparseAdam", "ZeroRedundancyOptimizer")


def check_torch() -> None:
    """Refuses a torch whose FSDP2 does not let us run its collectives."""
    if torch.__version__ < _LOWEST_TORCH:
        raise Refused(
            f"trainer.strategy=fsdp needs torch {_LOWEST_TORCH} or newer, and this is "
            f"{torch.__version__}.\nUpgrade torch, {OR_DDP}"
        )


def check_model(model: nn.Module) -> None:
    """Checks a model that is about to be sharded."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if is_lazy(tensor):
            raise Refused(
                f"{name} belongs to a lazy layer and has no shape yet, so it cannot be sharded.\n"
                "Call the module once on an example input at the end of its __init__."
            )
    for name, parameter in model.named_parameters():
        if shards.is_spread(parameter):
            raise Refused(
                f"{name} is a DTensor already, and trainer.strategy=fsdp shards the model itself.\n"
                "Remove your call of fully_shard, and name its modules in trainer.shard_units."
            )
    for name in sparse_weights(model):
        raise Refused(
            f"{name} is an embedding with sparse=True, and sparse gradients cannot be sharded.\n"
            "Build it with sparse=False, and use Adam in place of any SparseAdam."
        )
    check_gradient_hooks(dict(model.named_parameters()))
    for name, layer in model.named_modules():
        if isinstance(layer, torch.jit.ScriptModule) and list(layer.parameters()):
            raise Refused(
                f"{name} is a TorchScript module, whose parameters cannot be sharded.\n"
                f"Use the module without torch.jit, {OR_DDP}"
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise Refused(
                f"{name} is an embedding with max_norm, so each rank would rescale other rows of "
                "it.\nLeave max_norm out, and normalize the embedding's output."
            )
    for name in sorted(ignored_by_ddp(model) & dict(model.named_parameters()).keys()):
        raise Refused(
            f"{name} is one of the parameters that DDP is to ignore, and a sharded model has none "
            f"that differ by rank.\nTake it off that list, {OR_DDP}"
        )


def check_gradient_hooks(parameters: Mapping[str, torch.Tensor]) -> None:
    """Refuses the hooks that wait for `.grad`, which is complete only after the backward pass."""
    for name, parameter in parameters.items():
        if has_post_accumulate_hooks(parameter):
            raise Refused(
                f"{name} has a hook from register_post_accumulate_grad_hook, which a sharded "
                "parameter never calls.\n"
                f"Use register_hook, or change its .grad in on_before_optimizer_step, {OR_DDP}"
            )


def check_callbacks(callbacks: Sequence[pl.Callback]) -> None:
    """Refuses Lightning's callbacks that replace parameters."""
    for callback in callbacks:
        if isinstance(callback, ModelPruning):
            raise Refused(
                f"the callback {type(callback).__name__} replaces parameters, which cannot be done "
                f"once they are sharded.\nPrune in the module's __init__, {OR_DDP}"
            )


def check_optimizers(optimizers: Sequence[Optimizer], parameters: Mapping[str, object]) -> None:
    """Checks the optimizers against the model's sharded parameters."""
    known = set(map(id, parameters.values()))
    for optimizer in optimizers:
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        kinds = [cls.__name__ for cls in type(optimizer).__mro__]
        if any(kind in _NEED_WHOLE_TENSORS for kind in kinds):
            raise Refused(
                f"the optimizer {kinds[0]} needs whole tensors, and each rank has only a shard.\n"
                f"Take one that updates each element by itself, such as AdamW or SGD, {OR_DDP}"
            )
        for tensor in tensors:
            if id(tensor) not in known:
                raise Refused(
                    f"the optimizer {kinds[0]} has a tensor of shape {tuple(tensor.shape)} that "
                    "was not a parameter of the module when that was sharded.\n"
                    "Make it one in the module's __init__ or setup()."
                )


def check_same_parameters(model: nn.Module, parameters: Mapping[str, torch.Tensor]) -> None:
    """Refuses parameters that a hook has replaced, or added for training, since the sharding."""
    now = dict(model.named_parameters(remove_duplicate=False))
    known = set(map(id, parameters.values()))
    changed = [name for name, parameter in parameters.items() if now.get(name) is not parameter]
    for name, parameter in now.items():
        is_copy = shards.is_spread(parameter)
        if id(parameter) not in known and parameter.requires_grad and not is_copy:
            changed.append(name)
    if changed:
        raise Refused(
            f"{changed[0]} was added, removed or replaced after the model had been sharded.\n"
            f"Do that in the module's __init__, setup() or configure_model(), {OR_DDP}"
        )
