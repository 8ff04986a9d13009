"""Tells how a loss combines its samples, from its values on groups of samples that are joined and repeated."""

import math
from collections.abc import Callable
from typing import Any

Loss = Callable[[list[Any]], tuple[float, float]]  # the loss of a microbatch, and its weight
_FIT = 0.05  # an explanation must leave less than this share of what it explains


def flaw(loss: Loss, groups: list[list[Any]], noise: float) -> str | None:
    """summed, token_mean or mixing. None for a loss that is the mean that its weight says, to within `noise`."""
    alone = [(group, *loss(group)) for group in groups]
    alone = [each for each in alone if math.isfinite(each[1])]
    slack = noise * max((abs(value) for _, value, _ in alone), default=0)
    for group, once, _ in alone[:3]:
        twice, thrice = loss(group * 2)[0], loss(group * 3)[0]
        if abs(growth := twice - once) > slack:  # no mean changes when each sample is there twice
            return (
                "summed" if abs(thrice - twice - growth) <= _FIT * abs(growth) + slack else "mixing"
            )
    found = None
    for (a, loss_a, weight_a), (b, loss_b, weight_b) in zip(alone[::2], alone[1::2], strict=False):
        joined = loss(a + b)[0]
        error = abs(joined - (weight_a * loss_a + weight_b * loss_b) / (weight_a + weight_b or 1))
        if not error > slack:
            continue
        if not min(loss_a, loss_b) - slack <= joined <= max(loss_a, loss_b) + slack:
            return "mixing"
        # A mean with other weights, then. If so, those weights also predict the loss with the first group doubled.
        share = (joined - loss_b) / (loss_a - loss_b)
        predicted = (2 * share * loss_a + (1 - share) * loss_b) / (1 + share)
        if abs(loss(a + a + b)[0] - predicted) > _FIT * error + slack:
            return "mixing"
        found = "token_mean"
    return found
