"""The pinned copy for a save."""

import random

import torch

from tests import pretend
from tests.oracle import arguments
from trainer_app.distributed import device
from trainer_app.training.checkpoint import host_buffers, snapshot


def gpt2_with_adam():
    width = 768
    block = [3 * width**2, width**2, 4 * width**2, 4 * width**2, 3 * width, 4 * width, *[width] * 6]
    return [4 * count for count in [50257 * width, 1024 * width, *block * 12, width, width]] * 3


def check_packing(sizes):
    """Returns the share of the bytes that is pinned."""
    blocks = host_buffers.pack(dict(enumerate(sizes)))
    packed = [number for _, offsets in blocks for number in offsets]
    assert len(packed) == len(set(packed))
    for size, offsets in blocks:
        assert size.bit_count() == 1
        spans = sorted((offset, offset + sizes[number]) for number, offset in offsets.items())
        assert all(end <= start for (_, end), (start, _) in zip(spans, [*spans[1:], (size, 0)], strict=True))
        assert all(start % 64 == 0 for start, _ in spans)
    packed_bytes = sum(sizes[number] for number in packed)
    assert sum(size for size, _ in blocks) <= 1.1 * packed_bytes
    return packed_bytes / sum(sizes)


def test_nearly_all_of_gpt2_is_pinned_within_a_tenth_of_its_size():
    assert check_packing(gpt2_with_adam()) > 0.95


def test_no_sizes_take_more():
    generator = random.Random(0)
    for count in [1, 2, 3, 10, 100] * 20:
        check_packing([0, *(int(2 ** generator.uniform(0, 33)) for _ in range(count))])


def copy_and_save():
    tensors = [torch.rand(33, 65) for _ in range(12)]
    tensors += [torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.arange(999), torch.empty(0)]
    state = [tensor.to("pretend") for tensor in tensors]
    copier = snapshot.Copier(device.ACCELERATORS["cuda"](0))
    copier.reserve(state)
    for _ in range(2):
        copy = copier.copy({"state": state, "tied": state[0]})
        torch.save(copy, "copy.pt")
        loaded = torch.load("copy.pt")
        torch.testing.assert_close(loaded["state"], tensors, rtol=0, atol=0, check_stride=True)
        assert loaded["tied"] is loaded["state"][0]
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in loaded["state"])


@pretend.needed
def test_a_copy_from_a_gpu_is_pinned_once_and_saved_as_single_tensors(app):
    pretend.call(app, copy_and_save)
    size = 4 * (12 * 33 * 65 + 120) + 8 * 999
    assert size / 2 < sum(event["bytes"] for event in pretend.events(app, "pin")) <= 1.1 * size
    assert sum(event["bytes"] for event in pretend.events(app, "copy", to="host", pinned=True)) > size


@pretend.needed
def test_a_run_that_cannot_pin_saves_from_pageable_memory_and_keeps_its_microbatch(app):
    command = [*arguments(epochs=1, width=64), "checkpoint.every_n_steps=2"]
    run = pretend.train(app, *command, pinnable=0)
    assert not pretend.events(app, "pin")
    assert run.plan["fitted_batch_size"] is None
    assert run.weights.equal(pretend.train(app, *command, into="pinned").weights)
    assert pretend.events(app, "copy", to="host", pinned=True)
