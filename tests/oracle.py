"""The judge: one process, float64, whole batches, plain PyTorch. Of the product it uses only the order."""

import torch
from torch.utils.data import default_collate

from tests.project import toy
from trainer_app.data.order import Shuffled


def arguments(size=50, batch=12, epochs=2, val=7, tokens=1, least=1, model="toy.Net", **options):
    """The command line of a toy run. `options` go to the model."""
    return [
        "model=custom",
        f"model._target_={model}",
        *(f"+model.{name}={value}" for name, value in options.items()),
        *(["+model.tokens=true"] if tokens > 1 else []),
        "data=custom",
        f"+data.train_dataset={{_target_:toy.Points,size:{size},tokens:{tokens},least:{least}}}",
        *([f"+data.val_dataset={{_target_:toy.Points,size:{val},tokens:{tokens}}}"] if val else []),
        *([f"data.global_batch_size={batch}"] if batch else []),
        *([f"trainer.max_epochs={epochs}"] if epochs else []),
        "trainer.precision=64-true",
        "trainer.log_every_n_steps=1",
        "data.num_workers=0",
    ]


def layout(text):
    """'2x3a4' is two nodes of three devices, with accumulation 4."""
    ranks, _, accumulation = text.partition("a")
    nodes, _, devices = ranks.rpartition("x")
    return [
        f"trainer.devices={devices}",
        *([f"trainer.num_nodes={nodes}", "launcher=local"] if nodes else []),
        *([f"trainer.accumulate_grad_batches={accumulation}"] if accumulation else []),
    ]


def whole(data, indices):
    x, y, *rest = default_collate([data[index] for index in indices])
    return x.double(), y.double(), *rest


class Plain:
    def __init__(
        self,
        size=50,
        batch=12,
        epochs=2,
        val=7,
        tokens=1,
        least=1,
        *,
        steps=None,
        clip=None,
        seed=0,
        order=None,
        **options,
    ):
        data, held_out = toy.Points(size, tokens, least), toy.Points(val or 1, tokens)
        torch.manual_seed(seed)
        self.net = net = toy.network().double()
        schedule, total = options.get("schedule"), steps or epochs * -(-size // batch)
        optimizer, scheduler = toy.optimizer(net, options.get("lr", 0.05), schedule, total)
        self.losses = {}
        for epoch in range(epochs or 10**6):
            indices = order(epoch) if order else Shuffled(size, seed, epoch)[:]
            for start in range(0, len(indices), batch):
                if len(self.losses) == steps:
                    break
                loss = toy.mean_loss(net, whole(data, indices[start : start + batch]))
                optimizer.zero_grad()
                loss.backward()
                if clip:
                    torch.nn.utils.clip_grad_norm_(net.parameters(), clip)
                optimizer.step()
                self.losses[len(self.losses) + 1] = loss.item()
                if schedule in ("step", "cosine"):
                    scheduler.step()
            self.val_loss = toy.mean_loss(net, whole(held_out, range(len(held_out)))).item()
            if len(self.losses) == steps:
                break
            if schedule in ("epoch", "plateau"):
                scheduler.step(*[self.val_loss] * (schedule == "plateau"))
        self.weights = torch.cat([parameter.detach().flatten() for parameter in net.parameters()])

    def gap(self, run):
        return (run.weights - self.weights).abs().max().item()
