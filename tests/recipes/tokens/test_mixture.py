import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trainer_app.recipes.tokens.mixture import Mixture


def sources_of(mixture, start, count):
    return np.array([mixture.locate(position)[0] for position in range(start, start + count)])


@settings(deadline=None, derandomize=True, max_examples=25)
@given(st.lists(st.floats(0.001, 10), min_size=1, max_size=12), st.integers(0, 10**12))
@example([0.7, 0.3], 0)
@example([1, 1, 1], 0)
@example([1] * 7, 0)
@example([67, 15, 4.5, 4.5, 4.5, 2.5, 2], 0)
@example([1, 0.0001], 0)
def test_any_thousand_consecutive_samples_are_within_one_of_the_weights(weights, start):
    shares = np.array(weights) / sum(weights)
    sources = sources_of(Mixture(shares), start, 15_000)
    so_far = np.cumsum(np.vstack([np.zeros(len(shares)), np.eye(len(shares))[sources]]), axis=0)
    assert np.abs(so_far[1000:] - so_far[:-1000] - 1000 * shares).max() < 1


def test_each_source_gives_its_samples_in_turn():
    mixture = Mixture([1 / 7, 2 / 7, 4 / 7])
    places = [mixture.locate(position) for position in range(21_000)]
    for source, count in enumerate([3000, 6000, 12_000]):
        assert [taken for each, taken in places if each == source] == list(range(count))


def test_a_small_share_is_not_rounded_away():
    assert sources_of(Mixture([0.9997, 0.0003]), 0, 20_000).sum() == 6


@pytest.mark.parametrize("start", range(0, 2000, 250))
def test_a_batch_has_nearly_the_shares_too(start):
    counts = np.bincount(sources_of(Mixture([0.5, 0.3, 0.2]), start, 20))
    assert np.abs(counts - [10, 6, 4]).max() <= 1
