"""Starts a module from pretrained weights (`init_from`), and freezes parameters (`freeze`)."""

import fnmatch
import re
from typing import Any

import torch
from torch import nn

from trainer_app.errors import Refused
from trainer_app.phrases import listed

# What torch.compile puts into a tensor's name, at its start or after a dot.
_COMPILE_PREFIX = re.compile(r"(?<![^.])_orig_mod\.")
# The keys under which training scripts commonly save a state dict.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
_MOST_NAMES = 8

Tensors = dict[str, torch.Tensor]


def load_weights(module: nn.Module, content: dict[str, Any], path: str) -> str:
    """Loads the tensors that fit the module, and returns a report that names those that did not.

    `content` is what the file at `path` holds. A tensor fits if its name and its shape match.
    """
    state_dict = module.state_dict()
    real_names = {without_compile_prefix(name): name for name in state_dict}
    in_module = {name: state_dict[real_name] for name, real_name in real_names.items()}
    in_file = _find_tensors(content)

    candidates = _possible_namings(in_file, module)
    given = max(candidates, key=lambda candidate: len(_fitting(candidate, in_module)))
    fitting = _fitting(given, in_module)
    if all(name.endswith("_extra_state") for name in fitting):  # which is no weight
        raise Refused(
            f"init_from={path} has no tensor that fits the model.\n"
            f"It has {listed(list(in_file), _MOST_NAMES) or 'none'}; "
            f"the model has {listed(list(in_module), _MOST_NAMES)}. "
            "Give a file of this model."
        )
    module.load_state_dict({real_names[name]: given[name] for name in fitting}, strict=False)
    headline = f"{len(fitting)} of {len(in_module)} tensors from {path}"
    return "\n".join([headline, *_describe_leftovers(given, in_module, fitting)])


def freeze(module: nn.Module, patterns: list[str]) -> None:
    """Turns off the gradients of the parameters that match a glob pattern, or lie below a match."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [name for name in parameters if _matches(name, pattern)]
        if not matches:
            parents = dict.fromkeys(name.rpartition(".")[0] or name for name in parameters)
            raise Refused(
                f"freeze holds {pattern}, which matches no parameter.\n"
                f"The model has {listed(list(parents), _MOST_NAMES)}."
            )
        for name in matches:
            parameters[name].requires_grad_(False)


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern + ".*")


def without_compile_prefix(name: str) -> str:
    """Returns the name that a tensor has where no layer is compiled."""
    return _COMPILE_PREFIX.sub("", name)


def _find_tensors(content: dict[str, Any]) -> Tensors:
    """Returns the tensors of a file that is a state dict, or that holds one."""
    state_dict = content
    for key in _STATE_DICT_KEYS:
        if isinstance(content.get(key), dict):
            state_dict = content[key]
            break
    return {
        without_compile_prefix(str(name)): value
        for name, value in state_dict.items()
        if isinstance(value, torch.Tensor)
    }


def _possible_namings(tensors: Tensors, module: nn.Module) -> list[Tensors]:
    """Returns the tensors under each set of names that they may have in the module.

    They may be named as they were saved, or without DDP's prefix, or be the state of one of the
    module's children, as a bare network's is.
    """
    unwrapped = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    namings = [tensors, unwrapped]
    for child_name, _ in module.named_children():
        namings.append({f"{child_name}.{name}": tensor for name, tensor in unwrapped.items()})
    return namings


def _fitting(given: Tensors, in_module: dict[str, Any]) -> set[str]:
    """Returns the names of the given tensors that the module has, with the same shape."""
    return {
        name
        for name, tensor in given.items()
        if getattr(in_module.get(name), "shape", None) == tensor.shape
    }


def _describe_leftovers(given: Tensors, in_module: dict[str, Any], fitting: set[str]) -> list[str]:
    """Returns a line for each way in which tensors were not loaded."""
    missing = [name for name in in_module if name not in given]
    unexpected = []
    misshapen = []
    for name, tensor in given.items():
        if name not in in_module:
            unexpected.append(name)
        elif name not in fitting:
            misshapen.append(f"{name} {tuple(tensor.shape)} for {tuple(in_module[name].shape)}")
    leftovers = {"missing": missing, "unexpected": unexpected, "misshapen": misshapen}
    return [f"{kind}: {listed(names, _MOST_NAMES)}" for kind, names in leftovers.items() if names]
