"""On a real GPU, what tests/e2e/test_pretend_gpu.py shows on the pretend one, and what that cannot show."""

import pytest

from tests.gpu.target import BACKEND, ON_GPU, end_rehearsal
from tests.oracle import arguments, layout
from tests.project.toy import recorded


@pytest.mark.parametrize("ranks", [pytest.param(ranks, marks=pytest.mark.gpu(devices=ranks)) for ranks in (1, 2)])
def test_a_torchmetric_may_stay_on_the_cpu(app, ranks):
    run = app.train(*arguments(model="on_device.ScoresOnBothSides", epochs=1), ON_GPU, f"trainer.devices={ranks}")
    scores = [run.result["metrics"][f"val/{name}"] for name in ("moved", "on_host", "mean_rank")]
    assert scores == [sum(range(7)), sum(range(7)), (ranks - 1) / 2]
    assert ranks == 1 or f"ddp over {BACKEND}" in run.said


@pytest.mark.gpu(devices=2)
def test_gradients_pass_through_all_gather(app):
    task = [*arguments(model="on_device.GathersWithGradients", size=24, epochs=1, val=0), ON_GPU]
    one, two = (app.train(*task, *layout(ranks), into=f"on-{ranks}") for ranks in "12")
    assert (two.weights - one.weights).abs().max() < 1e-9


@pytest.mark.gpu
def test_what_is_drawn_on_the_gpu_while_building_follows_the_seed(app):
    for number, seed in enumerate([1, 1, 2]):
        task = [*arguments(model="on_device.BuiltOnTheGpu", epochs=1, val=0), ON_GPU, f"seed={seed}"]
        app.train(*task, into=f"run-{number}")
    first, again, other = (value for name, value in recorded(app.cwd, "drawn") if name == "model")
    assert first == again != other


@pytest.mark.gpu
def test_an_lstm_with_dropout_resumes_bit_for_bit(app):
    task = [*arguments(model="on_device.Recurrent", tokens=5), ON_GPU, *layout("1a2")]
    task += ["trainer.precision=32-true", "trainer.deterministic=true"]
    alone = app.train(*task, into="alone")
    app.train(*task, env={"TOY_FAULT": "SIGTERM:3:0"}, expect=143)
    assert app.train(*task).weights.equal(alone.weights)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_fused_optimizer_is_clipped_as_another_is(app, precision):
    more = [ON_GPU, f"trainer.precision={precision}", "trainer.gradient_clip_val=0.5"]
    fused, plain = (
        app.train(*arguments(model="on_device.WithAdam", fused=choice), *more, into=f"fused-{choice}")
        for choice in (True, False)
    )
    assert (fused.weights - plain.weights).abs().max() < 1e-3
    end_rehearsal("the fused kernel")
    assert fused.checkpoint()["optimizer_states"][0]["param_groups"][0]["fused"]


@pytest.mark.gpu
def test_16_mixed_with_clipping_does_not_wait(app):
    end_rehearsal("CUDA's check for waits")
    task = [*arguments(model="on_device.WithAdamNeverWaiting", size=240, epochs=1, fused=True), ON_GPU]
    more = ["trainer.precision=16-mixed", "trainer.gradient_clip_val=0.5", "trainer.log_every_n_steps=10"]
    assert app.train(*task, *more).result["global_step"] == 20
