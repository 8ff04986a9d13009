"""The microbatch and the workers, where both are left to us."""

import pytest

from tests.oracle import Plain, arguments, layout

TASK = {"size": 100, "batch": 32, "model": "modules.Limited"}


@pytest.mark.parametrize(("shape", "only", "accumulation"), [("1", None, 7), ("2", 1, 4), ("2x2", 2, 2)])
def test_the_smallest_accumulation_that_fits(app, shape, only, accumulation):
    run = app.train(*arguments(**TASK), *layout(shape), env={"LIMIT": 5, "LIMIT_RANK": only})
    assert run.plan["accumulate_grad_batches"] == accumulation
    assert Plain(**TASK).gap(run) < 1e-9
    assert len(run.rows) == 8


def test_a_later_batch_restarts_with_a_finer_split_which_a_resume_keeps(app):
    env = {"LIMIT": 8, "LIMIT_FROM": 5, "LIMIT_RANK": 1}
    run = app.train(*arguments(**TASK), *layout("2"), "checkpoint.every_n_steps=2", env=env)
    assert ("out of memory after step 5" in run.said, "continuing from step 4" in run.said) == (True, True)
    run = app.train(*arguments(**TASK, epochs=3), env={"LIMIT": 8})
    assert (run.plan["accumulate_grad_batches"], "out of memory" in run.said) == (4, False)
    assert Plain(**TASK, epochs=3).gap(run) < 1e-9


def test_where_one_sample_does_not_fit(app):
    said = app.train(*arguments(**TASK), env={"LIMIT": 0}, expect=1).said
    assert all(words in said for words in ("one sample", "precision", "activation checkpointing", "smaller input"))


def test_a_stated_split_is_never_changed(app):
    assert "to auto" in app.train(*arguments(**TASK), "data.per_device_batch_size=16", env={"LIMIT": 5}, expect=1).said


def test_workers_follow_each_splits_cost(app):
    task = [*arguments(batch=4, epochs=1), "data.val_dataset._target_=sources.OpensOnFirstUse", "data.num_workers=auto"]
    run = app.train(*task)
    assert run.plan["num_workers"]["train"] == 0 < run.plan["num_workers"]["val"]
    assert "0 workers per rank (only" in run.said
    assert "warn" not in run.said.lower()
    assert Plain(batch=4, epochs=1).gap(run) < 1e-9


def test_throughput_is_logged(app):
    run = app.train(*arguments(tokens=9), "data.train_dataset._target_=sources.SlowOnRankOne", *layout("3"))
    row = {name: float(value) for name, value in run.rows[2].items() if value}
    assert row["perf/slowest_rank"] == 1
    assert row["perf/tokens_per_second"] > row["perf/samples_per_second"] > 0
    assert 0 < row["perf/data_wait"] <= 1
    assert row["perf/peak_memory_mb"] > 10
