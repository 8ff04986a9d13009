"""Models whose gradients do not come in the reverse order of registration."""

import os

import torch
import toy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook


class Layers(nn.Module):
    """The last-registered layer runs first. With `sparse`, it adds a row of a sparse embedding."""

    def __init__(self, width, sparse=False):
        super().__init__()
        self.head = nn.Linear(width, 1)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.table = nn.Embedding(2, width, sparse=True) if sparse else None
        self.embedding = nn.Linear(4, width)

    def forward(self, x):
        hidden = self.embedding(x)
        if self.table:
            hidden = hidden + self.table((x[..., 0] > 0).long())
        for block in self.blocks:
            hidden = block(hidden.tanh())
        return self.head(hidden)


class Net(toy.Net):
    """`thaw` is the epoch from which the first block trains. `skip` is a step in which rank 0 returns no loss."""

    def __init__(self, width=16, sparse=False, thaw=0, skip=None):
        super().__init__()
        self.net, self.thaw, self.skip = Layers(width, sparse), thaw, skip
        self.net.blocks[0].requires_grad_(thaw == 0)

    def on_train_start(self):
        if "RECORD_BUCKETS" in os.environ:
            record_buckets(self.trainer.model, self.net, lambda: self.global_step)

    def on_train_epoch_start(self):
        self.net.blocks[0].requires_grad_(self.current_epoch >= self.thaw)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if (self.global_step, self.global_rank) == (self.skip, 0) else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Compilable(Net):
    """Compiles its network as `trainer.compile` would, but with a backend that needs no C++ compiler."""

    def setup(self, stage):
        if "COMPILE" in os.environ:
            self.net.compile(backend=_recording_backend)


def _recording_backend(graph, inputs):
    toy.record("graphs", 1)
    return graph


def record_buckets(ddp, net, step):
    """Records [step, the names in the bucket] as each bucket sets out."""
    names = {id(parameter): name for name, parameter in net.named_parameters()}

    def hook(state, bucket):
        toy.record("buckets", [step(), [names[id(parameter)] for parameter in bucket.parameters()]])
        return allreduce_hook(None, bucket)

    ddp.register_comm_hook(None, hook)


def plain_ddp(width, bucket_cap_mb):
    """Records the buckets of two steps of plain DDP."""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    net = Layers(width).double()
    ddp = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=bucket_cap_mb)
    record_buckets(ddp, net, lambda: step)
    for step in range(2):  # noqa: B007
        ddp(torch.ones(2, 4).double()).sum().backward()
