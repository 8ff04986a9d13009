"""Relative distances between two runs' tensors, measured so that rounding stays small and a flaw does not."""

import math

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
_SKETCH = 16_381  # a prime, so that no layer's rows line up with it
_SHARE = 0.05  # of the whole model's norm, added to each tensor's: a gradient that is 0 in theory is all rounding


def flat(tensor: Tensor) -> Tensor:
    """On the host, in at least float32. It may share the tensor's memory."""
    tensor = tensor.detach().to_dense().cpu()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).flatten()


def _sketch(tensor: Tensor) -> Tensor:
    """A large tensor folded with fixed random signs, which keeps norms and distances to about one percent."""
    values = flat(tensor)
    if len(values) <= _SKETCH:
        return values.clone()
    rows = torch.nn.functional.pad(values, (0, -len(values) % _SKETCH)).view(-1, _SKETCH)
    signs = torch.randint(2, (len(rows),), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (rows * signs[:, None]).sum(0)


def sketches(tensors: Tensors) -> Tensors:
    return {name: _sketch(tensor) for name, tensor in tensors.items()}


def _norm(tensor: Tensor) -> float:
    if 1e-15 < (quick := float(torch.linalg.vector_norm(tensor))) < math.inf:
        return quick
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=torch.float64))


def _relative(
    distances: dict[str, float], sizes: dict[str, float], share: float
) -> dict[str, float]:
    floor = share * math.hypot(*sizes.values())
    return {
        name: gap and gap / max(sizes[name] + floor, gap / 1e6) for name, gap in distances.items()
    }


def between(ours: Tensors, theirs: Tensors, share: float = _SHARE) -> dict[str, float]:
    """A tensor that one side lacks counts as zeros."""
    distances, sizes = {}, {}
    for name, either in (ours | theirs).items():
        a, b = (side.get(name, torch.zeros_like(either)) for side in (ours, theirs))
        sizes[name] = max(_norm(a), _norm(b))
        distances[name] = _norm(a - b) if a.shape == b.shape else sizes[name]
    return _relative(distances, sizes, share)


def of_updates(
    ours: Tensors, theirs: Tensors, before: Tensors, gradients: Tensors
) -> dict[str, float]:
    """How far two updates from the same weights are apart, as a share of the update.

    Each element counts by its gradient. Adam moves an element whose gradient is mere rounding as far as any other, in
    a direction that rounding picks, and such an element has no bearing on the loss.
    """
    distances, sizes = {}, {}
    for name, gradient in gradients.items():
        if name in theirs and name in before and ours[name].shape == theirs[name].shape:
            own, other, old, weight = (
                flat(ours[name]),
                flat(theirs[name]),
                flat(before[name]),
                flat(gradient),
            )
            beyond_last_bit = (
                (own - other).abs_().sub_(own.abs(), alpha=torch.finfo(ours[name].dtype).eps)
            )
            distances[name] = _norm(beyond_last_bit.clamp_(min=0).mul_(weight))
            sizes[name] = max(_norm((own - old).mul_(weight)), _norm((other - old).mul_(weight)))
    return _relative(distances, sizes, _SHARE)
