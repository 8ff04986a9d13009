"""Small modules, each with one habit of real projects. Stock Lightning trains them all."""

import collections
import copy
import dataclasses
import itertools
import json
import os
import signal
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Sampler, Subset
from torchmetrics import MaxMetric
from torchmetrics.aggregation import RunningMean


def fixed(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


X = fixed(64, 4, seed=1)
Y = X.sum(1, keepdim=True) + X[:, :1] ** 2


class Rows(Dataset):
    def __init__(self, n=24):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return X[index], Y[index]


class Plain(pl.LightningModule):
    """Each rank ends by writing its state to $HABIT_OUT.RANK.json. $HABIT_STOP is a step in which to get SIGTERM."""

    trainer_arguments = {"max_epochs": 2}

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 5), nn.Linear(5, 1)
        self.fix_weights()

    def fix_weights(self):
        for seed, parameter in enumerate(self.double().parameters()):
            parameter.data.copy_(0.3 * fixed(*parameter.shape or (1,), seed=seed).view_as(parameter))

    def forward(self, x):
        return self.second(self.first(x).tanh())

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        if os.environ.get("HABIT_STOP") == str(self.global_step + 1):
            os.kill(os.getpid(), signal.SIGTERM)
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)

    def train_dataloader(self):
        return DataLoader(Rows(), batch_size=8)

    def teardown(self, stage):
        if stage == "fit":
            whole = [getattr(each, "full_tensor", each.detach)() for each in self.state_dict().values()]
            values = torch.cat([value.flatten().double() for value in whole]).tolist()
            scores = [float(value) for name, value in sorted(self.trainer.callback_metrics.items()) if "val/" in name]
            state = {"step": self.global_step, "values": values, "scores": scores}
            Path(f"{os.environ['HABIT_OUT']}.{self.global_rank}.json").write_text(json.dumps(state))


# Steps


class Polyak(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        loss, parameters = closure(), self.param_groups[0]["params"]
        size = 0.3 * loss.item() / sum(each.grad.square().sum() for each in parameters).item()
        for each in parameters:
            each.data -= size * each.grad
        return loss


class SteersByLoss(Plain):
    def configure_optimizers(self):
        return Polyak(self.parameters())


class SteersByHand(SteersByLoss):
    """With manual optimization."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        self.optimizers().step(closure=closure)


class SteersInItsHook(Plain):
    """Calls the closure itself, and has an ordinary optimizer."""

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + float(optimizer_closure()))
        optimizer.step()


class SecondOrder(Plain):
    def training_step(self, batch, batch_idx):
        self.log("val/step", loss := self.loss(batch))  # under that name, teardown writes it
        return loss

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.5, max_iter=3)


class SumsInEpochHook(Plain):
    def on_train_epoch_end(self):
        for value in 2.0, 5.0:
            self.log("val/sum", value, reduce_fx="sum")
            self.log("val/max", -value, reduce_fx="max")
            self.log("val/mean", value)


# Resuming


class Averaged(Plain):
    def configure_callbacks(self):
        return [EMAWeightAveraging(decay=0.8)]

    def on_train_epoch_start(self):
        pass


class BestSoFar(Plain):
    trainer_arguments = {"max_epochs": 3}

    def __init__(self):
        super().__init__()
        self.best = MaxMetric()

    def val_dataloader(self):
        return DataLoader(Rows(4), batch_size=4)

    def validation_step(self, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        self.best.update(-5.0 * (self.current_epoch + 1))
        self.log("val/best", self.best.compute())


class Curriculum(Plain):
    trainer_arguments = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 2}

    def train_dataloader(self):
        return DataLoader(Rows(8 * (1 + self.current_epoch)), batch_size=8)


class Mining(Plain):
    """Each loader holds the samples that the weights of its time get most wrong, and some at random."""

    trainer_arguments = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 2}
    builds = 0

    def train_dataloader(self):
        self.builds += 1
        hardest = (self(X) - Y).abs().flatten().argsort()[-8 * self.builds :].tolist()
        return DataLoader(Subset(Rows(64), hardest + torch.randperm(64)[:8].tolist()), batch_size=8)


class Rotating(Sampler):
    """Counts its own epochs."""

    turns = 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.turns += 5
        return iter(torch.arange(24).roll(self.turns).tolist())


class StatefulSampler(Plain):
    trainer_arguments = {"max_epochs": 3}

    def train_dataloader(self):
        return DataLoader(Rows(), batch_size=8, sampler=Rotating())


class GrowingData(Plain):
    trainer_arguments = {"max_epochs": 3}

    def train_dataloader(self):
        return DataLoader(Rows(16), batch_size=8)

    def on_train_epoch_end(self):
        self.trainer.train_dataloader.dataset.n += 8


class Shadow(pl.Callback):
    """Puts its own average in the checkpoint's place, and has no hook to load it."""

    def on_train_start(self, trainer, module):
        self.average = {name: value.clone() for name, value in module.state_dict().items()}

    def on_train_batch_end(self, trainer, module, *args):
        for name, value in module.state_dict().items():
            self.average[name].data.lerp_(value, 0.3)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["state_dict"] = {f"ema.{name}": value.half() for name, value in self.average.items()}
        del checkpoint["optimizer_states"]

    def on_train_end(self, trainer, module):
        module.load_state_dict(self.average)


class Rewritten(Plain):
    def configure_callbacks(self):
        return [Shadow()]


class TwoModes(torch.optim.SGD):
    """Like a schedule-free optimizer, it holds other weights for evaluation, and the way back is rounded."""

    training = False

    def switch(self, training):
        if training != self.training:
            for parameter in self.param_groups[0]["params"]:
                parameter.data *= 1.1 if training else 1 / 1.1
        self.training = training

    def step(self, closure):
        assert self.training
        return super().step(closure)


class Modal(Plain):
    def configure_optimizers(self):
        return TwoModes(self.parameters(), lr=0.05, momentum=0.5)

    def on_train_epoch_start(self):
        self.trainer.optimizers[0].switch(True)

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].switch(False)

    def on_save_checkpoint(self, checkpoint):
        self.trainer.optimizers[0].switch(False)


class Wrapper(torch.optim.Optimizer):
    """Like SAM, it shares its groups with an inner optimizer, whose state its own state dict lacks."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.Adam(self.param_groups, lr=0.05)
        self.param_groups = self.inner.param_groups

    def step(self, closure):
        return self.inner.step(closure)


class Wrapped(Plain):
    def configure_optimizers(self):
        optimizer = Wrapper(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]


class Staged(Plain):
    """Its start hooks add a group to the optimizer and replace the loss, each in one epoch only."""

    trainer_arguments = {"max_epochs": 4}

    def __init__(self):
        super().__init__()
        self.criterion = nn.MSELoss()

    def configure_optimizers(self):
        return torch.optim.SGD(self.second.parameters(), lr=0.05, momentum=0.5)

    def on_train_start(self):
        self.anchor, self.first_rate = self.second.weight.detach().clone(), self.optimizers().param_groups[0]["lr"]

    def on_train_epoch_start(self):
        self.optimizers().param_groups[0]["lr"] = self.first_rate / (1 + self.current_epoch)
        if self.current_epoch == 1:
            self.criterion = nn.L1Loss()
        if self.current_epoch == 2:
            self.optimizers().add_param_group({"params": self.first.parameters(), "lr": 0.01})

    def on_before_zero_grad(self, optimizer):
        self.zero_grad()

    def loss(self, batch):
        return self.criterion(self(batch[0]), batch[1]) + (self.second.weight - self.anchor).square().sum()


class Swa(Plain):
    trainer_arguments = {"max_epochs": 4}

    def configure_callbacks(self):
        return [pl.callbacks.StochasticWeightAveraging(swa_lrs=0.02, swa_epoch_start=2, annealing_epochs=2)]


class Pruned(Plain):
    trainer_arguments = {"max_epochs": 3}

    def configure_callbacks(self):
        return [
            pl.callbacks.ModelPruning(
                "l1_unstructured", parameter_names=["weight"], amount=0.2, use_lottery_ticket_hypothesis=False
            )
        ]


class AccumulatesByHand(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class OpensLazily(Plain):
    """A flag says that an object has been made, which no checkpoint can hold."""

    is_open = False

    def on_train_batch_start(self, *args):
        if not self.is_open:
            self.is_open, self.file = True, open(os.devnull, "w")  # noqa: SIM115
        self.file.write("step")


class HasDeadline(Plain):
    def on_train_start(self):
        self.deadline = time.time() + float(os.environ["SECONDS_LEFT"])

    def on_train_batch_end(self, *args):
        self.trainer.should_stop = self.global_step > 2 and time.time() > self.deadline


class AveragesThroughAList(pl.Callback):
    """Its list holds the very tensors of its copy of the model."""

    def on_fit_start(self, trainer, module):
        self.copy = copy.deepcopy(module.second).requires_grad_(False)
        self.tensors = list(self.copy.state_dict().values())

    def on_train_batch_end(self, trainer, module, *args):
        for average, live in zip(self.tensors, module.second.state_dict().values(), strict=True):
            average.lerp_(live, 0.3)

    def on_train_end(self, trainer, module):
        module.second.load_state_dict(self.copy.state_dict())


class Aliased(Plain):
    def configure_callbacks(self):
        return [AveragesThroughAList()]


class SwapsAtTheEnd(Plain):
    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.second).requires_grad_(False)

    def on_train_batch_end(self, *args):
        self.average.weight.lerp_(self.second.weight.detach(), 0.3)

    def on_train_end(self):
        self.average.weight.data, self.second.weight.data = self.second.weight.data, self.average.weight.data
        self.average.weight.mul_(2)


@dataclasses.dataclass(slots=True)
class Level:
    value: float = 1.0


class OddContainers(Plain):
    """Scales its loss by state in slots, in a dict with a factory, in a windowed metric and beside a text."""

    def __init__(self):
        super().__init__()
        self.level, self.levels, self.window = Level(), collections.defaultdict(lambda: 1.0), RunningMean(window=3)

    def on_train_start(self):
        self.origin = {"name": "first", "norm": self.first.weight.norm().item()}

    def loss(self, batch):
        loss = super().loss(batch)
        self.level.value += 0.1
        self.levels[self.global_step % 4] += 0.2
        self.window.update(loss.detach())
        return loss / (self.level.value + sum(self.levels.values()) + self.window.compute() + self.origin["norm"])


class ReachesOut(Plain):
    """Its hooks register a forward hook and set the Trainer's clipping."""

    trainer_arguments = {"max_epochs": 3}

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.first.register_forward_hook(lambda layer, inputs, output: output / 2)

    def on_train_epoch_end(self):
        self.trainer.gradient_clip_val = 0.1


class SavesItsAdapter(Plain):
    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)

    def state_dict(self, *args, **kwargs):
        return {name: value for name, value in super().state_dict(*args, **kwargs).items() if "first" not in name}

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state, strict=False)


class Adversarial(Plain):
    """Each backward pass leaves gradients for the other optimizer, and a flag ends its warm-up."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.warm = False, False

    def configure_optimizers(self):
        return [torch.optim.Adam(layer.parameters(), lr=0.05) for layer in (self.first, self.second)]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.manual_backward(super().training_step(batch, batch_idx) * (1 if self.warm else 0.1))
            optimizer.step()
            optimizer.zero_grad()
        self.warm = True


class ShardedOptimizer(Plain):
    def configure_optimizers(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.05)


class Tabled(Plain):
    def on_train_start(self):
        self.rates = torch.linspace(0.05, 0.01, self.trainer.estimated_stepping_batches)

    def on_train_batch_start(self, *args):
        self.optimizers().param_groups[0]["lr"] = self.rates[self.global_step].item()


class KeepsAPath(Plain):
    path = None

    def on_train_batch_end(self, *args):
        self.path = self.path or os.path.join(self.trainer.default_root_dir, "step.txt")
        Path(self.path).write_text(str(self.global_step))


class BeyondSaving(Plain):
    """Draws from a second loader, and reorders a table that is past the limits."""

    def __init__(self):
        super().__init__()
        self.table = list(range(100_001))

    def on_train_start(self):
        self.unlabelled = itertools.cycle(DataLoader(Rows(64), batch_size=8))

    def on_train_batch_end(self, *args):
        self.table.append(self.table.pop(0))


# Replicas


class DriftsFrom(Plain):
    """From step $DRIFT_FROM on, rank 1 shrinks one of its parameters."""

    def on_train_batch_end(self, *args):
        if self.global_rank == 1 and self.global_step >= int(os.environ.get("DRIFT_FROM", 1)):
            self.second.bias.data *= 1 - 1e-12


class OwnHead(Plain):
    """Each rank is meant to have its own last layer."""

    def __init__(self):
        super().__init__()
        names = ["second.weight", "second.bias"]
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, names)
