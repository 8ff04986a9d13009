"""What is due after which step."""

import pytest

from trainer_app.config.parse import parse
from trainer_app.data.steps import Position
from trainer_app.training.loop.schedule import Schedule
from trainer_app.training.step.executor import FinishedStep

PER_EPOCH = 4


def config(checkpoint=None, **trainer):
    return parse({"model": {"_target_": "toy.Net"}, "trainer": trainer, "checkpoint": checkpoint or {}})


def steps_where(is_due, **settings):
    """Returns the steps of three epochs after which `is_due(schedule, step, epoch)` holds."""
    found = []
    for number in range(1, 3 * PER_EPOCH + 1):
        epoch, batch_idx = divmod(number - 1, PER_EPOCH)
        position = Position(number, *divmod(number, PER_EPOCH))
        step = FinishedStep(1, batch_idx, ends_epoch=batch_idx == PER_EPOCH - 1)
        if is_due(Schedule(config(**settings), position), step, epoch):
            found.append(number)
    return found


@pytest.mark.parametrize(
    ("interval", "every_n_epochs", "expected"),
    [(None, 1, [4, 8, 12]), (None, 2, [8]), (5, None, [5, 10]), (0.5, 1, [2, 4, 6, 8, 10, 12]), (0.75, 3, [11])],
)
def test_validation(interval, every_n_epochs, expected):
    def is_due(schedule, step, epoch):
        return schedule.validation_is_due(step, epoch, every_n_epochs, PER_EPOCH)

    assert steps_where(is_due, val_check_interval=interval) == expected


def test_the_last_step_is_logged_whatever_the_interval():
    assert steps_where(lambda schedule, *_: schedule.logging_is_due(), log_every_n_steps=5, max_epochs=3) == [5, 10, 12]


def test_saving_by_steps():
    assert steps_where(lambda schedule, *_: schedule.save_is_due(), checkpoint={"every_n_steps": 5}) == [5, 10]


@pytest.mark.parametrize(("limits", "total"), [({"max_epochs": 3}, 13), ({"max_epochs": 3, "max_steps": 9}, 9)])
def test_the_total_counts_on_from_the_position(limits, total):
    assert Schedule(config(**limits), Position(step=6, epoch=1, index=1)).total_steps(PER_EPOCH) == total
