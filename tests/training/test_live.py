"""The parts of the live state that need no process."""

import torch

from trainer_app.training import closures


def test_of_torchs_optimizers_only_lbfgs_is_given_the_whole_loss():
    class Renamed(torch.optim.AdamW):
        pass

    class Own(torch.optim.SGD):
        def step(self, closure):
            return closure()

    kinds = torch.optim.SGD, torch.optim.AdamW, Renamed, torch.optim.LBFGS, Own
    reads = [closures.reads_its_loss(kind([torch.zeros(1, requires_grad=True)])) for kind in kinds]
    assert reads == [False, False, False, True, True]
