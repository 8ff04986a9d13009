"""The work that every side does, and the clock that times it from inside. It needs no Lightning."""

import json
import os
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

SETTINGS = json.loads(os.environ.get("BENCHMARK", "{}"))
BATCH = 32  # Samples per rank.
FEATURES = 64
CLASSES = 10
DISTINCT_ROWS = 1024

Batch = Sequence[torch.Tensor]


class Samples(torch.utils.data.Dataset):
    """Random rows with labels. A sample costs nothing, or 1 ms of waiting or of computing."""

    def __init__(self) -> None:
        self.size = SETTINGS.get("samples", 10**6)
        self.kind = SETTINGS.get("data", "cheap")
        self.rows = torch.randn(DISTINCT_ROWS, FEATURES)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.kind == "I/O-bound":
            time.sleep(0.001)
        elif self.kind == "CPU-heavy":
            deadline = time.thread_time() + 0.001
            while time.thread_time() < deadline:
                pass
        return self.rows[index % DISTINCT_ROWS], index % CLASSES


class Budgets:
    """A batch sampler whose batches vary in size, around `BATCH`."""

    def __init__(self) -> None:
        self.samples = SETTINGS.get("samples", 10**6)

    def __len__(self) -> int:
        return self.samples // BATCH

    def __iter__(self) -> Iterator[list[int]]:
        for number in range(len(self)):
            start = number * BATCH
            yield list(range(start, start + BATCH // 2 + number % (BATCH + 1)))


class Block(nn.Module):
    """A residual layer, which is one unit when the network is sharded."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Returns the input plus a small change."""
        return hidden + self.linear(hidden).relu() / SETTINGS["blocks"]


def network(width: int | None = None) -> nn.Module:
    """Returns a perceptron, by default of the settings' width.

    It has three hidden layers, or as many residual blocks as the settings give.
    """
    # Without this, a step would slow down as the optimizer's moments of dead units decay.
    torch.set_flush_denormal(True)
    if width is None:
        width = SETTINGS["width"]
    if "blocks" in SETTINGS:
        blocks = nn.Sequential(*(Block(width) for _ in range(SETTINGS["blocks"])))
        return nn.Sequential(nn.Linear(FEATURES, width), blocks, nn.Linear(width, CLASSES))
    return nn.Sequential(
        nn.Linear(FEATURES, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, CLASSES),
    )


class RegisteredBackwards(nn.Module):
    """A deep perceptron whose last-registered layer runs first.

    Each layer's backward pass also waits, as if a GPU were computing it. So the time that the
    all-reduce can hide in is the same on any machine, and the cores are free to send meanwhile.
    """

    def __init__(self) -> None:
        super().__init__()
        torch.set_flush_denormal(True)
        width = SETTINGS["width"]
        self.head = nn.Linear(width, CLASSES)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(SETTINGS["layers"]))
        self.embedding = nn.Linear(FEATURES, width)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the logits."""
        hidden = self.embedding(rows)
        for block in self.blocks:
            hidden = hidden + block(hidden).relu() / len(self.blocks)
            hidden.register_hook(lambda _: time.sleep(SETTINGS["wait"]))
        return self.head(hidden)


def optimizer(net: nn.Module) -> torch.optim.Optimizer:
    """Returns the optimizer that every side uses."""
    return torch.optim.AdamW(net.parameters(), lr=1e-4)


def loss(net: nn.Module, batch: Batch) -> torch.Tensor:
    """Returns the cross entropy of a batch."""
    rows, labels = batch
    return nn.functional.cross_entropy(net(rows), labels)


def contrastive_loss(features: torch.Tensor) -> torch.Tensor:
    """Returns the loss of telling each sample from all the others."""
    logits = features @ features.T
    return nn.functional.cross_entropy(logits, torch.arange(len(features)))


class Clock:
    """Writes the number of steps begun, and when each began, to a file that the benchmark maps."""

    def __init__(self) -> None:
        if all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK")):
            clock_file = np.memmap("clock", np.float64, "r+")
        else:  # The other ranks do the same work, on a private copy.
            clock_file = np.memmap("clock", np.float64, "c")
        self.times = np.asarray(clock_file)
        self.steps = 0

    def tick(self) -> None:
        """Records that a step begins. At the steps that the settings name, it waits for the GPU."""
        self.steps += 1
        if self.steps in SETTINGS.get("synchronize", ()) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.times[self.steps] = time.monotonic()
        self.times[0] = self.steps
