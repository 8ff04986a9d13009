"""Under fsdp the other ranks wait for a stuck one in the middle of their own pass. The stuck one is still named."""

import pytest

from tests.e2e.test_hangs import HOST
from tests.oracle import arguments, layout

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "shape", "activity"),
    [
        ("hanging.StuckBeforeForward", "3", "in training_step"),
        ("hanging.StuckInBackward", "2x1", "in the backward pass"),
    ],
)
def test_the_stuck_rank_is_named(app, model, shape, activity):
    task = [*arguments(model=model), *layout(shape), "trainer.strategy=fsdp", "trainer.hang_timeout=2"]
    run = app.train(*task, expect=1)
    assert f"rank 1 on {HOST} is stuck {activity}" in run.result["error"]
    assert "hanging.py" in run.said
