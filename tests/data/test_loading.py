from unittest import mock

import torch

from trainer_app.data import loading, workers


def test_a_batch_is_pinned_where_torch_can_and_is_left_as_it_is_where_not():
    batch = {"x": torch.ones(2)}
    item = loading.make_dataloader([], None, loading.LoaderSettings(0, pin=True)).collate_fn(batch)
    with mock.patch.object(torch.Tensor, "pin_memory", side_effect=["pinned", RuntimeError("cannot pin")]):
        assert item.pin_memory() == {"x": "pinned"}
        assert item.pin_memory() is batch


def test_samples_that_need_cuda_get_no_workers():
    def samples():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        yield

    assert workers.choose(workers.probe(samples(), None), 32, 8) == (0, "its samples need the GPU")
