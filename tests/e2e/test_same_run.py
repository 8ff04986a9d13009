"""Guarantee 1, against a plain loop in float64."""

import pytest

from tests.oracle import Plain, arguments, layout

LAYOUTS = ["1", "1a4", "2a3", "3", "3a2", "2x2", "2x2a4"]


@pytest.mark.parametrize("tokens", [1, 9], ids=["samples", "tokens"])
@pytest.mark.parametrize("shape", LAYOUTS)
def test_weights_losses_and_scores_are_the_plain_loops(app, shape, tokens):
    task = {"size": 53, "batch": 13, "epochs": 3, "tokens": tokens, "schedule": "cosine"}  # the last step has 1 sample
    run = app.train(*arguments(**task), *layout(shape), "trainer.gradient_clip_val=0.5")
    plain = Plain(**task, clip=0.5)
    assert plain.gap(run) < 1e-9
    assert run.curve("train/loss") == pytest.approx(plain.losses, abs=1e-9)
    assert run.result["metrics"]["val/loss"] == pytest.approx(plain.val_loss, abs=1e-9)
    assert (run.result["global_step"], run.result["samples_seen"]) == (15, 159)
