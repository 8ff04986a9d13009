from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision, Precision

from trainer_app.errors import Refused
from trainer_app.recipes.common.optimization import WarmupCosine, fused_where_possible, run_length


def schedule(*arguments):
    return WarmupCosine(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0), *arguments)


def rates(scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return seen


def test_the_rate_rises_then_follows_a_cosine():
    assert rates(schedule(6, 2), 7) == pytest.approx([0.5, 1, 1, 0.8682, 0.55, 0.2318, 0.1], abs=1e-4)


def test_the_default_warmup_fits_any_run():
    assert rates(schedule(1), 1) == [1]
    assert rates(schedule(50), 5) == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])


def test_a_warmup_longer_than_the_run_is_refused():
    with pytest.raises(Refused, match="warmup_steps=50 .* 20 steps"):
        schedule(20, 50)


def test_a_new_length_holds_from_the_first_step_after_resuming():
    short, longer = schedule(10, 2), schedule(30, 2)
    rates(short, 10)
    longer.optimizer.load_state_dict(short.optimizer.state_dict())
    longer.load_state_dict(short.state_dict())
    assert rates(longer, 20) == rates(schedule(30, 2), 30)[10:]


@pytest.mark.parametrize("steps", [-1, float("inf")])
def test_an_endless_run_is_refused(steps):
    with pytest.raises(Refused, match="trainer.max_steps"):
        run_length(SimpleNamespace(estimated_stepping_batches=steps))


@pytest.mark.parametrize(
    ("device", "precision", "clip", "fused"),
    [
        ("cuda", Precision(), 1, True),
        ("cuda", MixedPrecision("bf16-mixed", "cpu"), None, True),
        ("cuda", MixedPrecision("bf16-mixed", "cpu"), 1, None),
        ("cpu", Precision(), None, None),
    ],
)
def test_the_kernel_follows_this_machine_and_not_the_checkpoint(device, precision, clip, fused):
    trainer = SimpleNamespace(precision_plugin=precision, gradient_clip_val=clip)
    parameters = [torch.zeros(1, requires_grad=True)]
    module = SimpleNamespace(trainer=trainer, device=torch.device(device), parameters=lambda: parameters)
    optimizer = fused_where_possible(module, torch.optim.AdamW, parameters)
    assert optimizer.param_groups[0]["fused"] is fused
    optimizer.load_state_dict(torch.optim.AdamW(parameters, fused=not fused).state_dict())
    assert optimizer.param_groups[0]["fused"] is fused


def test_complex_parameters_are_not_fused():
    trainer = SimpleNamespace(precision_plugin=None, gradient_clip_val=None)
    parameters = [torch.zeros(1, dtype=torch.complex64, requires_grad=True)]
    module = SimpleNamespace(trainer=trainer, device=torch.device("cuda"), parameters=lambda: parameters)
    assert not fused_where_possible(module, torch.optim.AdamW, parameters).param_groups[0]["fused"]
