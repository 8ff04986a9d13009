"""The module's live weights, where the checkpoint's state dict holds others, such as an average."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from trainer_app.errors import Refused
from trainer_app.training.checkpoint.live import values

Weights = dict[str, Any]


def of_another_model(why: object) -> Refused:
    return Refused(
        f"the checkpoint is of another model: {' '.join(str(why).split())[:600]}\n"
        "Give ckpt_path the model that it was trained with, or take the weights that fit with init_from."
    )


def are_equal(first: Any, second: Any) -> bool:
    """Whether two tensors, or two dicts or lists of them, have the same content."""
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        if values.is_dense(first) and values.is_dense(second):
            if first.data_ptr() == second.data_ptr() and first.stride() == second.stride():
                return True
            return first.equal(second.to(first.device))
        return first is second
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            are_equal(value, second[key]) for key, value in first.items()
        )
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return type(first) is type(second) and (first == second) is True


def _make_room(module: nn.Module, saved: Weights) -> None:
    """Gives the module the buffers that it gained in training: pruning masks, and buffers that have changed shape."""
    own = module.state_dict().keys()
    for name in saved.keys() - own:
        path, _, leaf = name.removesuffix("_mask").rpartition(".")
        if (
            name.endswith("_mask")
            and name.removesuffix("_mask") + "_orig" in saved
            and name[:-5] in own
        ):
            prune.identity(module.get_submodule(path), leaf)
    for name, buffer in module.named_buffers():
        if name in saved and not nn.parameter.is_lazy(buffer) and buffer.shape != saved[name].shape:
            path, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(path), leaf, buffer.new_empty(saved[name].shape))


def load_what_fits(module: nn.Module, saved: Weights) -> None:
    """Loads the tensors that the module has a place for. Its start hooks may have yet to add the rest."""
    _make_room(module, saved)
    fitting = saved.copy()  # keeps a state dict's _metadata
    for name, own in module.state_dict().items():
        if values.is_dense(own) and name in saved and own.shape != saved[name].shape:
            del fitting[name]
    module.load_state_dict(fitting, strict=False)


def load_all(module: nn.Module, saved: Weights, may_lack: set[str] | None) -> None:
    """Loads the tensors, and refuses if they are not the module's. With `may_lack` None, any may be missing or over."""
    _make_room(module, saved)
    try:
        missing, unexpected = module.load_state_dict(saved, strict=False) or ([], [])
    except RuntimeError as error:
        raise of_another_model(error) from None
    if may_lack is None:
        return
    lacking = sorted(
        module.state_dict().keys() & set(missing) - may_lack
    )  # a module may save only a part of itself
    if lacking or unexpected:
        raise of_another_model(f"it lacks {lacking}, and the model lacks {unexpected}.")
