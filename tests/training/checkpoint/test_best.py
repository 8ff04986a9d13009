"""Which checkpoint is the best one."""

import math
from types import SimpleNamespace

import pytest
import torch

from trainer_app.config.parse import parse
from trainer_app.data.steps import Position
from trainer_app.errors import Failed
from trainer_app.training.checkpoint.best import BestScore
from trainer_app.training.checkpoint.state import UNKNOWN_STEP


def best_of(monitor="loss", mode="min"):
    return BestScore(parse({"model": {"_target_": "toy.Net"}, "checkpoint": {"monitor": monitor, "mode": mode}}))


@pytest.mark.parametrize(("mode", "steps"), [("min", [1, 4]), ("max", [1, 3])])
def test_only_a_strictly_better_number_is_a_new_best(mode, steps):
    best = best_of(mode=mode)
    scores = [math.nan, 2.0, 2.0, 3.0, 1.0, math.nan]
    assert [step for step, score in enumerate(scores) if best.update({"loss": score}, step)] == steps
    assert (best.step, best.score) == (steps[-1], scores[steps[-1]])


def test_a_monitor_that_is_not_logged():
    assert not best_of().update({"other": 1.0}, 1)
    with pytest.raises(Failed, match="checkpoint.monitor=loss is not logged.\nThe model logs other."):
        best_of().check_is_logged({"other": 1.0})


@pytest.mark.parametrize(
    ("monitor", "saved_step", "step_on_disk", "expected"),
    [
        ("loss", 4, 6, (0.5, 4)),
        ("loss", UNKNOWN_STEP, 6, (0.5, 6)),  # a checkpoint of the first release
        ("loss", UNKNOWN_STEP, 9, (0.5, None)),  # after a rewind
        ("accuracy", 4, 4, (None, None)),
        (None, 4, 4, (None, 4)),
    ],
)
def test_continuing_a_run(tmp_path, monitor, saved_step, step_on_disk, expected):
    torch.save({"global_step": step_on_disk}, tmp_path / "best.ckpt")
    state = SimpleNamespace(best=["loss", "min", 0.5], best_step=saved_step, position=Position(step=8))
    best = best_of(monitor)
    best.continue_from(state, tmp_path / "best.ckpt")
    assert (best.score, best.step) == expected
