"""Matches a checkpoint's state dict with a newly built module, on which `setup` has not run."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from trainer_app.training.checkpoint.live.weights import Weights, of_another_model
from trainer_app.training.checkpoint.pretrained import without_compile_prefix


def named_as_in(module: nn.Module, state_dict: Weights) -> Weights:
    """Returns the state dict under the module's names.

    The names differ where a hook has wrapped a layer in `torch.compile`.
    """
    own_state = module.state_dict()
    own_names = {without_compile_prefix(name): name for name in own_state}
    new_names = {name: own_names.get(without_compile_prefix(name), name) for name in state_dict}
    renamed: Any = OrderedDict((new_names[name], value) for name, value in state_dict.items())
    if list(renamed) == list(state_dict):
        return state_dict
    vars(renamed).update(vars(own_state))  # The layers' versions are kept by name too.
    return renamed


def check_related(module: nn.Module, state_dict: Weights) -> None:
    """Refuses a state dict that has none of the module's names."""
    own_state = module.state_dict()
    if own_state and state_dict and own_state.keys().isdisjoint(state_dict):
        raise of_another_model(
            f"it has {next(iter(state_dict))}, and the model has {next(iter(own_state))}."
        )


def share_with(module: nn.Module, state_dict: Weights) -> None:
    """Gives the module the weights that fit, in their own precision and without a copy."""
    fitting = {}
    for name, own in module.state_dict(keep_vars=True).items():
        if not _fits(own, state_dict.get(name)):
            continue
        fitting[name] = state_dict[name]
        is_dense = isinstance(own, torch.Tensor) and own.layout == torch.strided
        if is_dense and own.is_cpu and not own.is_quantized and not nn.parameter.is_lazy(own):
            own.data = state_dict[name].detach()  # Assigning the parameter would untie tied ones.
    module.load_state_dict(fitting, strict=False)  # for extra state, and the layers' load hooks


def has_more(state_dict: Weights, module: nn.Module) -> bool:
    """Returns whether the state dict has weights of layers that the module has not built."""
    return bool(state_dict.keys() - module.state_dict().keys())


def why_not_loaded(module: nn.Module, submodule: str, state_dict: Weights) -> str | None:
    """Returns why a submodule is not the trained one after `share_with`, or None if it is."""
    prefix = f"{submodule}." if submodule else ""
    own_state = module.get_submodule(submodule).state_dict(prefix=prefix, keep_vars=True)
    for name, own in own_state.items():
        is_frozen = isinstance(own, nn.Parameter) and not own.requires_grad
        if name not in state_dict and not is_frozen:  # A save hook often drops what is frozen.
            return f"the checkpoint lacks {name}"
        if name in state_dict and not _fits(own, state_dict[name]):
            return f"{name} has another shape in the checkpoint"
    for name in state_dict:
        if name.startswith(prefix) and name not in own_state:
            return f"the checkpoint has {name}, which the constructor does not build"
    return None


def _fits(own: Any, saved: Any) -> bool:
    if not isinstance(own, torch.Tensor) or nn.parameter.is_lazy(own):
        return saved is not None
    return isinstance(saved, torch.Tensor) and (own.shape, own.layout) == (
        saved.shape,
        saved.layout,
    )
