"""The work that every side does, and the clock that times it from inside. It needs torch alone."""

import json
import os
import time
from pathlib import Path

import psutil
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
    width = width or SETTINGS["width"]
    layers = [nn.Linear(FEATURES, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(width, 10))


def optimizer(net):
    return torch.optim.AdamW(net.parameters(), lr=1e-4)


def loss(net, batch):
    return nn.functional.cross_entropy(net(batch[0]), batch[1])


class Clock:
    """Ticks once per step. At the last, rank 0 writes when each step began and how much memory the job holds."""

    def __init__(self):
        self.ticks = torch.zeros(SETTINGS["steps"], dtype=torch.float64).numpy()
        self.done = 0

    def tick(self):
        if self.done == len(self.ticks):  # a step was split into microbatches
            return
        last = self.done + 1 == len(self.ticks)
        if torch.cuda.is_initialized() and (last or self.done == SETTINGS["warm"]):
            torch.cuda.synchronize()
        self.ticks[self.done] = time.time()
        self.done += 1
        if last and not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
            job = psutil.Process(SETTINGS["parent"]).children(recursive=True)
            pss = sum(process.memory_full_info().pss for process in job)
            Path("clock.json").write_text(json.dumps({"ticks": self.ticks.tolist(), "pss": pss}))
