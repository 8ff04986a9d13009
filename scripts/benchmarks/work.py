"""The work that every side does, and the clock that times it from inside. It needs torch alone."""

import json
import os
import time

import numpy as np
import torch
from torch import nn

SETTINGS = json.loads(os.environ.get("BENCHMARK", "{}"))
BATCH, FEATURES = 32, 64  # samples per rank


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.size, self.kind = SETTINGS.get("samples", 10**6), SETTINGS.get("data", "cheap")
        self.rows = torch.randn(1024, FEATURES)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.kind == "I/O-bound":
            time.sleep(0.001)
        elif self.kind == "CPU-heavy":
            done = time.thread_time() + 0.001
            while time.thread_time() < done:
                pass
        return self.rows[index % 1024], index % 10


def network(width=None):
    torch.set_flush_denormal(True)  # or a step would slow down as the moments of dead units decay
    width = width or SETTINGS["width"]
    layers = [
        nn.Linear(FEATURES, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, width),
    ]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(width, 10))


def optimizer(net):
    return torch.optim.AdamW(net.parameters(), lr=1e-4)


def loss(net, batch):
    return nn.functional.cross_entropy(net(batch[0]), batch[1])


class Clock:
    """Ticks once per step. Rank 0 writes the count and the times to a file that the benchmark has mapped too."""

    def __init__(self):
        first = os.environ.get("LOCAL_RANK", "0") == "0"
        self.ticks = np.asarray(np.memmap("clock", np.float64, "r+" if first else "c"))
        self.done = 0

    def tick(self):
        self.done += 1
        if self.done in SETTINGS.get("synchronize", ()) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ticks[self.done] = time.monotonic()
        self.ticks[0] = self.done
