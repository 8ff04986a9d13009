"""The parts of the live state that need no process."""

import collections
import io
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_app.training import closures
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.checkpoint.live import values

CPU, LIMITS = torch.device("cpu"), values.Limits(items=100_000, bytes=2**20)
KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=3)
LEAVES = KEYS | st.floats() | st.sampled_from([torch.arange(3.0), np.arange(4).reshape(2, 2), np.float32(0.5)])
PLAIN = st.recursive(
    LEAVES,
    lambda items: (
        st.lists(items, max_size=3)
        | st.tuples(items, items)
        | st.sets(st.integers(0, 7), max_size=3)
        | st.dictionaries(KEYS, items, max_size=3)
        | st.dictionaries(KEYS, items, max_size=3).map(lambda each: collections.defaultdict(list, each))
        | st.lists(items, max_size=3).map(lambda each: collections.deque(each, maxlen=4))
    ),
    max_leaves=8,
)


def through_a_checkpoint(value):
    file = io.BytesIO()
    torch.save(values.Encoder(LIMITS, set()).encode(value), file)
    file.seek(0)
    return values.decode(torch.load(file, weights_only=True), CPU)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(PLAIN)
def test_plain_data_comes_back_as_it_was(value):
    assert repr(through_a_checkpoint(value)) == repr(value)


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(1), lambda each: each.gauss(0, 1)),
        (np.random.default_rng(1), lambda each: each.normal()),
        (np.random.RandomState(1), lambda each: each.normal()),
        (torch.Generator().manual_seed(1), lambda each: torch.randn(1, generator=each).item()),
    ],
)
def test_a_generator_goes_on_where_it_was(generator, draw):
    draw(generator)
    copy, later = through_a_checkpoint(generator), through_a_checkpoint(generator)
    expected = draw(generator)
    assert draw(copy) == expected
    assert values.fill(generator, later)
    assert draw(generator) == expected


@pytest.mark.parametrize("value", [object(), [print], [0] * 100_001, torch.zeros(2**20), [torch.nn.Parameter()]])
def test_what_is_not_plain_or_too_large_is_told_apart(value):
    with pytest.raises(values.NotPlain):
        values.Encoder(LIMITS, set()).encode(value)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64])
def test_a_checksum_sees_one_bit_a_sign_and_an_order_and_not_the_memory_layout(dtype):
    tensor = torch.randn(200, 102, generator=torch.Generator().manual_seed(0)).to(dtype)
    flipped = tensor.clone()
    flipped.view(torch.uint8)[77, 8] ^= 1
    assert len({checksum(each) for each in (tensor, flipped, -tensor, tensor.flip(0), tensor.flip(1))}) == 5
    shifted = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:]
    assert checksum(tensor) == checksum(tensor.t().contiguous().t()) == checksum(shifted)
    assert checksum(tensor[0, 0]) != checksum(tensor[:0])


def test_of_torchs_optimizers_only_lbfgs_is_given_the_whole_loss():
    class Renamed(torch.optim.AdamW):
        pass

    class Own(torch.optim.SGD):
        def step(self, closure):
            return closure()

    kinds = torch.optim.SGD, torch.optim.AdamW, Renamed, torch.optim.LBFGS, Own
    reads = [closures.reads_its_loss(kind([torch.zeros(1, requires_grad=True)])) for kind in kinds]
    assert reads == [False, False, False, True, True]
