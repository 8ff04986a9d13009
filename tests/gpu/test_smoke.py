"""The first thing to try on a GPU: the default model in bf16 is trained, stopped, resumed and evaluated."""

import math

import pytest

from tests.gpu.target import DEVICE, ON_GPU
from tests.harness import COMMAND, App

pytestmark = pytest.mark.gpu

TASK = ["trainer=gpu", ON_GPU, "trainer.max_steps=20", "trainer.log_every_n_steps=1", "data.global_batch_size=16"]
TASK += ["+callbacks.stop._target_=on_gpu.StopOnRequest"]


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with App(tmp_path_factory.mktemp("smoke")) as made:
        yield made


@pytest.fixture(scope="module")
def trained(app):
    """Unlike the other runs, this one starts in a fresh interpreter, as a user's does."""
    run = app["trained"]
    run.said = app.shell(*COMMAND, *TASK, "run_dir=trained").wait().text
    return run


@pytest.fixture(scope="module")
def stopped(app):
    run = app.train(*TASK, env={"STOP_AFTER": 8}, expect=143)
    return run.result["status"], run.checkpoint()["global_step"]


def test_train(trained):
    print(trained.said)
    assert f"bf16-mixed on {DEVICE}" in trained.said
    losses = trained.curve("train/loss")
    assert losses[20] < losses[1] - 0.2


def test_stop(stopped):
    assert stopped == ("stopped", 8)


def test_resume(app, trained, stopped):
    resumed = app.train(*TASK)
    assert "continuing from step 8" in resumed.said
    assert resumed.curve("train/loss") == pytest.approx(trained.curve("train/loss"), rel=0.01)


def test_evaluate(app, trained):
    app.run("command=evaluate", "run_dir=trained")
    [path] = trained.path.glob("evaluate-*.json")
    score = trained.json(path.stem)["metrics"]["val/loss"]
    assert math.isclose(score, trained.result["metrics"]["val/loss"], rel_tol=0.01)
