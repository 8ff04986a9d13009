import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_app.data import seeds
from trainer_app.data.fetch import Fetch
from trainer_app.data.order import Shuffled
from trainer_app.data.packing import pack
from trainer_app.data.passes import IndexedPass
from trainer_app.data.sample_steps import IndexedStepSource
from trainer_app.data.source import Source
from trainer_app.data.steps import Position
from trainer_app.plan.batch import Batch

QUICK = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@QUICK
@given(st.integers(1, 20_000), st.integers(0, 2**64 - 1), st.integers(0, 1000), st.data())
def test_an_order_is_a_permutation_however_it_is_read(size, seed, epoch, data):
    order = Shuffled(size, seed, epoch)[:]
    assert sorted(order) == list(range(size))
    start = data.draw(st.integers(0, size - 1))
    assert Shuffled(size, seed, epoch)[start : start + 9] == order[start : start + 9]


def test_stored_runs_rely_on_these_numbers():
    assert Shuffled(10, 0, 0)[:] == [3, 5, 9, 7, 2, 6, 1, 4, 8, 0]
    assert Shuffled(10**9, 5, 2)[500_000_000:500_000_003] == [297509073, 327995553, 245877225]
    assert seeds.derive(0, "train", 1, 2) == 2797641100983652268


def test_a_series_gives_the_seeds_that_derive_does():
    for index in 0, 10**12, "é'", (1, 2), np.int64(3):
        assert seeds.series(7, "train", 2)(index) == seeds.derive(7, "train", 2, index)


def test_each_sample_is_as_likely_at_each_position():
    counts = Counter(pair for epoch in range(700) for pair in enumerate(Shuffled(7, 0, epoch)[:]))
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 75  # chi-squared with 36 degrees of freedom


def test_neighbours_in_the_order_are_unrelated():
    order = torch.tensor(Shuffled(10**9, 0, 0)[:20_000], dtype=torch.float64)
    assert torch.corrcoef(torch.stack([order[1:], order[:-1]]))[0, 1].abs() < 0.03
    assert abs(order.mean() / 10**9 - 0.5) < 0.01


def source(size):
    return Source("data", "train", range(size), list, 1, shuffle=True)


@settings(QUICK, max_examples=6)
@given(st.sampled_from([4096, 3, 20, 100]), st.integers(0, 700), st.integers(1, 3), st.integers(1, 9000))
def test_step_k_takes_the_same_samples_on_any_ranks(world, more, times, size):
    batch, order, taken = Batch(world + more, world, times), Shuffled(size, 1, 4), {}
    for rank in range(world):
        steps = IndexedStepSource(
            source(size), batch, 1, SimpleNamespace(rank=rank, world_size=world), Position(epoch=4), None
        )
        steps.source.order = lambda *_: order  # computed once, for speed
        for number, step in enumerate(steps.epoch(Position(epoch=4))):
            taken.setdefault(number, []).extend(index for micro in step.microbatches for index in micro.indices)
    wanted = [sorted(order[start : start + batch.size]) for start in range(0, size, batch.size)]
    assert [sorted(indices) for indices in taken.values()] == wanted


@QUICK
@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 5), st.sets(st.integers(0, 59)))
def test_a_pass_takes_what_is_left_once(size, world, batch_size, done):
    taken = []
    for rank in range(world):
        one = IndexedPass(
            Source("data", "val", range(size), list, 1), "", batch_size, 0, SimpleNamespace(rank=rank, world_size=world)
        )
        one.done = [[index, index + 1] for index in done if index < size]
        batches = list(one)
        assert len(batches) == len(one)
        assert max(map(len, batches)) <= batch_size
        taken += [index for batch, real in zip(batches, one.pending, strict=True) if real.indices for index in batch]
    assert taken == sorted(set(range(size)) - done)


def test_a_packed_view_holds_only_its_own_elements():
    import pickle

    rows = torch.arange(10**6).reshape(-1, 4).bfloat16()
    samples = [rows[3], rows[5, 1], rows[:0], rows[:2, 1]]
    assert len(pack(samples)) < 1000
    assert all(a.equal(b) for a, b in zip(pickle.loads(pack(samples)), samples, strict=True))


class RarelyRandom:
    def __getitem__(self, index):
        return (random.random(), np.random.rand()) if index == 5 else torch.rand(()).item()


def test_a_draw_from_python_or_numpy_is_detected_and_one_from_torch_is_not():
    for draw, is_detected in (random.random, True), (np.random.randn, True), (lambda: torch.rand(1), False):
        seeds.start_detecting_draws()
        draw()
        assert seeds.detected_draws() == is_detected


def test_a_sample_draws_the_same_whatever_was_loaded_before():
    def load(*batches):
        fetch = Fetch(Source("data", "train", RarelyRandom(), list, 1), seed=0)
        return [fetch[0, indices] for indices in batches][-1]

    assert load([0, 1], [2, 3], [5, 6]) == load([5, 6]) == load([5, 0], [5, 6])
    assert load([0, 1], [6]) == load([5, 6])[1:]


def test_what_is_drawn_after_loading_a_validation_batch_varies():
    fetch, drawn = Fetch(Source("data", "val", range(9), list, 1), seed=0), set()
    for index in range(9):
        assert fetch[0, [index]] == [index]
        drawn.add(random.random())
    assert len(drawn) == 9
