"""Each kind of loader trains and scores as under stock Lightning, on any layout and across a stop."""

import pytest
import torch

from tests.marks import slow_ones
from tests.oracle import layout
from tests.stock import gap, ours, stock, task

CLOSE = 1e-12
K = "data.microbatches_per_step"
REBATCHED = ["LoaderSubclass", "StatefulSubclass", "SubclassOverStream", "BulkFetch", "BulkInSubset", "ShrinkingBatch"]
WHOLE = [
    *["TokenBudget", "Prebatched", "SlicedByLists", "PrebatchedStream", "EchoingSubclass", "EndlessSampler"],
    *["SizedIterable", "UnsizedIterable", "Generator", "TwoTasks", "ListOfTasks", "Shortest", "Longest"],
    *["IteratedShortest", "IteratedLongest", "IteratedCycling"],
]
ODD = [
    *["AsksForTasks", "FiniteGenerator", "OwnIterator", "WithACycle", "SamplerWithAnEnding", "EndlessIndices"],
    *["LimitedGenerator", "SetsItsCollateFunction", "Peeks"],
]


def assert_all_ranks_end_as(expected, run, what="values", close=CLOSE):
    assert run.ends
    assert max(gap(expected, end, what) for end in run.ends) <= close


@pytest.mark.parametrize("name", [*REBATCHED, *WHOLE, "AsksForLoader", *slow_ones(*ODD)])
def test_one_process_gives_stocks_weights(app, name):
    assert_all_ranks_end_as(stock(app.cwd, f"loaders.{name}"), ours(app, f"loaders.{name}"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LoaderSubclass", "ThreadedSubclass", "BulkFetch", "SubclassOverStream"])
@pytest.mark.parametrize("how", [["data.rebatch=false"], ["data.global_batch_size=8", *layout("3a2")]])
def test_a_loaders_class_and_getitems_are_honoured_rebatched_or_not(app, name, how):
    assert_all_ranks_end_as(stock(app.cwd, f"loaders.{name}"), ours(app, f"loaders.{name}", *how))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in WHOLE if name != "SizedIterable"])
def test_k_whole_batches_on_a_changing_layout_are_stock_with_that_accumulation(app, name):
    """K = 4 leaves most of these a short last step, and three ranks an uneven deal."""
    name = f"loaders.{name}"
    expected = stock(app.cwd, name, accumulate_grad_batches=4)
    ours(app, name, f"{K}=4", *layout("3"), stop=1)
    assert_all_ranks_end_as(expected, ours(app, name, f"{K}=4", "data.num_workers=1"))


@pytest.mark.parametrize(
    "name",
    [
        *["StatefulSubclass", "SizedIterable", "Buckets"],
        *slow_ones("ShrinkingBatch", "Lazy", "Regrouped", "Wrapped", "LimitedGenerator", "WithACycle", "OwnIterator"),
    ],
)
def test_a_loader_with_a_state_resumes_bit_for_bit(app, name):
    name = f"loaders.{name}"
    [alone] = ours(app, name, into="alone").ends
    for step in 2, 3, alone["step"] - 2:
        ours(app, name, stop=step)
    assert ours(app, name).ends == [alone]


@pytest.mark.parametrize(
    "name", ["TunesItsCollator", "TunesTheCollatorOfWholeBatches", "TunesTheCollatorOfAStream", "SwapsItsCollator"]
)
def test_what_a_hook_did_to_a_collate_function_outlasts_a_stop(app, name):
    name = f"loaders.{name}"
    expected = stock(app.cwd, name)
    ours(app, name, stop=expected["step"] - 2)
    run = ours(app, name)
    assert_all_ranks_end_as(expected, run)
    first, *_, last = run.curve("val/size").values()
    assert last == pytest.approx(3 * first)
    assert "not restored" not in run.said


def test_a_collate_function_that_a_resume_cannot_make_again_is_named(app):
    ours(app, "loaders.SetsItsCollateFunction", stop=4)
    assert "train_loader.collate_fn had changed" in ours(app, "loaders.SetsItsCollateFunction").said


def test_a_generator_that_is_made_late_resumes_under_a_loaders_own_iter(app):
    name = "verify_batches.RandomSubclass"
    [alone] = ours(app, name, into="alone").ends
    ours(app, name, stop=2)
    assert ours(app, name).ends == [alone]


def test_whole_batches_keep_their_number_per_step_across_a_resize(app):
    run = ours(app, "loaders.SizedIterable", *layout("2"), stop=2)
    assert "2 whole batches per step" in run.said
    assert "depends on the layout: set data.microbatches_per_step" in run.said
    assert run.plan["global_batch_size"] is None
    assert "is fewer than the 3 ranks" in app.refused(*task("loaders.SizedIterable"), "run_dir=run", *layout("3"))
    assert f"{K} was 2 and is now 3" in ours(app, "loaders.SizedIterable", f"{K}=3", expect=2).said
    expected = stock(app.cwd, "loaders.SizedIterable", accumulate_grad_batches=2)
    assert_all_ranks_end_as(expected, ours(app, "loaders.SizedIterable"))


def test_an_epoch_that_ends_without_warning_is_still_validated_and_scheduled(app):
    run = ours(app, "loaders.Scheduled", f"{K}=4", "data.drop_last=true")
    assert list(run.curve("val/loss")) == [1, 2]
    assert_all_ranks_end_as(stock(app.cwd, "loaders.ScheduledOnFour", accumulate_grad_batches=4), run)


def test_an_iterated_loader_has_each_epochs_own_length(app):
    assert ours(app, "loaders.Regrouped").result["global_step"] == 6 + 8 + 4


@pytest.mark.parametrize("name", ["ShardedIterable", "ShardedSampler"])
def test_data_that_shards_itself_gives_each_batch_once(app, name):
    run = ours(app, f"loaders.{name}", *layout("4"))
    assert "shards itself" in run.said
    assert run.result["samples_seen"] == 48
    assert_all_ranks_end_as(stock(app.cwd, "loaders.UnsizedIterable", accumulate_grad_batches=4), run)


@pytest.mark.parametrize("prefix", ["", "Iterated"])
def test_sequential_loaders_which_stock_refuses_are_chained(app, prefix):
    expected = stock(app.cwd, f"loaders.{prefix}Chained", accumulate_grad_batches=2)
    assert_all_ranks_end_as(expected, ours(app, f"loaders.{prefix}OneAfterAnother", *layout("2")))


def test_whole_batches_with_a_weight_give_the_mean_over_their_samples(app):
    run = ours(app, "loaders.CountsTokens", f"{K}=6", *layout("4"))
    assert_all_ranks_end_as(stock(app.cwd, "loaders.OneBatchOfAll"), run)
    assert run.result["samples_seen"] == 48


def test_a_batch_sampler_is_cut_anew_where_the_global_batch_is_set(app):
    run = ours(app, "loaders.TokenBudget", "data.global_batch_size=8", stop=2)
    assert "but not its batches" in run.said
    assert (
        "data.rebatch was true and is now false"
        in ours(app, "loaders.TokenBudget", "data.rebatch=false", expect=2).said
    )
    assert_all_ranks_end_as(stock(app.cwd, "Plain"), ours(app, "loaders.TokenBudget"))


def test_a_worker_init_function_finds_the_users_data_set(app):
    assert_all_ranks_end_as(
        stock(app.cwd, "loaders.WorkerInit"), ours(app, "loaders.WorkerInit", "data.num_workers=auto")
    )


def test_a_set_global_batch_outlasts_a_loader_that_shrinks_and_says_so(app):
    run = ours(app, "loaders.ShrinkingBatch", "data.global_batch_size=12")
    assert run.result["global_step"] == 6
    assert "now has batch_size=8, but data.global_batch_size=12 holds" in run.said


def test_an_iter_that_cannot_take_our_batches_is_named(app):
    assert "Echoing.__iter__ is not run" in ours(app, "loaders.EchoingSubclass", "data.global_batch_size=8").said
    failed = ours(app, "loaders.FilteringSubclass", into="failed", expect=1)
    assert "yields fewer batches than it takes" in failed.said
    assert "data.rebatch=false" in failed.said
    whole = ours(app, "loaders.FilteringSubclass", "data.rebatch=false", into="whole")
    assert_all_ranks_end_as(stock(app.cwd, "loaders.FilteringSubclass"), whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["OwnGenerator", "OwnGeneratorInStream", "BulkWithNoise"])
def test_held_generators_draw_alike_on_any_layout_and_after_a_stop(app, name):
    name = f"loaders.{name}"
    [alone] = ours(app, name, into="alone").ends
    ours(app, name, "data.global_batch_size=8", "data.num_workers=1", *layout("2a2"), stop=4)
    assert_all_ranks_end_as(alone, ours(app, name, "data.global_batch_size=8", *layout("3")))


def test_an_iterables_generator_draws_alike_on_any_layout_and_after_a_stop(app):
    name = "loaders.OwnGeneratorInIterable"
    [alone] = ours(app, name, f"{K}=4", into="alone").ends
    ours(app, name, f"{K}=4", *layout("2"), stop=8)
    assert_all_ranks_end_as(alone, ours(app, name, f"{K}=4"))


def test_held_generators_draw_anew_for_each_sample_epoch_and_seed(app):
    ours(app, "loaders.OwnGenerator", "data.global_batch_size=8", *layout("2"))
    ours(app, "loaders.OwnGenerator", "seed=1", into="other")
    draws = [draw for file in app.cwd.glob("draws.*") for draw in file.read_text().split()]
    assert len(draws) == 2 * 2 * 24 * 6
    assert len(set(draws)) >= len(draws) - 1  # They are float32, so two may meet.


def test_a_lazy_layer_on_several_ranks_is_told_what_to_do(app):
    assert "Call the module once on an example input" in app.refused(*task("loaders.Lazy"), *layout("2"))


@pytest.mark.parametrize(
    ("name", "overrides", "words"),
    [
        ("TwoTasks", ["data.global_batch_size=8"], ["global_batch_size=8", "several loaders", K]),
        ("Prebatched", ["data.per_device_batch_size=2"], ["per_device_batch_size=2", "batch_size=None", K]),
        ("TokenBudget", ["data.rebatch=false", "data.global_batch_size=8"], ["data.rebatch=false keeps", K]),
        ("UnsizedIterable", ["data.rebatch=true"], ["returns a Unsized", "Leave data.rebatch at auto"]),
        ("PrebatchedQueries", ["data.eval_batch_size=4"], ["eval_batch_size=4", "batch_size=None"]),
        ("UnseededIterable", ["trainer.devices=2"], ["other batches each time", "data.sharded=true"]),
        ("TokenBudget", [f"{K}=7", "data.drop_last=true"], ["has 6 batches", "no step of 7"]),
        ("EndlessIndices", ["data.global_batch_size=8"], ["does not end", K]),
        ("NoLoader", [], ["returns 7, which has no batches"]),
    ],
)
def test_what_whole_batches_cannot_meet_is_refused(app, name, overrides, words):
    message = app.refused(*task(f"loaders.{name}"), *overrides)
    assert [each for each in words if each not in message] == []


def test_a_collate_function_that_fails_on_our_cut_points_to_whole_batches(app):
    failed = ours(app, "loaders.FullBatchOnly", "data.global_batch_size=8", expect=1)
    assert "set data.rebatch=false" in failed.said


def test_a_whole_batch_that_does_not_fit_is_not_split(app):
    assert "batches stay whole, and are not split" in ours(app, "loaders.TooLarge", expect=1).said


# Evaluation and prediction


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *["Queries", "Crops", "FewCrops", "OneQuery", "ScaledCrops", "BulkCrops", "StreamedCrops"],
        *[
            "PrebatchedQueries",
            "IteratedQueries",
            "CycledValidation",
            "ShortestValidation",
            "EchoedCrops",
            "CountsByHand",
        ],
    ],
)
def test_validation_batches_stay_whole_and_give_stocks_score(app, name):
    name = f"loaders.{name}"
    run = ours(app, name, "data.global_batch_size=8", *layout("4"))
    assert_all_ranks_end_as(stock(app.cwd, name), run, "scores", close=1e-6)  # Stock logs in float32.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "like"),
    [
        ("GeneratedQueries", "RegeneratedQueries"),
        ("ScaledAndSharded", "ScaledUnevenly"),
        ("PaddedShares", "SevenAlone"),
    ],
)
def test_each_sample_is_scored_once_where_stock_would_miss_some(app, name, like):
    run = ours(app, f"loaders.{name}", "data.global_batch_size=8", *layout("3"))
    assert_all_ranks_end_as(stock(app.cwd, f"loaders.{like}"), run, "scores", close=1e-6)


def test_an_evaluation_batch_size_cuts_anew_through_the_loaders_class(app):
    expected = stock(app.cwd, "loaders.ScaledCrops")["scores"]
    [end] = ours(app, "loaders.ScaledCrops", "data.eval_batch_size=7").ends
    assert end["scores"][0] == pytest.approx(expected[0])  # the mean
    assert end["scores"][1] != pytest.approx(expected[1])  # the best of each batch


def predicted(run):
    shards = sorted((run.path / "predictions").glob("*.pt"))
    return [batch for shard in shards for batch in torch.load(shard, weights_only=True)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "indices"), [("Queries", 24), ("PrebatchedQueries", 6), ("IteratedQueries", 6)])
def test_prediction_keeps_batches_whole(app, name, indices):
    run = ours(app, f"loaders.{name}")
    app.run("command=predict", "run_dir=run", *layout("4"))
    batches = sorted(predicted(run), key=lambda batch: batch["indices"])
    assert [len(batch["output"]) for batch in batches] == [10, 2, 1, 6, 3, 2]
    assert [index for batch in batches for index in batch["indices"]] == list(range(indices))

    sorted((run.path / "predictions").glob("*.pt"))[1].unlink()
    assert "were there already" in app.run("command=predict", "run_dir=run", *layout("2")).text
    again = sorted(predicted(run), key=lambda batch: batch["indices"])
    assert [batch["output"].tolist() for batch in again] == [batch["output"].tolist() for batch in batches]
    app.run("command=evaluate", "run_dir=run", *layout("3"))
    assert run.json("evaluate-val")["samples"] == 24


@pytest.mark.parametrize("how", [[], ["data.eval_batch_size=3"]])
def test_lightnings_prediction_writer_gets_each_batchs_indices(app, how):
    ours(app, "loaders.WritesPredictions")
    app.run("command=predict", "run_dir=run", *layout("3"), *how)
    assert sorted(map(int, (app.cwd / "indices").read_text().split())) == list(range(4, 24))
