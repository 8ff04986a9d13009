"""The loss scaler, against the gradient of the weighted mean. The ranks are threads, and DDP is a mean."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.threads import on_ranks
from trainer_app.errors import Failed
from trainer_app.training.parallel.base import Parallelism
from trainer_app.training.step.loss_scaling import LossScaler


def take_step(by_rank, is_count, expects_counts=True, is_final=False, samples=None, dtype=torch.float64):
    """`by_rank` has each rank's microbatches, as a gradient and a weight. Returns what rank 0 saw."""

    def run(group):
        module = torch.nn.Linear(1, 1, bias=False, dtype=dtype)
        scaler = LossScaler(
            Parallelism(module).own_gradients,
            group.world_size,
            lambda numbers: group.sum(numbers, "weights"),
            expects_counts,
        )
        scaler.begin_step(samples or sum(weight for own in by_rank for _, weight in own) or 1, is_final)
        own = by_rank[group.rank]
        for index, (gradient, weight) in enumerate(own):
            counted = is_count(group.rank) if callable(is_count) else is_count
            scaler.scale(module.weight.sum() * gradient, weight, counted, index == len(own) - 1).backward()
        met_before_backward = bool(group.tags)
        module.weight.grad.fill_(sum(group.all_gather(module.weight.grad.item())) / group.world_size)
        after_backward = module.weight.grad.item()
        scaler.finish_step()
        assert group.tags == ["weights"]
        return {
            "gradient": module.weight.grad.item(),
            "after_backward": after_backward,
            "met_before_backward": met_before_backward,
            "total": scaler.total_weight,
            "expects_counts": scaler.expects_counts,
        }

    return on_ranks(len(by_rank), run)[0]


MICROBATCH = st.tuples(st.floats(-10, 10), st.integers(0, 9))
STEPS = st.integers(1, 3).flatmap(
    lambda n: st.lists(st.lists(MICROBATCH, min_size=n, max_size=n), min_size=1, max_size=3)
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(STEPS, st.booleans(), st.booleans(), st.booleans(), st.integers(1, 30))
def test_the_gradient_is_that_of_the_weighted_mean(by_rank, is_count, expects_counts, is_final, samples):
    pairs = [pair for own in by_rank for pair in own]
    total = sum(weight for _, weight in pairs)
    expected = sum(gradient * weight for gradient, weight in pairs) / (total or 1)
    found = take_step(by_rank, is_count, expects_counts, is_final, samples)
    assert (found["gradient"], found["total"]) == (pytest.approx(expected, abs=1e-12), total)
    if is_final:
        assert found["after_backward"] == found["gradient"]


def test_ranks_meet_before_the_last_backward_pass_only_where_they_must():
    step = [[(1.0, 3)], [(2.0, 2)]]
    assert not take_step(step, is_count=False, expects_counts=False)["met_before_backward"]
    assert take_step(step, is_count=False, expects_counts=False, is_final=True)["met_before_backward"]
    assert take_step(step, is_count=True, expects_counts=True)["met_before_backward"]


@pytest.mark.parametrize(
    ("weight", "is_count", "before", "after"), [(1, True, False, True), (1, False, True, False), (0, False, True, True)]
)
def test_a_step_tells_what_to_expect_of_the_next_unless_it_is_left_out(weight, is_count, before, after):
    assert take_step([[(1.0, weight)]], is_count, before)["expects_counts"] == after


def test_large_counts_do_not_overflow_float16():
    found = take_step([[(8.0, 50_000)] * 4], is_count=True, samples=4, dtype=torch.float16)
    assert found["gradient"] == pytest.approx(8, rel=1e-2)


def test_counts_on_some_ranks_only_are_refused():
    with pytest.raises(Failed, match="for some microbatches only"):
        take_step([[(1.0, 2)], [(1.0, 2)]], is_count=lambda rank: rank == 1)
