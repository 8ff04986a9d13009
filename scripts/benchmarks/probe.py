"""Prints the seconds that `num_workers=auto` takes to measure one split.

It imports the training code first, so that the process is as large as a rank.
"""

import time

import work
from torch.utils.data import default_collate

import trainer_app.training.fit  # noqa: F401
from trainer_app.data import workers
from trainer_app.data.fetch import Fetch
from trainer_app.data.source import Source

if __name__ == "__main__":
    samples = work.Samples()
    source = Source("data", "train", samples, default_collate, work.BATCH)
    started = time.perf_counter()
    workers.probe(Fetch(source, seed=0).preview(0, range(len(samples))), worker_init=None)
    print(time.perf_counter() - started)
