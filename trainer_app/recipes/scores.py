"""What can be told from a loss and its target: what its mean is over, and whether there is an accuracy."""

from typing import Any

import torch
from torch import Tensor, nn


def loss_weight(loss: object, target: Any) -> Tensor | None:
    """What torch's class losses divide by, given class weights and ignored targets. None: a mean over samples."""
    if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or not _is_labels(target):
        return None
    counted = target != loss.ignore_index
    if loss.weight is None:
        return counted.sum()
    return (loss.weight[target.long() * counted] * counted).sum()


def accuracy(loss: object, output: Any, target: Any) -> tuple[Tensor, Tensor | int] | None:
    """The share of right answers and the number of answers, or None if this is not classification."""
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        return None
    precise = torch.promote_types(output.dtype, torch.float32)
    if isinstance(loss, nn.BCEWithLogitsLoss | nn.BCELoss):
        threshold = 0.5 if isinstance(loss, nn.BCELoss) else 0.0
        return ((output > threshold) == (target > 0.5)).to(precise).mean(), target.numel()
    if output.ndim < 2 or output.size(1) < 2:
        return None
    if isinstance(loss, nn.CrossEntropyLoss) and target.shape == output.shape:
        target = target.argmax(dim=1)
    if not _is_labels(target) or target.shape != output.shape[:1] + output.shape[2:]:
        return None
    counted = target != getattr(loss, "ignore_index", -100)
    right = (output.argmax(dim=1) == target) & counted
    return right.sum().to(precise) / counted.sum().clamp(min=1), counted.sum()


def _is_labels(target: Any) -> bool:
    return isinstance(target, Tensor) and not target.is_floating_point()
