"""The other kinds of step, the scores and the stops are with fsdp what they are with ddp."""

import pytest
import torch

from tests.e2e.test_global_loss import G, whole_batch
from tests.e2e.test_scores import expected, predicted
from tests.oracle import Plain, arguments, layout, whole
from tests.project import toy
from tests.real_ddp import real_ddp
from tests.stock import gap, ours, stock

pytestmark = pytest.mark.slow
FSDP = "trainer.strategy=fsdp"
K = "data.microbatches_per_step"


def test_fixed_microbatches_are_real_ddp_across_a_stop_and_a_change_of_layout(app, tmp_path):
    six_devices = real_ddp(tmp_path, "stochastic.Stochastic", size=16, world=6)
    command = ["stochastic.Stochastic", "data.global_batch_size=16", f"{K}=6", FSDP]
    ours(app, *command, *layout("4"), stop=3)
    assert [gap(six_devices, end) < 1e-9 for end in ours(app, *command, *layout("3")).ends] == [True] * 3


def test_whole_batches_are_stock_with_that_accumulation(app):
    run = ours(app, "loaders.TokenBudget", f"{K}=2", FSDP, *layout("2"))
    assert gap(stock(app.cwd, "loaders.TokenBudget", accumulate_grad_batches=2), run.ends[0]) < 1e-9


@pytest.mark.parametrize("more", [layout("3a2"), [*layout("2x2a3"), "trainer.shard_within=node"]])
def test_a_loss_over_the_global_batch(app, more):
    run = ours(app, "stochastic.Contrastive", G, FSDP, *more)
    assert max(gap(whole_batch("stochastic.Towers"), end) for end in run.ends) < 1e-9


@pytest.mark.parametrize("name", ["SteersByLoss", "SteersByHand"])
def test_an_optimizer_of_the_users_own_that_needs_the_gradients_norm(app, name):
    run = ours(app, name, "data.global_batch_size=8", FSDP, *layout("2"))
    assert gap(stock(app.cwd, name), run.ends[0]) < 1e-9


@pytest.mark.parametrize("size", [2, 13])
def test_each_sample_is_scored_once_though_the_ranks_have_unequally_many_batches(app, size):
    task = arguments(model="modules.Scoring", val=size)
    metrics = app.train(*task, FSDP, *layout("3"), "data.eval_batch_size=4").result["metrics"]
    assert {name: metrics[name] for name in expected(size)} == pytest.approx(expected(size), abs=1e-6)


def test_prediction_holds_each_index_once(app):
    app.train(*arguments(), FSDP, *layout("2"))
    more = ["+data.predict_dataset={_target_:toy.Points,size:13}", "data.eval_batch_size=4", *layout("3")]
    assert "fsdp over gloo" in app.run("command=predict", "run_dir=run", *more).out
    indices, values = predicted(app.cwd / "run")
    assert indices == list(range(13))
    assert torch.allclose(values, Plain().net(whole(toy.Points(13), indices)[0]), atol=1e-9)


def test_a_rank_that_lags_is_named_though_the_others_wait_for_its_shards(app):
    run = app.train(*arguments(), "data.train_dataset._target_=sources.SlowOnRankOne", FSDP, *layout("3"))
    assert float(run.rows[2]["perf/slowest_rank"]) == 1
