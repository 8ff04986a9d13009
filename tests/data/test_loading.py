import itertools
import time
from unittest import mock

import pytest
import torch

from trainer_app.data import loading, workers


def test_a_batch_is_pinned_where_torch_can_and_is_left_as_it_is_where_not():
    batch, pinned = {"pair": (torch.ones(2), torch.ones(3))}, torch.ones(2)
    item = loading.make_dataloader([], None, loading.LoaderSettings(0, pin=True)).collate_fn(batch)
    with mock.patch.object(torch.Tensor, "pin_memory", side_effect=[pinned, RuntimeError("cannot pin")]):
        result = item.pin_memory()
    assert type(result["pair"]) is tuple
    assert result["pair"][0] is pinned
    assert result["pair"][1] is batch["pair"][1]


@pytest.mark.parametrize("kind", ["CUDA", "XPU"])
def test_a_collate_function_that_needs_the_gpu_gets_no_workers(kind):
    def batches(size):
        raise RuntimeError(f"Cannot re-initialize {kind} in forked subprocess")

    assert workers.probe(range(9), None, workers.Collating(batches, 32)) is None


def test_a_slow_collate_function_counts_and_one_that_refuses_the_size_does_not():
    def slow(size):
        return (time.sleep(0.04) for _ in itertools.count())

    def picky(size):
        raise ValueError("needs 100 samples")

    alone = workers.Cost(1e-6, 1e-6)
    assert workers.measure_with_collating(alone, workers.Collating(slow, 8)).wall >= 0.005
    assert workers.measure_with_collating(alone, workers.Collating(picky, 100)) == alone


def test_samples_that_need_cuda_get_no_workers():
    def samples():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        yield

    assert workers.choose(workers.probe(samples(), None), 32, 8) == (0, "its samples need the GPU")
