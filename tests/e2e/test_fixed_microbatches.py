"""With data.microbatches_per_step, a step is that of plain DDP on so many devices, on any layout."""

import pytest

from tests.oracle import layout
from tests.real_ddp import real_ddp
from tests.stock import gap, ours, task

K = "data.microbatches_per_step"
SIX = ["data.global_batch_size=16", f"{K}=6"]


@pytest.fixture(scope="module")
def six_devices(tmp_path_factory):
    return real_ddp(tmp_path_factory.mktemp("ddp"), "stochastic.Stochastic", size=16, world=6)


def worst_gap(expected, run):
    assert run.ends
    return max(gap(expected, end) for end in run.ends)


@pytest.mark.parametrize("ranks", ["1", "2", "3", "4", "2x2"])
def test_every_layout_is_real_ddp_on_six_ranks_buffers_included(app, six_devices, ranks):
    run = ours(app, "stochastic.Stochastic", *SIX, *layout(ranks), f"data.num_workers={int(ranks == '2')}")
    assert worst_gap(six_devices, run) < 1e-9
    assert "limit " not in run.said
    assert ("25% of the devices' time is idle" in run.said) == (ranks in ("4", "2x2"))
    assert run.plan["microbatches_per_step"] == 6


def test_so_is_a_run_that_is_resized_twice(app, six_devices):
    ours(app, "stochastic.Stochastic", *SIX, *layout("4"), stop=3)
    ours(app, "stochastic.Stochastic", *SIX, stop=5)
    assert worst_gap(six_devices, ours(app, "stochastic.Stochastic", *SIX, *layout("2x2"))) < 1e-9


def test_without_k_the_layouts_differ(app):
    [one] = ours(app, "stochastic.Stochastic", "data.global_batch_size=16", into="one").ends
    assert worst_gap(one, ours(app, "stochastic.Stochastic", "data.global_batch_size=16", *layout("2"))) > 1e-3


@pytest.mark.parametrize(
    ("name", "batch"),
    [("Streamed", SIX), ("Restless", SIX), ("Rotary", [f"{K}=4"]), ("Stochastic", ["data.rebatch=false", f"{K}=4"])],
)
def test_streams_hooks_and_whole_batches_are_the_same_run_too(app, name, batch):
    [alone] = ours(app, f"stochastic.{name}", *batch, into="alone").ends
    ours(app, f"stochastic.{name}", *batch, *layout("2"), stop=1)
    assert worst_gap(alone, ours(app, f"stochastic.{name}", *batch, *layout("4"))) < 1e-9


def test_k_is_part_of_the_run_but_auto_may_become_a_number(app):
    ours(app, "Plain", "data.global_batch_size=8", stop=1)
    ours(app, "Plain", f"{K}=4", stop=2)
    assert f"{K} was 4 and is now 2" in app.refused(*task("Plain"), "run_dir=run", f"{K}=2")
    assert f"{K} was 4 and is now auto" in app.refused(*task("Plain"), "run_dir=run")
    assert ours(app, "Plain", f"{K}=4").plan["global_batch_size"] == 8


def test_the_global_batch_is_k_times_the_loaders(app):
    assert ours(app, "Plain", f"{K}=3", *layout("2")).plan["global_batch_size"] == 24


def test_a_fixed_microbatch_that_does_not_fit_is_not_split(app):
    said = ours(app, "stochastic.TooLarge", f"{K}=2", expect=1).said
    assert "is not split" in said
    assert "another run" in said


def test_sync_batchnorm_needs_a_rank_for_each_microbatch(app):
    assert "or use 6 ranks" in app.refused(*task("stochastic.Stochastic"), *SIX, "trainer.sync_batchnorm=true")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Stochastic", "BatchNorm (norm)"),
        ("Noisy", "the step draws random numbers"),
        ("Mixed", "for a whole microbatch"),
    ],
)
def test_the_plan_of_a_model_that_needs_k_gives_the_number(app, name, reason):
    said = ours(app, f"stochastic.{name}", "data.global_batch_size=16", *layout("2a2")).said
    assert reason in said
    assert said.count(f"set {K}=4") == 1


def test_a_collate_function_that_draws_is_found_in_workers_too(app):
    assert "for a whole microbatch" in ours(app, "stochastic.Mixed", "data.num_workers=1").said


def test_the_plan_of_a_model_that_does_not_says_nothing(app):
    assert "limit " not in ours(app, "Plain", *layout("2a2")).said


@pytest.mark.parametrize(
    ("name", "split", "is_told"), [("Tagger", 2, True), ("Tagger", 1, False), ("WeightedTagger", 2, False)]
)
def test_a_mean_over_tokens_is_pointed_to_weight(app, name, split, is_told):
    said = ours(app, f"stochastic.{name}", f"trainer.accumulate_grad_batches={split}").said
    assert ('"weight": number_of_tokens' in said) == is_told
