"""Guarantee 1, against a plain loop in float64."""

import json
import os

import pytest

from tests.oracle import Plain, arguments, layout
from tests.project.toy import recorded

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


def test_512_on_20_ranks_is_512(app):
    plan = app.run(
        "command=plan", "format=json", *layout("5x4"), "data.global_batch_size=512", "data.per_device_batch_size=8"
    )
    assert json.loads(plan.out) | {"global_batch_size": 512, "accumulate_grad_batches": 4} == json.loads(plan.out)
    run = app.train(*arguments(size=1100, batch=512, epochs=1), *layout("5"), "data.per_device_batch_size=8")
    assert Plain(size=1100, batch=512, epochs=1).gap(run) < 1e-9


def test_a_short_last_step_is_a_step_on_its_samples_alone(app):
    run = app.train(*arguments(size=10, batch=8, epochs=1), *layout("1a4"))
    assert Plain(size=10, batch=8, epochs=1).gap(run) < 1e-9


@pytest.mark.parametrize("shape", ["1a5", "3a2"])
def test_microbatches_without_a_token_count_for_nothing(app, shape):
    task = {"size": 40, "batch": 8, "tokens": 2, "least": 0}
    assert Plain(**task).gap(app.train(*arguments(**task), *layout(shape))) < 1e-9


def test_what_a_module_sees_is_the_same_on_every_layout_and_worker_count(app):
    def seen(name, *more):
        (folder := app.cwd / name).mkdir()
        app.run(*arguments(model="modules.Seeing", size=48), "+data.train_dataset.noise=0.1", *more, cwd=folder)
        samples = {(step, *row) for step, *columns in recorded(folder, "samples") for row in zip(*columns, strict=True)}
        return samples, *({tuple(each) for each in recorded(folder, name)} for name in ("reads", "ends"))

    one = seen("one")
    assert sorted(index for step, index, _ in one[0] if step < 4) == list(range(48))
    assert len({value for _, _, value in one[0]}) == 96  # each epoch draws its own noise
    assert seen("many", *layout("2a3"), "data.num_workers=2") == one


def test_gradients_are_reduced_once_a_step(app):
    app.train(*arguments(model="modules.CountingReductions", epochs=1), *layout("2a3"))
    assert recorded(app.cwd, "reductions") == [0, 1, 2, 3, 4] * 2


def test_the_order_without_shuffling_and_the_last_step_dropped(app):
    run = app.train(*arguments(), *layout("2"), "data.shuffle=false", "data.drop_last=true")
    assert Plain(order=lambda _: list(range(48))).gap(run) < 1e-9


def test_another_seed_is_another_run(app):
    run = app.train(*arguments(), "seed=7")
    assert Plain(seed=7).gap(run) < 1e-9 < 1e-3 < Plain(seed=0).gap(run)


def test_workers_see_what_a_hook_changes_in_the_data_set(app):
    task = [*arguments(model="sources.Teaching"), "data.train_dataset._target_=sources.Curriculum"]
    with_workers = app.train(*task, "data.num_workers=1", into="a")
    assert with_workers.weights.equal(app.train(*task, into="b").weights)
    assert Plain().gap(with_workers) > 1e-3


def test_batch_norm_survives_ranks_with_nothing_to_do(app):
    run = app.train(*arguments(size=14, epochs=1, norm=True), *layout("3a2"))
    assert run.checkpoint()["state_dict"]["net.0.num_batches_tracked"] == 3
    assert "BatchNorm (net.0)" in run.said


@pytest.mark.slow
def test_compiling_keeps_the_run(app):
    env = {"TORCHINDUCTOR_CACHE_DIR": app.cwd / "cache"}
    run = app.train(*arguments(size=24, model="modules.Compilable"), *layout("2a2"), "trainer.compile=true", env=env)
    assert Plain(size=24).gap(run) < 1e-9
    assert run.result["metrics"]["compiled"] == 1


def test_compressed_gradients_are_rounded_and_no_more(app):
    run = app.train(*arguments(), *layout("2"), "trainer.compress_gradients=true")
    assert 1e-9 < Plain().gap(run) < 1e-2


def test_ranks_share_the_cores_unless_the_user_says(app):
    cores = len(os.sched_getaffinity(0))
    task = [*arguments(model="modules.Seeing", epochs=1), *layout("2")]
    app.run(*task, env={"OMP_NUM_THREADS": None})
    app.run(*task, env={"OMP_NUM_THREADS": 3})
    ours, theirs = recorded(app.cwd, "threads")[:2]
    assert (1 <= ours <= max(1, cores // 2), theirs) == (True, 3)
