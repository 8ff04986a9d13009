"""Measures gaps: relative distances between two runs' tensors.

They are measured so that rounding gives a small gap, and a flaw a large one.
"""

import math

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

Tensors = dict[str, Tensor]

_SKETCH_LENGTH = 16_381  # a prime, so that no layer's rows line up with it
# The share of the whole model's norm that is added to each tensor's. Without it, a gradient that
# is 0 in theory, and so is all rounding, would have a large gap.
_MODEL_NORM_SHARE = 0.05
_LARGEST_GAP = 1e6


def flatten(tensor: Tensor) -> Tensor:
    """Returns a real vector on the CPU, in at least float32. It may share the tensor's memory."""
    tensor = tensor.detach().to_dense().cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).flatten()


def sketches(tensors: Tensors) -> Tensors:
    """Returns a short vector for each tensor, which keeps norms and distances to about 1%.

    A lazy layer's tensor has none until its first forward pass.
    """
    return {name: _sketch(tensor) for name, tensor in tensors.items() if not is_lazy(tensor)}


def between(
    tensors: Tensors, other_tensors: Tensors, model_norm_share: float = _MODEL_NORM_SHARE
) -> dict[str, float]:
    """Returns the gap between the two tensors of each name. A missing one counts as zeros."""
    distances = {}
    norms = {}
    for name, present in (tensors | other_tensors).items():
        zeros = torch.zeros_like(present)
        tensor = tensors.get(name, zeros)
        other = other_tensors.get(name, zeros)
        norms[name] = max(_norm(tensor), _norm(other))
        if tensor.shape == other.shape:
            distances[name] = _norm(tensor - other)
        else:
            distances[name] = norms[name]
    return _relative(distances, norms, model_norm_share)


def of_updates(
    weights: Tensors, other_weights: Tensors, weights_before: Tensors, gradients: Tensors
) -> dict[str, float]:
    """Returns how far two updates from the same weights are apart, as a share of the update.

    Each element counts by its gradient. Adam moves an element whose gradient is mere rounding as
    far as any other, in a direction that rounding picks, and such an element has no bearing on
    the loss.
    """
    distances = {}
    norms = {}
    for name in gradients:
        if name not in other_weights or name not in weights_before:
            continue
        if weights[name].shape != other_weights[name].shape:
            continue
        after = flatten(weights[name])
        other_after = flatten(other_weights[name])
        before = flatten(weights_before[name])
        gradient = flatten(gradients[name])

        # A difference in the last bit is no difference. The work is in place to save memory.
        last_bit = torch.finfo(weights[name].dtype).eps
        difference = (after - other_after).abs_()
        difference.sub_(after.abs(), alpha=last_bit).clamp_(min=0)
        distances[name] = _norm(difference.mul_(gradient))

        update_norm = _norm((after - before).mul_(gradient))
        other_update_norm = _norm((other_after - before).mul_(gradient))
        norms[name] = max(update_norm, other_update_norm)
    return _relative(distances, norms, _MODEL_NORM_SHARE)


def _sketch(tensor: Tensor) -> Tensor:
    """Cuts a large tensor into rows, and sums them with fixed random signs."""
    values = flatten(tensor)
    if len(values) <= _SKETCH_LENGTH:
        return values.clone()
    padding = -len(values) % _SKETCH_LENGTH
    rows = torch.nn.functional.pad(values, (0, padding)).view(-1, _SKETCH_LENGTH)
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (len(rows),), generator=generator) * 2 - 1
    return (rows * signs[:, None]).sum(0)


def _norm(tensor: Tensor) -> float:
    """Returns the norm of the finite elements, in float64 where float32 is out of range."""
    norm = float(torch.linalg.vector_norm(tensor))
    if 1e-15 < norm < math.inf:
        return norm
    finite = tensor.nan_to_num(nan=0, posinf=0, neginf=0)
    return float(torch.linalg.vector_norm(finite, dtype=torch.float64))


def _relative(
    distances: dict[str, float], norms: dict[str, float], model_norm_share: float
) -> dict[str, float]:
    """Divides each distance by its tensor's norm plus a share of the whole model's."""
    floor = model_norm_share * math.hypot(*norms.values())
    gaps = {}
    for name, distance in distances.items():
        if distance == 0:
            gaps[name] = 0.0
        else:
            gaps[name] = distance / max(norms[name] + floor, distance / _LARGEST_GAP)
    return gaps
