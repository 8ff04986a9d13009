import itertools
import time

import pytest

from trainer_app.data.workers import Cost, choose, measure


@pytest.mark.parametrize(
    ("cost", "cores", "workers"),
    [
        (Cost(1e-5, 1e-5), 64, 0),
        (Cost(0.01, 0.01), 4, 3),  # 8 usable cores between two ranks
        (Cost(0.01, 0.01), 1, 0),
        (Cost(0.0002, 0.0002), 64, 4),  # no more than keep up
        (Cost(0.01, 0.004), 4, 7),
        (Cost(0.01, 0.0), 1, 8),
    ],
)
def test_the_count_for_microbatches_of_32(cost, cores, workers):
    assert choose(cost, 32, cores)[0] == workers


def test_measuring_is_bounded_and_tells_waiting_from_computing():
    taken = itertools.count()
    cost = measure(time.sleep(0.3) for _ in taken)
    assert next(taken) == 2
    assert cost.cpu < 0.1 < cost.wall
