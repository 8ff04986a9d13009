"""Training, resuming and fitting the memory, as only a CUDA device can show them."""

import pytest

from tests.gpu.target import DEVICE, ON_GPU, REHEARSAL, end_rehearsal
from tests.oracle import Plain, arguments, layout

pytestmark = pytest.mark.gpu
TWO_GPUS = pytest.mark.gpu(devices=2)
COMPILING = 400 if REHEARSAL else 140  # seconds for a run; compiling for a CPU takes far longer


@pytest.mark.parametrize(("precision", "compiled"), [("bf16-mixed", True), ("16-mixed", False), ("bf16-mixed", False)])
@pytest.mark.timeout(COMPILING + 40)
def test_resume_is_bit_for_bit_and_goes_on_on_the_cpu(app, precision, compiled):
    """An epoch is four steps of 12 samples and one of 2. The stops come just before that step, and after it."""
    task = [
        *arguments(model="on_gpu.Compilable", size=50, batch=12, dropout=0.3),
        ON_GPU,
        f"trainer.precision={precision}",
    ]
    task += ["trainer.deterministic=true", f"trainer.compile={compiled}"]
    task += ["+callbacks.stop._target_=on_gpu.StopOnRequest"]
    alone = app.train(*task, into="alone", seconds=COMPILING)
    for step in 4, 7:
        stopped = app.train(*task, env={"STOP_AFTER": step}, expect=143)
        assert stopped.checkpoint()["global_step"] == step
    assert app.train(*task).weights.equal(alone.weights)
    more = ["trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.compile=false", "trainer.max_epochs=3"]
    assert app.train(*task, *more, env={"CUDA_VISIBLE_DEVICES": ""}).result["global_step"] == 15


@pytest.mark.timeout(COMPILING + 40)
def test_a_background_save_and_the_compiled_recipe(app):
    more = ["trainer.compile=true", "trainer.max_steps=6", "checkpoint.every_n_steps=2", "+trainer.limit_val_batches=0"]
    more += [] if REHEARSAL else ["model=gpt_25m"]
    run = app.train("trainer=gpu", ON_GPU, *more, "data.global_batch_size=8", seconds=COMPILING)
    [optimizer] = run.checkpoint("step-00000004")["optimizer_states"]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {4}
    end_rehearsal("the fused optimizer")
    assert optimizer["param_groups"][0]["fused"]


@pytest.mark.parametrize("shape", ["1a3", pytest.param("2a2", marks=TWO_GPUS), pytest.param("2x1", marks=TWO_GPUS)])
def test_the_plain_loops_weights(app, shape):
    task = {"size": 53, "batch": 13, "tokens": 9, "schedule": "cosine"}
    run = app.train(*arguments(**task), ON_GPU, *layout(shape), "data.num_workers=1")
    assert f"on {DEVICE}" in run.said
    assert Plain(**task).gap(run) < 1e-9


@pytest.mark.gpu(alone=True)
def test_real_memory_decides_the_microbatch(app):
    model = "modules.Limited" if REHEARSAL else "modules.Hungry"
    run = app.train(*arguments(model=model, size=64, batch=32, epochs=1), ON_GPU, env={"LIMIT": 9})
    assert 1 < run.plan["accumulate_grad_batches"] <= 8
    assert Plain(size=64, batch=32, epochs=1).gap(run) < 1e-9


def test_the_host_does_not_wait_between_logged_steps(app):
    task = [*arguments(model="pacing.NeverWaiting", size=240, epochs=1), "trainer.log_every_n_steps=10"]
    assert app.train(*task, ON_GPU, *layout("1a2")).result["global_step"] == 20


def test_nor_does_it_wait_for_a_recipes_count_of_labels(app):
    task = ["model=custom", "model._target_=pacing.NeverWaitingClassifier", "data=custom", "data.global_batch_size=12"]
    task += ["+data.train_dataset._target_=pacing.labelled", "trainer.max_epochs=1", "trainer.log_every_n_steps=10"]
    assert app.train(*task, ON_GPU, *layout("1a2")).result["global_step"] == 20


def test_a_non_finite_loss_is_found_before_the_next_save(app):
    more = ["trainer.log_every_n_steps=50", "checkpoint.every_n_steps=2"]
    run = app.train(*arguments(), ON_GPU, *more, env={"TOY_FAULT": "nan:2:0"}, expect=1)
    assert ("in step 3" in run.said, run.checkpoint()["global_step"]) == (True, 2)
