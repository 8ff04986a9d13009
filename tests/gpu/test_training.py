"""What only a CUDA device can show. `scripts/gpu` runs these."""

import pytest
import torch

from tests.oracle import Plain, arguments, layout

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]
ON_GPU = "trainer.accelerator=gpu"


@pytest.mark.parametrize(("shape", "needed"), [("1a3", 1), ("2a2", 2), ("2x1", 2)])
def test_the_plain_loops_weights(app, shape, needed):
    if needed > GPUS:
        pytest.skip(f"needs {needed} CUDA devices")
    task = {"size": 53, "batch": 13, "tokens": 9, "schedule": "cosine"}
    run = app.train(*arguments(**task), ON_GPU, *layout(shape), "data.num_workers=1")
    assert "on cuda" in run.said
    assert Plain(**task).gap(run) < 1e-9


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_resume_is_bit_for_bit_and_goes_on_on_the_cpu(app, precision):
    task = [*arguments(dropout=0.3), ON_GPU, f"trainer.precision={precision}", "trainer.deterministic=true"]
    alone = app.train(*task, into="alone")
    app.train(*task, env={"TOY_FAULT": "SIGTERM:3:0"}, expect=143)
    assert app.train(*task).weights.equal(alone.weights)
    more = ["trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.max_epochs=3"]
    assert app.train(*task, *more, env={"CUDA_VISIBLE_DEVICES": ""}).result["global_step"] == 15


def test_real_memory_decides_the_microbatch(app):
    run = app.train(*arguments(model="modules.Hungry", size=64, batch=32, epochs=1), ON_GPU)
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


def test_a_background_save_and_the_compiled_recipe(app):
    more = ["model=gpt_25m", "trainer.compile=true", "trainer.max_steps=6", "checkpoint.every_n_steps=2"]
    run = app.train("trainer=gpu", *more, "data.global_batch_size=8", seconds=150)
    assert run.checkpoint("step-00000004")["optimizer_states"][0]["param_groups"][0]["fused"]
