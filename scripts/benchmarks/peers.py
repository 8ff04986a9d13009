"""The peers, each as its own manual sets it up: `python peers.py NAME RANKS`.

Each imports its framework itself, so that no peer's start pays for another's.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator

import torch
import work
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def endless(loader: Iterable[work.Batch]) -> Iterator[work.Batch]:
    """Yields the loader's batches, epoch after epoch."""
    return itertools.chain.from_iterable(itertools.repeat(loader))


def train(
    net: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[work.Batch],
    tick: Callable[[], None],
    backward: Callable[[torch.Tensor], None] = torch.Tensor.backward,
) -> None:
    """Runs a plain training loop, which calls `tick` as each step begins."""
    logged_losses = []
    for step, batch in enumerate(batches):
        tick()
        loss = work.loss(net, batch)
        optimizer.zero_grad()
        backward(loss)
        optimizer.step()
        if step % 50 == 0:
            logged_losses.append(loss.item())


def train_bare(width: int, steps: int, tick: Callable[[], None]) -> None:
    """Trains on one batch over and over, without a loader or DDP."""
    net = work.network(width)
    batch = next(iter(DataLoader(work.Samples(), work.BATCH)))
    train(net, work.optimizer(net), itertools.repeat(batch, steps), tick)


def bare(ranks: int) -> None:
    """Trains the bare model, which shows the model's own cost."""
    train_bare(work.SETTINGS["width"], work.SETTINGS["steps"], work.Clock().tick)


def plain(ranks: int) -> None:
    """Trains in a plain PyTorch loop. On one rank it has no process group and no DDP."""
    net = work.network()
    samples = work.Samples()
    if ranks == 1:
        loader = DataLoader(samples, work.BATCH, shuffle=True)
    else:
        torch.distributed.init_process_group("gloo")
        net = nn.parallel.DistributedDataParallel(net)
        loader = DataLoader(samples, work.BATCH, sampler=DistributedSampler(samples))
    train(net, work.optimizer(net), endless(loader), work.Clock().tick)


def plain_node(ranks: int) -> None:
    """Trains the network that is registered backwards under plain DDP, as one node of several."""
    torch.distributed.init_process_group("gloo")
    net = nn.parallel.DistributedDataParallel(
        work.RegisteredBackwards(), bucket_cap_mb=work.SETTINGS["bucket_cap_mb"]
    )
    samples = work.Samples()
    loader = DataLoader(samples, work.BATCH, sampler=DistributedSampler(samples))
    train(net, work.optimizer(net), endless(loader), work.Clock().tick)


def plain_fsdp(ranks: int) -> None:
    """Trains in a plain FSDP2 loop. With `save_every` it saves with torch's blocking call."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (ranks,))
    net = work.network()
    blocks = [module for module in net.modules() if isinstance(module, work.Block)]
    for unit in *blocks, net:
        fully_shard(unit, mesh=mesh)
    optimizer = work.optimizer(net)
    clock = work.Clock()
    interval = work.SETTINGS.get("save_every")

    def save_and_tick() -> None:
        if interval and clock.steps and clock.steps % interval == 0:
            weights, moments = get_state_dict(net, optimizer)
            state = {"model": weights, "optimizer": moments}
            checkpoint.save(state, checkpoint_id=f"step-{clock.steps}")
        clock.tick()

    samples = work.Samples()
    loader = DataLoader(samples, work.BATCH, sampler=DistributedSampler(samples))
    train(net, optimizer, endless(loader), save_and_tick)


def stock(ranks: int) -> None:
    """Trains with Lightning's Trainer and its defaults."""
    import module
    import pytorch_lightning as pl

    callbacks: list[pl.Callback] = []
    if "save_every" in work.SETTINGS:
        interval = work.SETTINGS["save_every"]
        callbacks.append(pl.callbacks.ModelCheckpoint(every_n_train_steps=interval))
    trainer = pl.Trainer(
        accelerator="cpu", devices=ranks, max_steps=work.SETTINGS["steps"], callbacks=callbacks
    )
    trainer.fit(module.Net(), DataLoader(work.Samples(), work.BATCH, shuffle=True))


def stock_own_batches(ranks: int) -> None:
    """Trains with Lightning's Trainer on a loader with a batch sampler.

    Lightning cannot share such a loader out, so each rank trains on the same batches.
    """
    import module
    import pytorch_lightning as pl

    steps = work.SETTINGS["steps"]
    trainer = pl.Trainer(
        accelerator="cpu", devices=ranks, max_steps=steps, use_distributed_sampler=False
    )
    trainer.fit(module.OwnBatches())


def accelerate(ranks: int) -> None:
    """Trains in the plain loop, prepared by Hugging Face's Accelerate."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    net = work.network()
    loader = DataLoader(work.Samples(), work.BATCH, shuffle=True)
    net, optimizer, loader = accelerator.prepare(net, work.optimizer(net), loader)
    train(net, optimizer, endless(loader), work.Clock().tick, accelerator.backward)


def compiled(ranks: int) -> None:
    """Trains the GPT recipe's network, data and optimizer in a plain compiled loop."""
    from trainer_app.recipes.text import ByteWindows
    from trainer_app.recipes.transformer import Transformer

    shape = work.SETTINGS["gpt"]
    device = work.SETTINGS["device"]
    on_gpu = device == "cuda"
    torch.set_float32_matmul_precision("high")
    net = Transformer(**shape, dropout=0.0, activation_checkpointing=False).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=6e-4, betas=(0.9, 0.95), fused=on_gpu)
    windows = ByteWindows(split="train", path=work.SETTINGS["text"], context=shape["context"])
    loader = DataLoader(windows, work.BATCH, shuffle=True, pin_memory=on_gpu)

    @torch.compile
    def compute_loss(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = net(tokens).flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, targets.flatten())

    clock = work.Clock()
    for batch in endless(loader):
        clock.tick()
        with torch.autocast(device, torch.bfloat16):
            loss = compute_loss(*(tensor.to(device, non_blocking=True) for tensor in batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


PEERS = {
    peer.__name__: peer
    for peer in (
        bare,
        plain,
        plain_node,
        plain_fsdp,
        stock,
        stock_own_batches,
        accelerate,
        compiled,
    )
}

if __name__ == "__main__":
    PEERS[sys.argv[1]](int(sys.argv[2]))
