"""On one process, each case does under the product what it does under stock Lightning."""

import pytest

from tests.conformance.cases import callbacks, hooks, logs
from tests.conformance.compare import agreeing_cases, assert_agree, assert_same_weights, close_to, ours, stock


@pytest.mark.parametrize("case", agreeing_cases(), ids=lambda case: case.__name__)
def test_a_case_agrees_with_stock_lightning(app, case):
    assert_agree(ours(app, case), stock(app.cwd, case))


@pytest.mark.parametrize("case", [callbacks.EarlyStoppingAtAnEpochsEnd, hooks.SteersByCallbackMetrics])
def test_what_steers_by_logged_values_does_the_same_on_two_ranks(app, case):
    our = ours(app, case, "trainer.devices=2", "data.global_batch_size=4")
    assert_same_weights(our, stock(app.cwd, case))


@pytest.mark.parametrize(
    "case", [callbacks.Bystanders, callbacks.Pruning, callbacks.BackboneFinetuning, logs.Torchmetrics]
)
def test_a_case_does_the_same_across_a_resume(app, case):
    ours(app, case, "+callbacks.stop._target_=tests.conformance.cases.base.StopsInStepSix", expect=143)
    our = ours(app, case, "+callbacks.stop._target_=tests.conformance.cases.base.StopsInStepSix")
    stocks = stock(app.cwd, case)
    assert "continuing from step 6" in our.said
    assert "not restored" not in our.said
    assert our.logged == close_to(stocks.logged)
    assert_same_weights(our, stocks)
