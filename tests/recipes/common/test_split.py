import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_app.errors import Refused
from trainer_app.recipes.common.split import Split


@settings(deadline=None)
@given(st.integers(12, 500), st.floats(0, 0.4), st.floats(0, 0.4), st.none() | st.integers(1, 20))
def test_the_splits_hold_each_item_once(total, val, test, cap):
    splits = [Split(name, total, val, test, cap, "") for name in ("train", "val", "test")]
    assert sorted(position for split in splits for position in split) == list(range(total))


def test_held_out_items_are_spread_and_capped():
    val = Split("val", 10**12, 0.05, 0.05, 10, "")
    assert [position // 10**11 for position in val] == list(range(10))


@pytest.mark.parametrize(
    ("total", "val", "test", "message"),
    [(2, 0.1, 0.1, "2 of the 3"), (9, 0.5, 0.5, "nothing to train on"), (9, -1, 0, "data.val_fraction=-1")],
)
def test_an_impossible_split_is_refused(total, val, test, message):
    with pytest.raises(Refused, match=message):
        Split("train", total, val, test, None, "")
