"""Adds LoRA adapters through PEFT, and keeps the frozen base out of the state dict."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer_app.errors import Refused
from trainer_app.phrases import listed
from trainer_app.recipes.common.checks import check_count, check_number, import_extra

_ALL_LINEAR = "all-linear"  # PEFT's word for every linear layer but the output
_KEYS = ("rank", "alpha", "targets")
_PREFIX = "net.base_model."  # of the weights' names in the module
_SAMPLED = 4  # numbers of each weight


@dataclass(frozen=True)
class Lora:
    """The keys under `model.lora`, with their defaults filled in."""

    rank: int
    alpha: float
    targets: list[str] | None  # None stands for every linear layer but the output.


def read_settings(settings: Mapping[str, Any] | None) -> Lora | None:
    """Checks `model.lora`. Returns None if it has no rank, so that all weights are trained."""
    if settings is None:
        return None
    if not isinstance(settings, Mapping) or not set(settings) <= set(_KEYS):
        raise Refused(
            f"model.lora={settings} is not valid.\n"
            "It holds rank, alpha and targets, as in model.lora.rank=8."
        )
    rank, alpha, targets = map(settings.get, _KEYS)
    if rank is None:
        return None
    check_count("model.lora.rank", rank)
    if alpha is None:
        alpha = 2 * rank
    check_number("model.lora.alpha", alpha)
    if alpha == 0:
        raise Refused(
            "model.lora.alpha=0 would keep the adapter from having any effect.\nRaise it."
        )

    if isinstance(targets, str):
        targets = targets.split(",")
    if targets is not None and (not hasattr(targets, "__iter__") or not targets):
        raise Refused(
            f"model.lora.targets={targets} names no layer.\n"
            "List some, as in [q_proj,v_proj], or leave it at null for all linear layers."
        )
    if targets is None or list(targets) == [_ALL_LINEAR]:
        return Lora(rank, alpha, targets=None)
    return Lora(rank, alpha, [str(target).strip() for target in targets])


def check_is_no_adapter(pretrained: str) -> None:
    """Refuses a folder that holds an adapter and no model, as `model/` of a LoRA run does."""
    folder = Path(os.path.expanduser(str(pretrained)))
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise Refused(
            f"model.pretrained={pretrained} holds an adapter, and not a whole model.\n"
            "Run command=export on its run, and name the merged model: RUN/export/pretrained."
        )


def with_adapters(net: Any, lora: Lora, pretrained: str) -> Any:
    """Returns the net as a `PeftModel`, of which only the adapters are trained."""
    peft = import_extra("peft", "hf")
    for target in lora.targets or []:
        _check_target(net, target)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.targets or _ALL_LINEAR,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # which PEFT corrects by itself
            adapted = peft.get_peft_model(net, config)
    except ValueError as error:
        raise Refused(
            f"model.lora.targets={lora.targets} does not fit the model: "
            f"{str(error).splitlines()[0][:200]}\n{_what_to_choose(net)}"
        ) from error
    folder = os.path.expanduser(str(pretrained))
    if os.path.isdir(folder):  # The adapter then finds its base from any working directory.
        adapted.active_peft_config.base_model_name_or_path = os.path.abspath(folder)
    return adapted


def leave_base_out_of_state_dict(module: nn.Module) -> None:
    """Has the module's state dict lack the frozen weights of the base, and load without them."""
    module.register_state_dict_post_hook(_drop_base)
    module.register_load_state_dict_post_hook(_excuse_base)


class BaseCheck(nn.Module):
    """Saves a few numbers of each weight of the base, and refuses to load others."""

    def __init__(self, net: nn.Module, pretrained: str) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.numbers: tuple[float, ...] = ()
        for _, parameter in sorted(net.named_parameters()):
            self.numbers += tuple(parameter.detach().flatten()[:_SAMPLED].tolist())

    def get_extra_state(self) -> Tensor:
        """Returns the numbers for the state dict. As a buffer they would be rounded with it."""
        return torch.tensor(self.numbers, dtype=torch.float32, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Compares them, but for zeros: an export first builds the model with blank weights."""
        saved = state.tolist()
        pairs = zip(self.numbers, saved, strict=False)
        if len(saved) != len(self.numbers) or any(own not in (0, other) for own, other in pairs):
            raise Refused(
                f"model.pretrained={self.pretrained} does not have the weights that this adapter "
                "was trained on, and the checkpoint holds only the adapter.\n"
                "Put that base model back under this name."
            )


def _frozen_base(module: nn.Module) -> set[str]:
    return {
        name
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if name.startswith(_PREFIX) and ".lora_" not in name and not parameter.requires_grad
    }


def _drop_base(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name in _frozen_base(module):
        state_dict.pop(prefix + name, None)


def _excuse_base(module: nn.Module, result: Any) -> None:
    """The names have a prefix where the module is a part of another, such as an average."""
    base = _frozen_base(module)
    result.missing_keys[:] = [
        key for key in result.missing_keys if key[key.find(_PREFIX) :] not in base
    ]


def _check_target(net: nn.Module, target: str) -> None:
    """Refuses a target that matches no layer, which PEFT lets pass if another one matches."""
    layers = [layer for name, layer in net.named_modules() if f".{name}".endswith(f".{target}")]
    if not target or not layers:
        raise Refused(
            f"model.lora.targets holds {target!r}, which matches no layer.\n{_what_to_choose(net)}"
        )
    uses = Counter(id(parameter) for _, parameter in net.named_parameters(remove_duplicate=False))
    if any(uses[id(each)] > 1 for layer in layers for each in layer.parameters(recurse=False)):
        raise Refused(
            f"model.lora.targets holds {target!r}, whose weight is tied to another layer's, so "
            f"merging its adapter would change both.\n{_what_to_choose(net)}"
        )


def _what_to_choose(net: Any) -> str:
    output = net.get_output_embeddings()
    names = [
        name.rpartition(".")[2]
        for name, layer in net.named_modules()
        if type(layer).__name__ in ("Linear", "Conv1D") and layer is not output
    ]
    return f"Choose from {listed(list(dict.fromkeys(names)), 20)}, or leave it at null for all."
