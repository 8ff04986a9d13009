"""Tells how a loss combines its samples, from its values on joined and repeated groups of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_UNEXPLAINED_SHARE = 0.05  # an explanation must leave less than this share of what it explains
_GROUPS_TO_REPEAT = 3


@dataclass(frozen=True)
class MicrobatchLoss:
    """The loss of some samples as one microbatch, and what training would weigh it by."""

    samples: list[Any]
    value: float
    weight: float


LossFunction = Callable[[list[Any]], MicrobatchLoss]


def find_flaw(loss_of: LossFunction, groups: list[list[Any]], noise: float) -> str | None:
    """Returns the kind of cause that the loss shows: "summed", "token_mean" or "mixing".

    Returns None for a loss that is the mean that its weight says, to within the relative `noise`.
    """
    losses = [loss_of(group) for group in groups]
    losses = [loss for loss in losses if math.isfinite(loss.value)]
    tolerance = noise * max((abs(loss.value) for loss in losses), default=0)

    for loss in losses[:_GROUPS_TO_REPEAT]:
        if flaw := _flaw_when_repeated(loss_of, loss, tolerance):
            return flaw

    milder_flaw = None
    for first, second in zip(losses[::2], losses[1::2], strict=False):
        flaw = _flaw_when_joined(loss_of, first, second, tolerance)
        if flaw == "mixing":
            return flaw
        if flaw:
            milder_flaw = flaw
    return milder_flaw


def _flaw_when_repeated(
    loss_of: LossFunction, once: MicrobatchLoss, tolerance: float
) -> str | None:
    """Repeats every sample, which changes no mean, and makes a sum grow evenly."""
    twice = loss_of(once.samples * 2).value
    thrice = loss_of(once.samples * 3).value
    growth = twice - once.value
    if not abs(growth) > tolerance:  # which NaN is not either
        return None
    if abs(thrice - twice - growth) <= _UNEXPLAINED_SHARE * abs(growth) + tolerance:
        return "summed"
    return "mixing"


def _flaw_when_joined(
    loss_of: LossFunction, first: MicrobatchLoss, second: MicrobatchLoss, tolerance: float
) -> str | None:
    """Joins two groups, whose loss should be the weighted mean of their losses."""
    joined = loss_of(first.samples + second.samples).value
    total_weight = first.weight + second.weight or 1
    expected = (first.weight * first.value + second.weight * second.value) / total_weight
    error = abs(joined - expected)
    if not error > tolerance:  # which NaN is not either
        return None
    lower, upper = sorted([first.value, second.value])
    if not lower - tolerance <= joined <= upper + tolerance:
        return "mixing"

    # It may be a mean with other weights. If so, those weights also predict the loss with the
    # first group doubled.
    first_share = (joined - second.value) / (first.value - second.value)
    weighted_sum = 2 * first_share * first.value + (1 - first_share) * second.value
    predicted = weighted_sum / (1 + first_share)
    doubled = loss_of(first.samples * 2 + second.samples).value
    if abs(doubled - predicted) > _UNEXPLAINED_SHARE * error + tolerance:
        return "mixing"
    return "token_mean"
