import torch

from trainer_app.compat.grad_scaler import handles_unscaling


def test_only_a_fused_optimizer_handles_unscaling():
    parameters = [torch.zeros(1, requires_grad=True)]
    assert handles_unscaling(torch.optim.AdamW(parameters, fused=True))
    assert not handles_unscaling(torch.optim.AdamW(parameters))
