"""The ranks hold the same weights, or the run says that they do not."""

import os

import pytest

from tests.oracle import layout
from tests.stock import ours, stock, task


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("SteersByLoss", "2a2"),
        ("SteersByLoss", "3"),
        ("SteersByHand", "3"),
        ("SteersInItsHook", "2a2"),
        ("SecondOrder", "1"),
        ("SecondOrder", "2a2"),
        ("SumsInEpochHook", "2"),
    ],
)
def test_weights_and_logged_values_are_stock_lightnings_on_every_rank(app, name, shape):
    ends = ours(app, name, "data.global_batch_size=8", *layout(shape)).ends
    expected = stock(app.cwd, name)
    assert ends == [ends[0]] * int(shape[0])
    assert ends[0] == {key: pytest.approx(value, abs=1e-9) for key, value in expected.items()}


def test_drift_in_the_first_steps_is_named(app):
    run = ours(app, "DriftsFrom", "data.global_batch_size=8", *layout("3"), "launcher.max_restarts=1", expect=1)
    host = os.uname().nodename
    said = " ".join(run.said.split())
    assert said.count("drifted apart by step 1: second.bias differs.") == 1
    assert f"one value on rank 0 on {host}, rank 2 on {host}; another on rank 1 on {host}." in said
    assert "Likely cause" in said
    assert "No checkpoint has been saved yet" in said


def test_later_drift_never_replaces_a_good_checkpoint(app):
    more = ["data.global_batch_size=4", *layout("2x1"), "checkpoint.every_n_steps=4"]
    run = ours(app, "DriftsFrom", *more, env={"DRIFT_FROM": 6}, expect=1)
    assert "drifted apart by step 8" in run.result["error"]
    assert "The last checkpoint, of step 4, is untouched" in run.result["error"]
    assert run.checkpoint()["global_step"] == 4


def test_the_check_can_be_turned_off(app):
    ends = ours(app, "DriftsFrom", *layout("2"), "trainer.check_replicas=false").ends
    assert ends[0] != ends[1]


def test_verify_gives_drift_as_the_cause(app):
    more = [*layout("2"), "trainer.check_replicas=false"]
    said = app.run("command=verify", *task("DriftsFrom"), *more, expect=1).err
    assert ("second.bias differs" in said, "outside our seeds" in said) == (True, False)
