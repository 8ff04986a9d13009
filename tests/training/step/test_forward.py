"""The weight that `training_step` returns."""

import pytest

from tests.stock import ours


@pytest.mark.parametrize("weight", ["-1", "nan", "inf"])
def test_a_weight_that_is_no_count_ends_the_run_by_name(app, weight):
    said = ours(app, "stochastic.ReturnsAnyWeight", env={"WEIGHT": weight}, expect=1).said
    assert f"training_step returned the weight {float(weight)}" in said
    assert "Traceback" not in said
