"""Stores the first run's tensors, and measures a later run's against them.

After each step, a later run also takes the first run's weights. So every step is compared from
the same weights, and rounding never compounds.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainer_app.distributed import shards
from trainer_app.errors import Failed
from trainer_app.verify import gaps
from trainer_app.verify.gaps import Tensors
from trainer_app.verify.holders import OneHolder
from trainer_app.verify.trace import StepTrace


class FirstRunTensors:
    """The first run's tensors, as files in the scratch folder, one for each shard of the module.

    The first run calls the `save` methods. The later runs call the others. All holders call them
    together, and only the first gets true gaps.
    """

    def __init__(
        self, scratch: Path, module: nn.Module, holder: OneHolder, with_frozen: bool = False
    ) -> None:
        """With `with_frozen`, the parameters that are not trained are compared in every step."""
        self._scratch = scratch
        self._with_frozen = with_frozen
        self._module = module
        self._holder = holder

    def save_initial_weights(self) -> None:
        """Stores sketches of the parameters, before the first step."""
        self._save("initial", weights=self._parameter_sketches())

    def save_step(self, step: int, gradients: Tensors) -> None:
        """Stores sketches of a step's gradients, and the weights and buffers that it has left."""
        weights = trained_parameters(self._module)
        self._save(
            f"step-{step}",
            gradients=self._holder.sketches(gradients),
            weights=weights,
            buffers=self._buffers(),
            frozen=self._frozen_sketches(),
            cut=[name for name in weights if self._holder.is_cut(name)],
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
        holder = self._holder
        weights = trained_parameters(self._module)
        buffers = self._buffers()
        step.gradients = gaps.between(holder.sketches(gradients), stored["gradients"])
        step.buffers = gaps.between(
            gaps.sketches(buffers), gaps.sketches(stored["buffers"]), model_norm_share=0
        )
        step.frozen = gaps.between(self._frozen_sketches(), stored["frozen"], model_norm_share=0)

        stored_state = stored["weights"] | stored["buffers"]
        state = weights | buffers
        unequal = [name for name in state if not _is_identical(state[name], stored_state.get(name))]
        unequal_anywhere = set().union(*holder.gather(unequal))
        step.unequal = [name for name in state if name in unequal_anywhere]
        if unequal or holder.shard_count > 1:
            counted = {name: each for name, each in gradients.items() if holder.counts(name)}
            norms = gaps.measure_updates(weights, stored["weights"], weights_before, counted)
            step.weights = gaps.of_updates(holder.gather(norms))

        for name in unequal:
            if name not in weights or name not in stored_state:
                continue
            if weights[name].shape == stored_state[name].shape:
                weights[name].copy_(stored_state[name])

    def _buffers(self) -> Tensors:
        return _persistent_buffers(self._module) if self._holder.is_first else {}

    def _parameter_sketches(self) -> Tensors:
        return self._holder.sketches(_own_parts(self._module.named_parameters()))

    def _frozen_sketches(self) -> Tensors:
        if not self._with_frozen:
            return {}
        frozen = [pair for pair in self._module.named_parameters() if not pair[1].requires_grad]
        return self._holder.sketches(_own_parts(frozen))

    def _path(self, name: str, shard: int) -> Path:
        return self._scratch / f"{name}.{shard}.pt"

    def _save(self, name: str, **content: Any) -> None:
        if self._holder.is_copy:
            return
        path = self._path(name, self._holder.shard)
        try:
            torch.save(content | {"shard_count": self._holder.shard_count}, path)
        except (OSError, RuntimeError) as error:
            fix = "Set TMPDIR to a folder with room for the weights."
            if self._holder.shard_count > 1:
                fix += " On several nodes, give a run_dir in such a folder, which all must share."
            raise Failed(f"cannot write {path}: {error}\n{fix}") from None

    def _load(self, name: str) -> dict[str, Any] | None:
        """Returns this rank's part of what the first run has stored, if that came so far."""
        if not self._path(name, self._holder.shard).exists():
            return None
        stored = self._load_shard(name, self._holder.shard)
        if stored["shard_count"] > self._holder.shard_count:  # One process takes all shards.
            by_shard = [self._load_shard(name, shard) for shard in range(stored["shard_count"])]
            for cut in stored.get("cut", []):
                stored["weights"][cut] = torch.cat([each["weights"][cut] for each in by_shard])
        return stored

    def _load_shard(self, name: str, shard: int) -> dict[str, Any]:
        return dict(torch.load(self._path(name, shard), "cpu", weights_only=True, mmap=True))


def trained_parameters(module: nn.Module) -> Tensors:
    """Returns this rank's parts of the parameters that are not frozen. They share their memory."""
    return _own_parts(pair for pair in module.named_parameters() if pair[1].requires_grad)


def _own_parts(tensors: Iterable[tuple[str, torch.Tensor]]) -> Tensors:
    return {name: shards.local(each) for name, each in tensors if not is_lazy(each)}


def _persistent_buffers(module: nn.Module) -> Tensors:
    """Returns the buffers that a checkpoint holds."""
    saved_names = module.state_dict().keys()
    return _own_parts(pair for pair in module.named_buffers() if pair[0] in saved_names)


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
