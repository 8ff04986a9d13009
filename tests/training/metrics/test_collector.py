"""From `self.log` to a row of the logs. The ranks are threads."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.threads import on_ranks
from trainer_app.errors import Failed
from trainer_app.training.metrics.collector import MetricCollector


def collector(group):
    trainer = SimpleNamespace(callback_metrics={}, logged_metrics={}, progress_bar_metrics={}, sanity_checking=False)
    return MetricCollector(group, SimpleNamespace(trainer=trainer)), trainer


BATCHES = st.lists(st.lists(st.floats(-100, 100), min_size=1, max_size=4), max_size=70)  # past one reduction


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(BATCHES, min_size=1, max_size=3).filter(any))
def test_each_sample_counts_once_however_they_are_dealt(by_rank):
    def evaluate(group):
        metrics, _ = collector(group)
        for batch in by_rank[group.rank]:
            metrics.begin_evaluation_batch(len(batch), ())
            values = torch.tensor(batch, dtype=torch.float64)
            for reduction in "mean", "sum", "min", "max":
                metrics.log(reduction, getattr(values, reduction)(), reduce_fx=reduction)
        metrics.begin_evaluation_batch(0, ())  # padding
        metrics.log("max", 1e9, reduce_fx="max")
        return metrics.reduce_evaluation(sum(map(len, by_rank[group.rank]))), metrics.take_row()

    samples = [value for batches in by_rank for batch in batches for value in batch]
    expected = {"mean": sum(samples) / len(samples), "sum": sum(samples), "min": min(samples), "max": max(samples)}
    assert on_ranks(len(by_rank), evaluate) == [(len(samples), pytest.approx(expected, abs=1e-9))] * len(by_rank)


def test_a_mean_over_nothing_does_not_spoil_the_rest():
    def evaluate(group):
        metrics, _ = collector(group)
        metrics.begin_evaluation_batch(2, ())
        metrics.log("loss", math.nan, batch_size=0)
        metrics.log("empty", math.nan, batch_size=0)
        if group.rank == 1:
            metrics.log("loss", 3.0)
        metrics.reduce_evaluation(2)
        return metrics.take_row()

    assert on_ranks(2, evaluate)[0] == pytest.approx({"loss": 3.0, "empty": math.nan}, nan_ok=True)


def test_a_value_for_both_the_step_and_the_epoch():
    def train(group):
        metrics, trainer = collector(group)
        rows = []
        for step in 1, 2:
            metrics.begin_step()
            metrics.begin_training_batch(step, size=step + group.rank)
            metrics.log("loss", 6.0 * step * group.rank, on_epoch=True)
            metrics.log("hidden", 1.0, logger=False)
            metrics.reduce_step()
            if step == 2:
                metrics.add_step_to_row({"perf/x": 1})
            rows.append(metrics.take_row())
        metrics.reduce_epoch()
        return [*rows, metrics.take_row()], {name: value.item() for name, value in trainer.callback_metrics.items()}

    rows, for_callbacks = on_ranks(2, train)[0]
    assert rows == [{}, {"loss_step": 7.2, "perf/x": 1}, {"loss_epoch": 6.0}]
    assert for_callbacks == {"loss_step": 7.2, "loss_epoch": 6.0, "loss": 6.0, "hidden": 1.0}


def test_between_batches_only_sync_dist_mixes_the_ranks():
    def hook(group):
        metrics, _ = collector(group)
        metrics.log("own", 1.0 + group.rank)
        metrics.log("synced", 1.0 + group.rank, sync_dist=True)
        metrics.finish_epoch()
        return metrics.take_row()

    assert on_ranks(2, hook) == [{"own": 1.0, "synced": 1.5}] * 2


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_an_unfinished_epochs_values_survive_a_change_of_ranks(world_size):
    def log(group):
        metrics, _ = collector(group)
        metrics.begin_training_batch(1, size=group.rank + 1)
        metrics.log("loss", 6.0 * group.rank, on_step=False, on_epoch=True)
        by_rank = group.all_gather(metrics.state_dict({}))
        return metrics.merged_state(by_rank), by_rank

    merged, by_rank = on_ranks(3, log)[0]

    def resume(group, by_rank):
        metrics, _ = collector(group)
        metrics.load_state_dict(merged, copy.deepcopy(by_rank), {})
        metrics.reduce_epoch()
        return metrics.take_row()

    for saved in by_rank, []:  # the first release saved only the merged form
        assert on_ranks(world_size, lambda group, saved=saved: resume(group, saved)) == [{"loss": 8.0}] * world_size


def test_an_unknown_reduction_is_refused():
    with pytest.raises(Failed, match="Use mean, sum, min or max"):
        on_ranks(1, lambda group: collector(group)[0].log("loss", 1.0, reduce_fx=torch.median))
