"""Sharded modules that meet a GPU's limits: its memory, and the range of float16."""

import on_device
import torch
import toy
from torch import nn


class Deep(toy.Net):
    """Has 16 blocks of equal size, and records its device's peak memory as an epoch starts."""

    def __init__(self, width=256):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(16)]
        self.net = nn.Sequential(nn.Linear(4, width), *blocks, nn.Linear(width, 1))

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 0 and self.device.type != "cpu":
            toy.record("peak", torch.get_device_module(self.device).max_memory_allocated())


class OverflowsInOneShard(on_device.WithAdam):
    """In step 3, only the gradient of the first layer's last row overflows. That row is the last rank's."""

    def training_step(self, batch, batch_idx):
        layer = self.net[1]

        def overflow(gradient):
            gradient = gradient.clone()
            gradient[..., -1] = torch.inf
            return gradient

        def watch(module, inputs, output):
            output.register_hook(overflow)

        handle = layer.register_forward_hook(watch) if self.global_step == 2 else None
        loss = toy.mean_loss(self.net, batch) / 100  # so small that no other step overflows
        if handle:
            handle.remove()
        return loss
