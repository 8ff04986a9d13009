"""A module and callbacks that each keep the same average of the weights, in the ways that projects do."""

import copy
import os

import pytorch_lightning as pl
import torch
from torch.distributed.tensor import DTensor

try:
    import sharded
    import toy
except ImportError:
    from tests.project import sharded, toy

RATE = 0.3


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def flat(tensors):
    return torch.cat([whole(tensor).flatten() for tensor in tensors])


def copies(net):
    return {name: parameter.detach().clone() for name, parameter in net.named_parameters()}


def follow(averages, net):
    for average, parameter in zip(averages, net.parameters(), strict=True):
        average.detach().lerp_(parameter.detach(), RATE)


class Average(pl.Callback):
    def on_train_batch_end(self, trainer, module, *args):
        follow(self.tensors(), module.net)


class InADict(Average):
    """Beside the average, it has a value that differs by rank."""

    def on_train_start(self, trainer, module):
        self.state = {"rank": 0, "shadow": copies(module.net)}

    def on_train_epoch_end(self, trainer, module):
        self.state["rank"] = trainer.global_rank

    def tensors(self):
        return self.state["shadow"].values()


class InACopy(Average):
    def on_fit_start(self, trainer, module):
        self.copy = copy.deepcopy(module.net).requires_grad_(False)

    def tensors(self):
        return self.copy.parameters()


class MadeLate(Average):
    """When its list is restored, there is none to compare it with. The counts only have a bias's shape."""

    shadow = None

    def on_train_batch_start(self, trainer, module, *args):
        if self.shadow is None:
            self.shadow, self.counts = list(copies(module.net).values()), torch.zeros(sharded.WIDTH)
        self.counts += torch.ones(sharded.WIDTH)

    def tensors(self):
        return self.shadow


class Declared(MadeLate):
    counts = None

    def state_dict(self):
        return {"shadow": self.shadow, "counts": self.counts}

    def load_state_dict(self, state):
        self.shadow, self.counts = state["shadow"], state["counts"]


class InTheLastRow(pl.Callback):
    """Counts the steps in a row that only the last rank has, of a copy that its start hook resets."""

    def on_fit_start(self, trainer, module):
        self.table = torch.zeros_like(module.net.first.weight)

    def on_train_batch_end(self, trainer, module, *args):
        if not isinstance(self.table, DTensor):
            self.table[-1] += 1
        elif self.table.device_mesh.get_local_rank() == self.table.device_mesh.size() - 1:
            self.table.to_local()[-1] += 1


class Squares(pl.Callback):
    """Its total is a sum of which each rank has a share."""

    total = None

    def on_train_batch_end(self, trainer, module, *args):
        square = module.net.first.weight.detach().square().sum()
        self.total = square if self.total is None else self.total + square


class OnOneRank(pl.Callback):
    def on_train_batch_end(self, trainer, module, *args):
        if trainer.is_global_zero:
            self.weights = copies(module.net)


class Net(pl.LightningModule):
    """It ends by writing its weights and all the averages to end.pt."""

    def __init__(self):
        super().__init__()
        self.net = sharded.Everything()

    def configure_callbacks(self):
        return [InADict(), InACopy(), MadeLate(), Declared(), InTheLastRow(), Squares()]

    def configure_optimizers(self):
        optimizer = sharded.optimizer_for(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def training_step(self, batch, batch_idx):
        return sharded.loss_of(self.net, batch) * toy.fault(self)

    def test_step(self, batch, batch_idx):
        self.log("test/loss", sharded.loss_of(self.net, batch))

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", sharded.loss_of(self.net, batch))

    def predict_step(self, batch, batch_idx):
        return {"index": batch[3], "y": self.net(batch[0], batch[3])}

    def on_validation_start(self):
        toy.record("sharded", isinstance(self.net.first.weight, DTensor))

    def on_train_end(self):
        callbacks = {type(each).__name__: each for each in self.trainer.callbacks}
        end = {name: flat(each.tensors()) for name, each in callbacks.items() if isinstance(each, Average)}
        end |= {"weights": flat(self.parameters()), "steps": whole(callbacks["InTheLastRow"].table)[-1, 0]}
        total = callbacks["Squares"].total
        end["share"] = total.to_local() if isinstance(total, DTensor) else total
        end |= {"counts": callbacks["Declared"].counts, **self.own_average()}
        if self.global_rank == 0:
            end = {name: tensor.cpu() for name, tensor in end.items()}
            torch.save(end, os.path.join(self.trainer.default_root_dir, "end.pt"))

    def own_average(self):
        return {}


class WithHooks(Net):
    """Keeps one more average where only its hooks find it, and is tested with that."""

    def __init__(self):
        super().__init__()
        shadow = {}
        self.shadow = lambda: shadow

    def on_train_batch_start(self, *args):
        if not self.shadow():
            self.shadow().update(copies(self.net))

    def on_train_batch_end(self, *args):
        follow(self.shadow().values(), self.net)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shadow"] = self.shadow()

    def on_load_checkpoint(self, checkpoint):
        self.shadow().update(checkpoint.pop("shadow"))

    def on_test_start(self):
        for name, parameter in self.net.named_parameters():
            parameter.detach().copy_(self.shadow()[name])

    def own_average(self):
        return {"WithHooks": flat(self.shadow().values())}
