"""Each case does under the product what it does under stock Lightning."""

import pytest

from tests.conformance.cases import arguments, base, callbacks, hooks, loaders, logs, optimizers
from tests.conformance.compare import agreeing_cases, assert_agree, assert_same_weights, close_to, ours, stock

# What Lightning's own code does for the product, or other tests come close to. A run costs a second.
SLOW = {
    base.Case,
    *(arguments.MixedPrecision, arguments.Overfitting, arguments.StopsAfterMinEpochs, arguments.ValidationByFraction),
    *(arguments.ClippingByValue, arguments.Switches),
    *(callbacks.EarlyStoppingInsideAnEpoch, callbacks.RichBystanders, callbacks.TimerThatHasRunOut),
    *(callbacks.BackboneFinetuning, callbacks.Pruning),
    *(hooks.BatchThatMovesItself, hooks.LayersMadeLate, hooks.SkipsTheRestOfAnEpoch, hooks.StepsWithoutBatchIdx),
    *(loaders.Shortest, loaders.Longest, loaders.Stream, loaders.NoBatchSize),
    *(optimizers.Lbfgs, optimizers.NoOptimizer, optimizers.SchedulerOfAnotherLibrary),
}


def each_of(cases):
    marked = [pytest.param(case, marks=[pytest.mark.slow] if case in SLOW else []) for case in cases]
    return pytest.mark.parametrize("case", marked)


@each_of(agreeing_cases())
def test_a_case_agrees_on_one_process(app, case):
    assert_agree(ours(app, case), stock(app.cwd, case))


@each_of([callbacks.EarlyStoppingAtAnEpochsEnd, hooks.SteersByCallbackMetrics])
def test_what_steers_by_logged_values_agrees_on_two_ranks(app, case):
    our = ours(app, case, "trainer.devices=2", "data.global_batch_size=4")
    assert_same_weights(our, stock(app.cwd, case))


@each_of([callbacks.Bystanders, callbacks.Pruning, callbacks.BackboneFinetuning, logs.Torchmetrics])
def test_a_case_agrees_across_a_resume(app, case):
    stop = "+callbacks.stop._target_=tests.conformance.cases.base.StopsInStepSix"
    ours(app, case, stop, expect=143)
    our = ours(app, case, stop)
    assert "continuing from step 6" in our.said
    assert "not restored" not in our.said
    stocks = stock(app.cwd, case)
    assert our.logged == close_to(stocks.logged)
    assert_same_weights(our, stocks)
