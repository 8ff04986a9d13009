"""Between logged steps, ranks meet as seldom as they can. That must cost no guarantee."""

from itertools import pairwise

import pytest
import torch

from tests.oracle import Plain, arguments, layout
from tests.project.toy import recorded

ONE_EPOCH = {"size": 240, "epochs": 1}


def seldom_logged(model="toy.Net", shape="2", **task):
    return [*arguments(model=model, **ONE_EPOCH, **task), *layout(shape), "trainer.log_every_n_steps=50"]


def test_ranks_meet_once_a_step(app):
    run = app.train(*seldom_logged("pacing.Meeting"))
    assert min(later - earlier for earlier, later in pairwise(recorded(app.cwd, "meetings"))) == 1
    assert Plain(**ONE_EPOCH).gap(run) < 1e-9


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="an older torch may not name Gloo's threads; 2.6 does not")
def test_gloos_socket_threads_give_way(app):
    app.train(*seldom_logged("pacing.Meeting"))
    assert [(count > 0, main) for count, main in recorded(app.cwd, "yielding")] == [(True, False)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_signal_to_one_rank_stops_all_after_that_step(app, tokens):
    task = seldom_logged(shape="3a2", tokens=tokens, dropout=0.2)
    assert app.train(*task, env={"TOY_FAULT": "SIGTERM:6:2"}, expect=143).checkpoint()["global_step"] == 7
    assert app.train(*task).weights.equal(app.train(*task, into="alone").weights)


def test_steps_with_and_without_counts_in_one_run(app):
    task = seldom_logged("pacing.CountingAtTimes", "3a2")
    alone = app.train(*task, into="alone")
    assert Plain(**ONE_EPOCH).gap(alone) < 1e-9
    for step in 1, 7:  # the next one is the first with a count, and the first without
        app.train(*task, env={"TOY_FAULT": f"SIGTERM:{step}:0"}, expect=143)
    assert app.train(*task).weights.equal(alone.weights)


@pytest.mark.parametrize(("model", "steps"), [("StoppingInClipping", [3]), ("StoppingInTheOptimizer", [3, 4])])
def test_a_stop_that_one_rank_asks_for_after_the_meeting(app, model, steps):
    run = app.train(*seldom_logged(f"pacing.{model}"), "checkpoint.every_n_steps=3")
    assert (run.result["global_step"] in steps, list(run.curve("val/loss"))) == (True, [run.result["global_step"]])
    assert Plain(**ONE_EPOCH, steps=run.result["global_step"]).gap(run) < 1e-9


def test_a_stop_from_a_subclass_of_one_of_lightnings_callbacks(app):
    run = app.train(*seldom_logged(), "+callbacks.stop._target_=pacing.StoppingCheckpoint")
    assert Plain(**ONE_EPOCH, steps=3).gap(run) < 1e-9


def test_a_signal_after_a_module_has_turned_to_manual_optimization(app):
    task = [*seldom_logged("pacing.TurningManual"), "trainer.find_unused_parameters=true"]
    assert app.train(*task, env={"TOY_FAULT": "SIGTERM:14:1"}, expect=143).result["global_step"] == 15


def test_a_large_count_that_comes_unannounced_does_not_overflow_fp16(app):
    half = "trainer.precision=16-true"
    counted = app.train(*seldom_logged("pacing.CountingManyOnce"), half, into="counted")
    assert counted.weights.equal(app.train(*seldom_logged(), half).weights)
