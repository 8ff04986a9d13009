"""Plain DDP on K processes, one microbatch each. Of the product it uses only the order and the seeds."""

import multiprocessing
import random

import numpy as np
import torch
import torch.distributed as dist

from tests.stock import find
from trainer_app.data.order import Shuffled
from trainer_app.data.seeds import derive


def seed(*names):
    number = derive(0, *names)
    random.seed(number)
    np.random.seed(number % 2**32)
    torch.manual_seed(number)


def cut(indices, size, parts):
    """The contract's rule: K parts, or for a short step as few as fit."""
    if len(indices) < size:
        parts = -(-len(indices) // -(-size // parts))
    return [part.tolist() for part in torch.tensor(indices).tensor_split(parts)]


class Loss(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, batch):
        return self.module.loss(batch)


def _rank(name, size, world, rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
    module = find(name)()
    loader, optimizer = module.train_dataloader(), module.configure_optimizers()
    ddp = torch.nn.parallel.DistributedDataParallel(Loss(module))
    step = 0
    for epoch in range(module.trainer_arguments["max_epochs"]):
        order = Shuffled(len(loader.dataset), 0, epoch)[:]
        for start in range(0, len(order), size):
            step += 1
            parts = cut(order[start : start + size], size, world)
            own = parts[rank % len(parts)]
            share = len(own) / sum(map(len, parts)) if rank < len(parts) else 0
            seed("collate", step, rank)
            batch = loader.collate_fn([loader.dataset[index] for index in own])
            seed("step", step, rank)
            optimizer.zero_grad()
            (ddp(batch) * share * world).backward()
            optimizer.step()
    if rank == 0:
        values = torch.cat([value.flatten().double() for value in module.state_dict().values()])
        torch.save({"step": step, "values": values.tolist()}, f"{folder}/end.pt")


def real_ddp(folder, name, size, world):
    """How rank 0 ends."""
    context = multiprocessing.get_context("forkserver")
    ranks = [context.Process(target=_rank, args=(name, size, world, rank, folder)) for rank in range(world)]
    for process in ranks:
        process.start()
    try:
        for process in ranks:
            process.join(60)
        assert [process.exitcode for process in ranks] == [0] * world
    finally:
        for process in ranks:
            process.kill()
    return torch.load(f"{folder}/end.pt")
