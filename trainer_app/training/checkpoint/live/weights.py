"""Compares and loads the weights that the module trains with.

Those may differ from a checkpoint's state dict, where a hook has put an average there, say.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from trainer_app.distributed import shards
from trainer_app.errors import Refused
from trainer_app.training.checkpoint.live import values

Weights = dict[str, Any]
"""A state dict."""

_MAX_REASON_LENGTH = 600


def of_another_model(why: object) -> Refused:
    """Returns the error for a checkpoint whose weights do not fit the module."""
    reason = " ".join(str(why).split())[:_MAX_REASON_LENGTH]
    return Refused(
        f"the checkpoint is of another model: {reason}\n"
        "Give ckpt_path the model that it was trained with, "
        "or take the weights that fit with init_from."
    )


def are_equal(first: Any, second: Any) -> bool:
    """Returns whether two tensors, or two dicts or lists of them, have the same content.

    Of spread tensors, it compares this rank's rows.
    """
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return _are_equal_tensors(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        if first.keys() != second.keys():
            return False
        return all(are_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    # `==` need not give a bool: on NumPy's arrays it gives an array.
    return type(first) is type(second) and (first == second) is True


def load_what_fits(module: nn.Module, saved: Weights) -> None:
    """Loads the tensors that the module has a place for. Its start hooks may yet add the rest."""
    _prepare_buffers(module, saved)
    fitting = saved.copy()  # This keeps a state dict's _metadata.
    for name, tensor in module.state_dict().items():
        if values.is_dense(tensor) and name in saved and tensor.shape != saved[name].shape:
            del fitting[name]
    module.load_state_dict(fitting, strict=False)


def load_all(module: nn.Module, saved: Weights, may_lack: set[str] | None) -> None:
    """Loads the tensors, and refuses them if they are not the module's.

    `may_lack` names the module's tensors that need not be among them. If it is None, any tensor
    may be missing or left over.
    """
    _prepare_buffers(module, saved)
    try:
        result = module.load_state_dict(saved, strict=False)
    except RuntimeError as error:
        raise of_another_model(error) from None
    if may_lack is None:
        return
    missing, unexpected = result or ([], [])  # A module's own load_state_dict may return nothing.
    # A module may save only a part of itself, and then only that part is required.
    required = module.state_dict().keys() - may_lack
    lacking = sorted(required.intersection(missing))
    if lacking or unexpected:
        raise of_another_model(f"it lacks {lacking}, and the model lacks {unexpected}.")


def _are_equal_tensors(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not (values.is_dense(first) and values.is_dense(second)):
        return first is second
    if getattr(first, "placements", None) != getattr(second, "placements", None):
        return False
    first = shards.local(first)
    second = shards.local(second)
    if first.data_ptr() == second.data_ptr() and first.stride() == second.stride():
        return True
    return first.equal(second.to(first.device))


def _prepare_buffers(module: nn.Module, saved: Weights) -> None:
    """Gives the module a place for the buffers that it gained or reshaped in training."""
    _add_pruning_masks(module, saved)
    _reshape_buffers(module, saved)


def _add_pruning_masks(module: nn.Module, saved: Weights) -> None:
    """Splits `weight` into `weight_orig` and `weight_mask` wherever the saved module was pruned."""
    names_in_module = module.state_dict().keys()
    for name in saved.keys() - names_in_module:
        if not name.endswith("_mask"):
            continue
        pruned_name = name.removesuffix("_mask")
        if f"{pruned_name}_orig" in saved and pruned_name in names_in_module:
            path, _, attribute = pruned_name.rpartition(".")
            prune.identity(module.get_submodule(path), attribute)


def _reshape_buffers(module: nn.Module, saved: Weights) -> None:
    """Replaces each buffer that was saved with another shape by an empty one of that shape."""
    for name, buffer in module.named_buffers():
        if name not in saved or nn.parameter.is_lazy(buffer):
            continue
        if buffer.shape != saved[name].shape:
            path, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(path), attribute, buffer.new_empty(saved[name].shape))
