"""Tells from a loss and its target what the loss's mean is over, and what the accuracy is."""

from typing import Any

import torch
from torch import Tensor, nn

_DEFAULT_IGNORE_INDEX = -100


def loss_weight(loss: object, target: Any) -> Tensor | None:
    """Returns what one of torch's class losses divides by, given its weights and ignored targets.

    Returns None for any other loss, which is taken for a mean over the samples.
    """
    if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or not _is_labels(target):
        return None
    is_counted = target != loss.ignore_index
    if loss.weight is None:
        return is_counted.sum()
    # An ignored target is no index into the weights, so it becomes 0 for the lookup.
    weights = loss.weight[target.long() * is_counted]
    return (weights * is_counted).sum()


def accuracy(loss: object, output: Any, target: Any) -> tuple[Tensor, Tensor | int] | None:
    """Returns the share of right answers and the number of answers.

    Returns None if this is not classification.
    """
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        return None
    if isinstance(loss, nn.BCELoss):
        return _binary_accuracy(output, target, threshold=0.5)
    if isinstance(loss, nn.BCEWithLogitsLoss):
        return _binary_accuracy(output, target, threshold=0.0)
    if output.ndim < 2 or output.size(1) < 2:
        return None
    if isinstance(loss, nn.CrossEntropyLoss) and target.shape == output.shape:
        target = target.argmax(dim=1)  # The target is a probability for each class.
    shape_without_classes = output.shape[:1] + output.shape[2:]
    if not _is_labels(target) or target.shape != shape_without_classes:
        return None
    is_counted = target != getattr(loss, "ignore_index", _DEFAULT_IGNORE_INDEX)
    is_right = (output.argmax(dim=1) == target) & is_counted
    answer_count = is_counted.sum()
    share = is_right.sum().to(_score_dtype(output)) / answer_count.clamp(min=1)
    return share, answer_count


def _binary_accuracy(output: Tensor, target: Tensor, threshold: float) -> tuple[Tensor, int]:
    is_right = (output > threshold) == (target > 0.5)
    return is_right.to(_score_dtype(output)).mean(), target.numel()


def _score_dtype(output: Tensor) -> torch.dtype:
    return torch.promote_types(output.dtype, torch.float32)


def _is_labels(target: Any) -> bool:
    return isinstance(target, Tensor) and not target.is_floating_point()
