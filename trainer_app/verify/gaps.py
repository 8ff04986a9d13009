"""Measures gaps: relative distances between two runs' tensors.

They are measured so that rounding gives a small gap, and a flaw a large one.
"""

import math

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

Tensors = dict[str, Tensor]
UpdateNorms = dict[str, tuple[float, float, float]]  # of two updates' difference, and of each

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
    return {name: sketch(tensor) for name, tensor in tensors.items() if not is_lazy(tensor)}


def sketch(tensor: Tensor, start: int = 0, length: int | None = None) -> Tensor:
    """Cuts a large tensor into rows, and sums them with fixed random signs.

    The tensor may be the part from `start` on of a vector of `length` numbers. The sketches of all
    parts then add up to that vector's.
    """
    values = flatten(tensor)
    if length is None:
        length = len(values)
    end = start + len(values)
    if length <= _SKETCH_LENGTH:
        return torch.nn.functional.pad(values, (start, length - end)).clone()
    first_row, before = divmod(start, _SKETCH_LENGTH)
    padded = torch.nn.functional.pad(values, (before, -end % _SKETCH_LENGTH))
    rows = padded.view(len(padded) // _SKETCH_LENGTH, _SKETCH_LENGTH)
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (math.ceil(length / _SKETCH_LENGTH),), generator=generator) * 2 - 1
    return (rows * signs[first_row : first_row + len(rows), None]).sum(0)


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


def measure_updates(
    weights: Tensors, other_weights: Tensors, weights_before: Tensors, gradients: Tensors
) -> UpdateNorms:
    """Returns the norms that compare two updates from the same weights, or from a shard of them.

    Each element counts by its gradient. Adam moves an element whose gradient is mere rounding as
    far as any other, in a direction that rounding picks, and such an element has no bearing on
    the loss.
    """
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
        distance = _norm(difference.mul_(gradient))

        update_norm = _norm((after - before).mul_(gradient))
        other_update_norm = _norm((other_after - before).mul_(gradient))
        norms[name] = (distance, update_norm, other_update_norm)
    return norms


def of_updates(measures: list[UpdateNorms]) -> dict[str, float]:
    """Returns how far two updates are apart, as a share of the update, from all shards' norms."""
    distances: dict[str, float] = {}
    norms = {}
    for name in dict.fromkeys(name for measure in measures for name in measure):
        by_shard = [measure[name] for measure in measures if name in measure]
        distance, norm, other_norm = (math.hypot(*each) for each in zip(*by_shard, strict=True))
        distances[name] = distance
        norms[name] = max(norm, other_norm)
    return _relative(distances, norms, _MODEL_NORM_SHARE)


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
