"""Modules and data that show what a run holds in memory, and what it pins."""

import os
import re
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import toy
from torch.utils.data import DataLoader, IterableDataset, default_collate


class Watching(toy.Net):
    """Records its peak memory in kB, and whether a checkpoint is mapped. Its load hook keeps a tensor."""

    def __init__(self, megabytes=0):
        super().__init__()
        self.register_buffer("table", torch.ones(megabytes * 2**20, dtype=torch.uint8))

    def on_load_checkpoint(self, checkpoint):
        self.kept = checkpoint["state_dict"]["net.1.bias"]

    def on_train_batch_end(self, *_):
        peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
        is_mapped = bool(re.search(r"\.ckpt|/checkpoint-", Path("/proc/self/maps").read_text()))
        toy.record("memory", {"step": self.global_step, "peak": int(peak), "is_mapped": is_mapped})


class Stream(IterableDataset):
    def __iter__(self):
        return iter(toy.Points(24)[index] for index in range(24))


def slow_collate(samples):
    time.sleep(0.02)
    return default_collate(samples)


def gpu_collate(samples):
    if torch.utils.data.get_worker_info():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    return default_collate(samples)


class SlowPoints(toy.Points):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)


class Data(pl.LightningDataModule):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        if self.kind == "stream":
            return DataLoader(Stream(), 8)
        if self.kind == "generator":
            return (batch for batch in DataLoader(toy.Points(24), 8))
        if self.kind == "slow collate":
            return DataLoader(toy.Points(24), 8, collate_fn=slow_collate)
        options = {"collate_fn": gpu_collate, "worker_init_fn": lambda _: os.getpid()}
        if self.kind == "whole gpu collate":
            return DataLoader(SlowPoints(24), batch_sampler=[range(8), range(8, 24)], **options)
        return DataLoader(SlowPoints(24), 8, **options)

    val_dataloader = train_dataloader
