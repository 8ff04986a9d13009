"""The small all-reduce between ranks."""

import pytest

from tests.threads import on_ranks
from trainer_app.errors import Failed


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_every_rank_gets_the_sum_and_the_maximum(world_size):
    def reduce(group):
        group.barrier("the start")
        total = group.sum([group.rank, 0.5], "a sum")
        return list(total), list(group.max([-group.rank, group.rank], "a maximum")), group.any(group.rank == 1, "flag")

    expected = [sum(range(world_size)), world_size / 2], [0, world_size - 1], world_size > 1
    assert on_ranks(world_size, reduce) == [expected] * world_size


@pytest.mark.parametrize("count", [0, 3, 6])
def test_ranks_that_fall_out_of_step_fail_by_name(count):
    def reduce(group):
        return group.max([0] * count, "a vote") if group.rank else group.sum([1, 2, 3], "the weights")

    with pytest.raises(Failed, match="out of step: one is at 'the weights', and another at 'a vote'"):
        on_ranks(2, reduce)
