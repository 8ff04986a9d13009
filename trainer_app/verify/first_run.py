"""Stores the first run's tensors, and measures a later run's against them.

After each step, a later run also takes the first run's weights. So every step is compared from
the same weights, and rounding never compounds.
"""

from pathlib import Path

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainer_app.errors import Failed
from trainer_app.verify import gaps
from trainer_app.verify.gaps import Tensors
from trainer_app.verify.trace import StepTrace


class FirstRunTensors:
    """The first run's tensors, as files in the scratch folder. Only rank 0 uses them.

    The first run calls the `save` methods. The later runs call the others.
    """

    def __init__(self, scratch: Path, module: nn.Module, with_frozen: bool = False) -> None:
        """With `with_frozen`, the parameters that are not trained are compared in every step."""
        self._scratch = scratch
        self._with_frozen = with_frozen
        self._module = module

    def save_initial_weights(self) -> None:
        """Stores sketches of the parameters, before the first step."""
        self._save("initial", weights=self._parameter_sketches())

    def save_step(self, step: int, gradients: Tensors) -> None:
        """Stores sketches of a step's gradients, and the weights and buffers that it has left."""
        self._save(
            f"step-{step}",
            gradients=gaps.sketches(gradients),
            weights=trained_parameters(self._module),
            buffers=_persistent_buffers(self._module),
            frozen=self._frozen_sketches(),
        )

    def initial_gaps(self) -> dict[str, float]:
        """Returns the gaps between the module's initial weights and the first run's."""
        stored = self._load("initial")
        if stored is None:
            return {}
        return gaps.between(self._parameter_sketches(), stored["weights"], model_norm_share=0)

    def compare_and_align(
        self, step: StepTrace, gradients: Tensors, weights_before: Tensors
    ) -> None:
        """Fills in the gaps of a step, and then gives the module the first run's weights."""
        stored = self._load(f"step-{step.step}")
        if stored is None:
            return
        weights = trained_parameters(self._module)
        buffers = _persistent_buffers(self._module)
        step.gradients = gaps.between(gaps.sketches(gradients), stored["gradients"])
        step.buffers = gaps.between(
            gaps.sketches(buffers), gaps.sketches(stored["buffers"]), model_norm_share=0
        )
        step.frozen = gaps.between(self._frozen_sketches(), stored["frozen"], model_norm_share=0)

        stored_state = stored["weights"] | stored["buffers"]
        for name, tensor in (weights | buffers).items():
            if not _is_identical(tensor, stored_state.get(name)):
                step.unequal.append(name)
        if step.unequal:
            step.weights = gaps.of_updates(weights, stored["weights"], weights_before, gradients)

        for name in step.unequal:
            if name not in weights or name not in stored_state:
                continue
            if weights[name].shape == stored_state[name].shape:
                weights[name].copy_(stored_state[name])

    def _parameter_sketches(self) -> Tensors:
        return gaps.sketches(dict(self._module.named_parameters()))

    def _frozen_sketches(self) -> Tensors:
        if not self._with_frozen:
            return {}
        parameters = self._module.named_parameters()
        return gaps.sketches({name: each for name, each in parameters if not each.requires_grad})

    def _save(self, name: str, **content: Tensors) -> None:
        path = self._scratch / f"{name}.pt"
        try:
            torch.save(content, path)
        except (OSError, RuntimeError) as error:
            raise Failed(
                f"cannot write {path}: {error}\nSet TMPDIR to a folder with room for the weights."
            ) from None

    def _load(self, name: str) -> dict[str, Tensors] | None:
        """Returns what the first run has stored, or None if it did not come that far."""
        path = self._scratch / f"{name}.pt"
        if not path.exists():
            return None
        return dict(torch.load(path, "cpu", weights_only=True, mmap=True))


def trained_parameters(module: nn.Module) -> Tensors:
    """Returns the parameters that are not frozen. They are detached, but share their memory."""
    return {
        name: parameter.detach()
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and not is_lazy(parameter)
    }


def _persistent_buffers(module: nn.Module) -> Tensors:
    """Returns the buffers that a checkpoint holds."""
    saved_names = module.state_dict().keys()
    buffers = module.named_buffers()
    return {name: buffer for name, buffer in buffers if name in saved_names and not is_lazy(buffer)}


def _is_identical(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    """Returns whether the two have the same shape, type and values. NaN equals NaN here."""
    if other is None or tensor.shape != other.shape or tensor.dtype != other.dtype:
        return False
    tensor = tensor.cpu().to_dense()
    other = other.to_dense()
    if tensor.equal(other):
        return True
    if not tensor.isnan().any():
        return False
    return torch.allclose(tensor, other, rtol=0, atol=0, equal_nan=True)
