"""Noticing a loss that is not finite."""

import math
from types import SimpleNamespace

import pytest
import torch

from trainer_app.data.steps import Position
from trainer_app.training.step.nonfinite import BadLoss, NonFiniteLosses, describe


def watched(*values):
    position = Position(step=6)
    losses = NonFiniteLosses(position)
    for index, value in enumerate(values):
        losses.watch(torch.tensor(value), [index])
        position.step += 1
    return losses


def test_the_first_bad_loss_is_kept():
    assert not watched(1.0, 2.0).check(False, None)
    losses = watched(1.0, math.inf, math.nan)
    assert losses.check(False, None)
    assert losses.first == BadLoss(8, math.inf, [1])


@pytest.mark.parametrize(("scale", "is_bad"), [(1.0, False), (0.5, True)])
def test_a_gradient_scaler_first_gets_to_lower_its_scale(scale, is_bad):
    assert watched(math.inf).check(False, SimpleNamespace(get_scale=lambda: scale)) == is_bad


def test_the_message_names_the_earliest_step_of_any_rank():
    by_rank = [BadLoss(5, math.nan, [0]), None, BadLoss(4, math.inf, [7, 8]), BadLoss(4, math.nan, [9])]
    assert "(inf) in step 4, on rank 2, for samples 7, 8, 9.\nKept." in describe(by_rank, "Kept.")
