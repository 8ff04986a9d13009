"""`init_from` and `freeze`."""

import fnmatch
import re
from typing import Any

import torch
from torch import nn

from trainer_app.errors import Refused

_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_SHOWN = 8


def _tensors(content: dict[str, Any]) -> dict[str, torch.Tensor]:
    inner = (content.get(key) for key in ("state_dict", "model_state_dict", "model"))
    state = next((each for each in inner if isinstance(each, dict)), content)
    return {
        _COMPILED.sub("", str(key)): value
        for key, value in state.items()
        if isinstance(value, torch.Tensor)
    }


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (
        f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    )


def load_weights(module: nn.Module, content: dict[str, Any], path: str) -> str:
    """Loads the tensors that fit, and says which did not."""
    own = {_COMPILED.sub("", name): (name, value) for name, value in module.state_dict().items()}
    given = _tensors(content)
    # As saved; without DDP's prefix; or as the state of one of the module's children, such as a bare network's.
    bare = {name.removeprefix("module."): value for name, value in given.items()}
    readings = [
        given,
        bare,
        *({f"{child}.{n}": v for n, v in bare.items()} for child, _ in module.named_children()),
    ]

    def fitting(state: dict[str, torch.Tensor]) -> list[str]:
        return [
            name
            for name, value in state.items()
            if name in own and getattr(own[name][1], "shape", None) == value.shape
        ]

    state = max(readings, key=lambda reading: len(fitting(reading)))
    fits = set(fitting(state))
    if not fits:
        raise Refused(
            f"init_from={path} has no tensor that fits the model.\n"
            f"It has {_listed(list(given)) or 'none'}; the model has {_listed(list(own))}. Give a file of this model."
        )
    module.load_state_dict({own[name][0]: state[name] for name in fits}, strict=False)
    left = {
        "missing": [name for name in own if name not in state],
        "unexpected": [name for name in state if name not in own],
        "misshapen": [
            f"{name} {tuple(value.shape)} for {tuple(own[name][1].shape)}"
            for name, value in state.items()
            if name in own and name not in fits
        ],
    }
    lines = [f"{kind}: {_listed(names)}" for kind, names in left.items() if names]
    return "\n".join([f"{len(fits)} of {len(own)} tensors from {path}", *lines])


def freeze(module: nn.Module, patterns: list[str]) -> None:
    named = list(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        chosen = [
            p
            for name, p in named
            if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern + ".*")
        ]
        if not chosen:
            modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name, _ in named))
            raise Refused(
                f"freeze holds {pattern}, which matches no parameter.\nThe model has {_listed(modules)}."
            )
        for parameter in chosen:
            parameter.requires_grad_(False)
