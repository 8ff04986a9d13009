import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import WeightedRandomSampler

from tests.harness import ROOT
from trainer_app.data import drawn


@pytest.mark.parametrize("replacement", [True, False])
def test_a_weighted_sampler_gives_torchs_own_order(replacement):
    def sampler():
        return WeightedRandomSampler(range(1, 100), 60, replacement, torch.Generator().manual_seed(1))

    assert drawn.of_sampler(sampler())[:] == list(sampler())


@pytest.mark.parametrize(
    ("indices", "plain"),
    [
        ([np.int32(3), torch.tensor(4), 5], [3, 4, 5]),
        ([*range(70_000), "late", (1, 2), torch.tensor([1, 2])], [*range(70_000), "late", (1, 2), [1, 2]]),
        ([], []),
    ],
)
def test_indices_come_back_as_pythons_own_types(indices, plain):
    assert repr(drawn.of_sampler(indices)[:]) == repr(plain)


def test_the_ranks_batches_are_interleaved_whole():
    ranks = [drawn.of_batch_sampler([[0, 1], [], [2]]), drawn.of_batch_sampler([[5, 6, 7]])]
    assert list(drawn.interleave(ranks, by_batch=True).items()) == [[0, 1], [5, 6, 7], [2]]
    assert list(drawn.interleave(ranks, by_batch=False)) == [0, 5, 1, 6, 2, 7]


PEAK = """
import resource, torch
from trainer_app.data import drawn
sampler = torch.utils.data.WeightedRandomSampler(torch.ones(10**7, dtype=torch.float64), 10**7)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
order = drawn.of_sampler(sampler)
print(len(order), order.indices.nbytes, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""


@pytest.mark.slow
def test_ten_million_weighted_samples_take_16_bytes_each_to_draw_and_8_to_keep():
    said = subprocess.check_output([sys.executable, "-c", PEAK], cwd=ROOT, timeout=120)
    samples, kept, peak = map(int, said.split())
    assert (samples, kept) == (10**7, 8 * samples)
    assert peak < 16 * samples + 10 * 2**20  # The rest is torch's code, which is paged in at first use.
