import collections
import io
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from trainer_app.training.checkpoint.live import marks, values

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


def test_filling_tensors_keeps_those_of_the_target_and_takes_the_rest_as_saved():
    tensor = torch.zeros(2)
    target = {"sum": tensor, "seen": collections.Counter(cat=1)}
    filled = values.fill_tensors(target, {"sum": torch.ones(2), "seen": collections.Counter(cat=5)})
    assert filled["sum"] is tensor
    assert tensor.tolist() == [1, 1]
    assert filled["seen"] == {"cat": 5}


def test_a_config_is_filled_in_place_down_to_its_nodes():
    saved = {"inner": {"lr": 2, "new": [1, {"a": 2}]}, "short": [1], "long": [1, 2], "open": "???", "kind": [3]}
    target = OmegaConf.create({"inner": {"lr": 1, "old": 0}, "short": [0, 0, 0], "long": [], "open": 1, "kind": {}})
    OmegaConf.set_struct(target, True)
    inner = target.inner
    assert values.fill(target, through_a_checkpoint(OmegaConf.create(saved)))
    assert OmegaConf.to_container(target) == saved
    assert target.inner is inner and OmegaConf.is_struct(target)


def test_a_change_is_noticed_in_a_config_that_cannot_be_saved():
    config = OmegaConf.create({"a": 1, "b": "${a}"})
    with pytest.raises(values.NotPlain):
        through_a_checkpoint(config)
    before = marks.of_object(config)
    config.a = 2
    assert marks.of_object(config) != before
