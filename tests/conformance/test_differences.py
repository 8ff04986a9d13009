"""Each row of the table in docs/lightning.md: stock Lightning does one thing, and the product another, and says so."""

import math

import pytest

from tests.conformance.cases import differing
from tests.conformance.cases.base import plain
from tests.conformance.compare import assert_same_weights, close_to, command_line, ours, stock
from tests.conformance.table import ROWS
from trainer_app.config.schema import TAKEN_OVER

TESTED = set()


def difference(topic):
    """Gives a test its row of the table."""
    TESTED.add(topic)
    return pytest.mark.parametrize("row", [ROWS[topic]], ids=[""])


def both(app, row, case, **options):
    """Returns what stock Lightning and the product did. The product must say what the row quotes."""
    our = ours(app, case, **options)
    row.check(our.said)
    return stock(app.cwd, case), our


def firsts(result, label):
    return [values[0] for values in result.noted(label)]


def test_each_row_has_a_test():
    assert set(ROWS) == TESTED


def test_the_plan_names_nothing_that_a_project_does_not_have(app):
    monitor = "+callbacks.rate._target_=pytorch_lightning.callbacks.LearningRateMonitor"
    split = ["data.global_batch_size=4", "data.per_device_batch_size=2", "trainer.val_check_interval=2"]
    said = ours(app, differing.NotesValidations, monitor, *split).said
    assert "limit" not in said.split()
    assert "warning" not in said


@difference("Accumulation")
def test_accumulation_counts_steps(app, row):
    stocks, our = both(app, row, differing.Accumulating)
    assert stocks.noted("training_step") == [[0, 2], [1, 2], [2, 2]]
    assert our.noted("training_step") == [[0, 1], [0, 1], [1, 1]]
    first, second, third = firsts(stocks, "loss")
    assert stocks.logged["train/loss"] == close_to([second, third])
    assert our.logged["train/loss"] == close_to([(first + second) / 2, third])


@difference("A short last step")
def test_a_short_step_is_not_scaled_down(app, row):
    stocks, our = both(app, row, differing.Accumulating)
    full, short = firsts(stocks, "gradient")
    assert firsts(our, "gradient") == close_to([full, 2 * short])


@difference("Batch hooks")
def test_batch_hooks_get_the_first_microbatch(app, row):
    stocks, our = both(app, row, differing.WatchesBatches)
    first, _, third = stocks.noted("start")
    assert our.noted("start") == our.noted("end") == [first, third]


@difference("Batch hooks")
def test_batch_hooks_get_one_ranks_microbatch(app, row):
    row.check(ours(app, differing.WatchesBatches, "trainer.devices=2", "trainer.accumulate_grad_batches=1").said)


@difference("Validation by steps")
def test_the_validation_interval_goes_on_across_epochs(app, row):
    stocks, our = both(app, row, differing.ValidatesEveryThirdStep)
    assert firsts(stocks, "validated") == [3, 7, 11]
    assert firsts(our, "validated") == [3, 6, 9, 12]


@difference("The last validation")
def test_the_final_weights_are_validated(app, row):
    stocks, our = both(app, row, differing.EndsInsideAnEpoch)
    assert (firsts(stocks, "validated"), firsts(our, "validated")) == ([4], [4, 6])
    assert_same_weights(our, stocks)


@difference("Manual optimization")
def test_a_manual_step_counts_once(app, row):
    stocks, our = both(app, row, differing.StepsTwice)
    assert firsts(stocks, "global_step") == list(range(0, 16, 2))
    assert firsts(our, "global_step") == list(range(8))


@difference("Gathering")
def test_all_gather_adds_a_dimension(app, row):
    stocks, our = both(app, row, differing.Gathers)
    assert (stocks.noted("shape")[0], our.noted("shape")[0]) == ([[3], False], [[1, 3], True])


@difference("Reading logged values")
def test_training_step_reads_the_step_before(app, row):
    stocks, our = both(app, row, differing.ReadsWhatItHasJustLogged)
    assert firsts(stocks, "number") == list(range(8))
    assert firsts(our, "number") == [None, *range(7)]


@difference("Building the loaders")
def test_the_loader_is_built_before_on_fit_start(app, row):
    stocks, our = both(app, row, differing.SizesItsDataLate)
    assert (firsts(stocks, "size"), firsts(our, "size")) == ([8], [4])
    assert "set size in setup" in our.said


@difference("Logging by batch in evaluation")
def test_evaluation_logs_once_for_each_pass(app, row):
    stocks, our = both(app, row, differing.LogsEachValidationBatch)
    assert stocks.logged["index"] == [0, 1, 0, 1]
    assert our.logged["index"] == close_to([3 / 7, 3 / 7])
    assert our.said.count("warning") == 1


@difference("The step of a logged value")
def test_values_are_logged_under_the_runs_steps(app, row):
    stocks, _ = both(app, row, differing.LogsItsOwnStep)
    curve = app["run"].curve("train/loss")
    assert list(curve) == [3, 6, 8]
    assert [curve[3], curve[6]] == close_to(stocks.logged["train/loss"])


@difference("A value that only some steps log")
def test_a_value_is_not_repeated(app, row):
    stocks, our = both(app, row, differing.LogsOncePerEpoch)
    assert (stocks.logged["first"], our.logged["first"]) == ([0, 1, 2], [2])


@difference("The logger outside training")
def test_evaluate_keeps_no_log(app, row):
    stocks, our = both(app, row, differing.SendsToItsLoggerInATest)
    assert stocks.logged.pop("direct") == [1]
    assert our.logged == close_to(stocks.logged)


@difference("The weight of a logged value")
def test_a_logged_value_is_weighted_by_its_samples(app, row):
    stocks, our = both(app, row, differing.SamplesInTheSecondDimension)
    assert [stocks.logged["index"], our.logged["index"]] == close_to([[1 / 2], [3 / 7]])


@difference("A step that returns `None`")
def test_none_has_a_backward_pass(app, row):
    stocks, our = both(app, row, differing.ReturnsNone)
    assert firsts(our, "loss")[1::4] == [0, 0]
    assert [loss for loss in firsts(our, "loss") if loss] == close_to(firsts(stocks, "loss"))
    assert our.noted("outputs") == close_to(stocks.noted("outputs"))
    assert_same_weights(our, stocks)


@difference("A returned `weight`")
def test_a_weight_of_zero_trains_nothing(app, row):
    stocks, our = both(app, row, differing.ReturnsNoWeight)
    assert our.weights == plain(differing.Plain().state_dict()) != stocks.weights


@difference("A loss that is NaN or infinite")
def test_nan_fails(app, row):
    stocks, _ = both(app, row, differing.ReturnsNan, expect=1)
    assert math.isnan(stocks.weights["head.bias"][0])


@difference("Checkpoints")
def test_checkpoint_hooks_follow_the_checkpoint_keys(app, row):
    stocks, our = both(app, row, differing.NotesCheckpoints)
    for label in "module.on_save_checkpoint", "callback.on_save_checkpoint":
        assert (firsts(stocks, label), firsts(our, label)) == ([2, 4], [4])

    resumed = ours(app, differing.NotesCheckpoints, "trainer.max_epochs=3")
    assert [note for note in resumed.notes if "load" in note[0]] == 2 * [
        ["module.on_load_checkpoint", 4],
        ["data.load_state_dict", {"of": "data"}],
        ["callback.on_load_checkpoint", 4],
        ["callback.load_state_dict", {"of": "callback"}],
    ]


@difference("A time limit")
def test_max_time_stops_without_ending(app, row):
    stocks, our = both(app, row, differing.RunsOutOfTime)
    assert (len(stocks.noted("callback.on_train_end")), len(stocks.noted("callback.on_exception"))) == (1, 0)
    assert (len(our.noted("callback.on_train_end")), len(our.noted("callback.on_exception"))) == (0, 1)


@difference("Defaults")
def test_defaults(app, row):
    stocks = stock(app.cwd, differing.ReadsDefaults, num_sanity_val_steps=None, enable_model_summary=None)
    assert stocks.noted("defaults") == [[2, True, True, True]]
    assert ours(app, differing.ReadsDefaults).noted("defaults") == [[0, False, False, False]]


@difference("Half precision on the CPU")
def test_half_precision_is_float16(app, row):
    stocks, our = both(app, row, differing.HalfPrecision)
    assert (firsts(stocks, "dtype")[0], firsts(our, "dtype")[0]) == ("torch.bfloat16", "torch.float16")


@difference("Settings that a hook changes")
@pytest.mark.parametrize("case", [differing.LengthensItself, differing.ValidatesMoreOften])
def test_a_hook_does_not_change_the_schedule(app, row, case):
    stocks, our = both(app, row, case)
    assert our.logged == close_to(stock(app.cwd, differing.Plain).logged)
    assert our.logged != close_to(stocks.logged)


def test_a_hook_may_shorten_the_run(app):
    our = ours(app, differing.ShortensItself)
    assert our.checkpoint is not None
    assert_same_weights(our, stock(app.cwd, differing.ShortensItself))


@difference("Dropping samples in evaluation")
def test_evaluation_drops_no_sample(app, row):
    stocks, our = both(app, row, differing.DropsValidationSamples)
    assert (firsts(stocks, "samples"), firsts(our, "samples")) == ([4] * 2, [4, 3] * 2)


@difference("An iterator as the loader")
def test_a_run_ends_with_its_iterator(app, row):
    stocks, our = both(app, row, differing.TrainsOnAGenerator)
    assert (firsts(stocks, "epoch"), firsts(our, "epoch")) == ([0, 1, 2, 3], [0, 1])
    assert_same_weights(our, stocks)


@difference("What hooks read of the loaders")
def test_hooks_get_a_stand_in_for_the_loader(app, row):
    stocks, our = both(app, row, differing.LooksAtItsLoaders)
    assert stocks.noted("loader") == [[True, 14, [1]]]
    assert our.noted("loader") == [[False, 14, [1]]]
    assert (type(firsts(stocks, "limit")[0]), type(firsts(our, "limit")[0])) == (int, float)


@difference("Steps that load their own batches")
@pytest.mark.parametrize("case", [differing.TrainsOnAnIterator, differing.ValidatesOnAnIterator])
def test_dataloader_iter_is_refused(app, row, case):
    row.check(app.refused(*command_line(case)))


@difference("Tuning")
@pytest.mark.parametrize("case", [differing.FindsABatchSize, differing.FindsALearningRate, differing.TunesItself])
def test_tuning_is_refused(app, row, case):
    row.check(app.refused(*command_line(case)))


@difference("Callbacks that change the accumulation")
def test_changing_the_accumulation_is_refused(app, row):
    cases = differing.SchedulesAccumulation, differing.AveragesWithBatchNorm
    row.check(" ".join(app.refused(*command_line(case)) for case in cases))


@difference("Arguments that the trainer sets")
def test_arguments_that_are_taken_over_are_refused(app, row):
    assert [name for name in TAKEN_OVER if f"`{name}`" not in row.stock] == []
    row.check(app.refused("+trainer.barebones=true"))


@difference("Other values of arguments")
@pytest.mark.parametrize("setting", ["val_check_interval={minutes:5}", "max_epochs=0", "accelerator=mps"])
def test_other_values_are_refused(app, row, setting):
    assert f"trainer.{setting.partition('=')[0]}" in app.refused(f"trainer.{setting}")


@difference("Plugins")
def test_a_checkpoint_plugin_is_refused(app, row):
    plugin = "+trainer.plugins=[{_target_:pytorch_lightning.plugins.AsyncCheckpointIO}]"
    row.check(app.refused(*command_line(differing.Plain), plugin))
