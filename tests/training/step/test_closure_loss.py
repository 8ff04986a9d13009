"""The loss that an optimizer's closure returns."""

import pytest
import torch

from tests.threads import on_ranks
from trainer_app.training.step import closure_loss


def test_only_optimizers_that_may_read_the_loss_pay_for_it():
    class Renamed(torch.optim.Adam):
        pass

    class Own(torch.optim.SGD):
        def step(self, closure):
            return closure()

    kinds = torch.optim.SGD, torch.optim.AdamW, Renamed, torch.optim.LBFGS, Own
    reads = [closure_loss.is_read_by(kind([torch.zeros(1, requires_grad=True)])) for kind in kinds]
    assert reads == [False, False, False, True, True]


def test_every_rank_gets_the_weighted_mean_even_one_without_a_loss():
    by_rank = [[(torch.tensor(1.0), 3), (torch.tensor(2.0), 1)], [(5.0, 4)], []]
    means = on_ranks(3, lambda group: closure_loss.mean(by_rank[group.rank], 8, group).item())
    assert means == [pytest.approx(25 / 8)] * 3
