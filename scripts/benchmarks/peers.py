"""The peers, each as its own manual sets it up: `python peers.py NAME RANKS`."""

import itertools
import sys

import torch
import work
from torch.utils.data import DataLoader, DistributedSampler


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def stock(ranks):
    import module
    import pytorch_lightning as pl

    every = work.SETTINGS.get("save_every")
    callbacks = [pl.callbacks.ModelCheckpoint(every_n_train_steps=every)] if every else None
    trainer = pl.Trainer(
        accelerator="cpu", devices=ranks, max_steps=work.SETTINGS["steps"], callbacks=callbacks
    )
    trainer.fit(module.Net(), DataLoader(work.Samples(), work.BATCH, shuffle=True))


def loop(net, optimizer, loader, backward):
    clock, losses = work.Clock(), []
    for step, batch in enumerate(endless(loader)):
        clock.tick()
        loss = work.loss(net, batch)
        optimizer.zero_grad()
        backward(loss)
        optimizer.step()
        if step % 50 == 0:
            losses.append(loss.item())


def bare(ranks):
    """The model's own cost: one batch over and over, without a loader or DDP."""
    net = work.network()
    loop(
        net,
        work.optimizer(net),
        [next(iter(DataLoader(work.Samples(), work.BATCH)))],
        torch.Tensor.backward,
    )


def plain(ranks):
    torch.distributed.init_process_group("gloo")
    net, data = torch.nn.parallel.DistributedDataParallel(work.network()), work.Samples()
    loop(
        net,
        work.optimizer(net),
        DataLoader(data, work.BATCH, sampler=DistributedSampler(data)),
        torch.Tensor.backward,
    )


def accelerate(ranks):
    from accelerate import Accelerator

    accelerator, net = Accelerator(cpu=True), work.network()
    loader = DataLoader(work.Samples(), work.BATCH, shuffle=True)
    loop(*accelerator.prepare(net, work.optimizer(net), loader), accelerator.backward)


def compiled(ranks):
    """The GPT recipe's network, data and optimizer in a plain compiled loop."""
    from trainer_app.recipes.text import ByteWindows
    from trainer_app.recipes.transformer import Transformer

    shape, device, clock = work.SETTINGS["gpt"], work.SETTINGS["device"], work.Clock()
    torch.set_float32_matmul_precision("high")
    net = Transformer(**shape, dropout=0.0, activation_checkpointing=False).to(device)
    optimizer = torch.optim.AdamW(
        net.parameters(), lr=6e-4, betas=(0.9, 0.95), fused=device == "cuda"
    )
    data = ByteWindows(split="train", path=work.SETTINGS["text"], context=shape["context"])

    @torch.compile
    def loss(tokens, targets):
        return torch.nn.functional.cross_entropy(
            net(tokens).flatten(0, 1).float(), targets.flatten()
        )

    for batch in endless(DataLoader(data, work.BATCH, shuffle=True, pin_memory=device == "cuda")):
        clock.tick()
        with torch.autocast(device, torch.bfloat16):
            value = loss(*(tensor.to(device, non_blocking=True) for tensor in batch))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
