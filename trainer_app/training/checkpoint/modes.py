"""Saves what hooks switch during a run and a state dict leaves out: eval mode, and freezing."""

from torch import nn


def save(module: nn.Module) -> dict[str, list[str]]:
    """Returns the names of the submodules in eval mode, and of the frozen parameters."""
    return {
        "evaluating": [name for name, child in module.named_modules() if not child.training],
        "frozen": [name for name, p in module.named_parameters() if not p.requires_grad],
    }


def load(module: nn.Module, saved: dict[str, list[str]]) -> None:
    """Switches every submodule and every parameter to how it was."""
    evaluating = set(saved["evaluating"])
    for name, child in module.named_modules():
        child.training = name not in evaluating
    frozen = set(saved["frozen"])
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)
