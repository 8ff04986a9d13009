"""Padding batches and left-out microbatches give no parameter a gradient, so weight decay does not move it."""

import pytest
import torch

from tests.sharded_oracle import Plain, arguments

slow = pytest.mark.slow
DDP = ["trainer.strategy=ddp", "trainer.find_unused_parameters=true"]


@pytest.mark.parametrize("layout", ["1", pytest.param("2", marks=slow)])
def test_a_left_out_microbatch_leaves_unused_parameters_alone(app, layout):
    run = app.train(*arguments(layout, skips=True), *DDP, "data.per_device_batch_size=1")
    assert Plain(skips=True).gap(run) < 1e-9


@slow
@pytest.mark.parametrize(("layout", "strategy"), [("3", DDP), ("3", []), ("2x2n", [])])
def test_a_layer_that_only_a_padding_batch_draws_is_left_alone(app, layout, strategy):
    fixed = "data.microbatches_per_step=5"
    alone = app.train(*arguments("1", "DroppedLayers"), fixed, "trainer.strategy=ddp", into="alone")
    run = app.train(*arguments(layout, "DroppedLayers"), fixed, *strategy)
    torch.testing.assert_close(
        torch.load(run.path / "whole.pt"), torch.load(alone.path / "whole.pt"), rtol=0, atol=1e-9
    )
