"""Modules whose hyperparameters are not plain data, or whose weights are awkward to export."""

import dataclasses
import enum
import os

import pytorch_lightning as pl
import torch
import toy
from torch import nn
from torch.utils.data import DataLoader


class Base(pl.LightningModule):
    """At each save, it writes what it predicts to predicted-STEP.pt."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 5), nn.Linear(5, 1)

    def hidden(self, x):
        return x.tanh()

    def forward(self, x):
        return self.second(self.hidden(self.first(x.to(self.first.weight.dtype))))

    def training_step(self, batch, batch_idx):
        return toy.mean_loss(self, batch) * toy.fault(self)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", toy.mean_loss(self, batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)

    def on_save_checkpoint(self, checkpoint):
        torch.save(predict(self), f"predicted-{self.global_step}.pt")


def predict(module):
    return module(torch.linspace(-2, 2, 12).view(3, 4)).detach().float()


class ClassArgument(Base):
    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.save_hyperparameters()
        self.activation = activation()

    def hidden(self, x):
        return self.activation(x)


class Scaler:
    def __init__(self):
        self.scale = 1.0

    def __call__(self, x):
        return x * self.scale


class ScalerModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x * self.scale + self.shift


class Normalising(Base):
    """Fits its normaliser in `setup`, and changes a plain hyperparameter in each epoch."""

    def __init__(self, normaliser=None, gain=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.normaliser = normaliser

    def setup(self, stage):
        self.normaliser.scale = torch.tensor(0.25)

    def on_train_epoch_start(self):
        self.hparams.gain *= 0.5

    def hidden(self, x):
        return self.normaliser(x) * self.hparams.gain


class Wrapping(Base):
    def __init__(self, change, net=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = net

    def setup(self, stage):
        if self.hparams.change == "compile":
            self.net = torch.compile(self.net, backend="eager")
        else:
            self.net.append(nn.Linear(1, 1))

    def forward(self, x):
        return self.net(x.double())


class NeedsTrainer(Base):
    def configure_model(self):
        self.third = nn.Linear(1, self.trainer.max_epochs)


class Mode(enum.Enum):
    SOFT = 1
    HARD = 2


@dataclasses.dataclass
class Settings:
    slope: float = 1.0
    token: str = ""


class Anything(Base):
    def __init__(self, value=None):
        super().__init__()
        self.save_hyperparameters()


class Keywords(Base):
    def __init__(self, **options):
        super().__init__()
        self.save_hyperparameters()


class Required(Base):
    def __init__(self, value):
        super().__init__()
        self.save_hyperparameters()


class ConfigArgument(Base):
    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters()

    def hidden(self, x):
        return x * self.hparams.cfg.net.slope

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.cfg.lr, momentum=0.5)


class OneArgument(Base):
    def __init__(self, cfg=None):
        super().__init__()
        self.save_hyperparameters(cfg)
        self.slope = cfg.slope


class Data(pl.LightningDataModule):
    def __init__(self, transform=torch.relu):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(toy.Points(24), batch_size=12)


class WithExtraState(nn.Identity):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Awkward(Base):
    """Has tied and transposed weights, views of one buffer and extra state, and compiles a layer in `setup`."""

    def __init__(self):
        super().__init__()
        self.tied = nn.Linear(4, 5)
        self.tied.weight = self.first.weight
        self.transposed = nn.Parameter(torch.rand(3, 5).t())
        both = torch.arange(6)
        self.register_buffer("low", both[:4])
        self.register_buffer("high", both[2:])
        self.counter = WithExtraState()

    def setup(self, stage):
        self.counter.calls = 7
        self.second = torch.compile(self.second, backend="eager")

    def hidden(self, x):
        return x.tanh() + self.transposed.sum(1) + self.tied.bias


class Language(Base):
    """Holds a Hugging Face model. With $RESIZE, `setup` gives it more tokens."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.parts = nn.ModuleDict({"text": AutoModelForCausalLM.from_pretrained(folder)})
        self.config = self.parts["text"].config

    def setup(self, stage):
        if "RESIZE" in os.environ:
            self.parts["text"].resize_token_embeddings(20, mean_resizing=False)

    def training_step(self, batch, batch_idx):
        tokens = (batch[3][:, None] + torch.arange(4)) % 8
        return self.parts["text"](tokens, labels=tokens).loss


class Frugal(Language):
    """Does not save the weight that it freezes."""

    def __init__(self, folder):
        super().__init__(folder)
        self.parts["text"].transformer.wpe.requires_grad_(False)
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["parts.text.transformer.wpe.weight"]


class Large(Base):
    """Has a weight of 160 MB in one row. An export calls `save_pretrained` last, which records the MB that it added."""

    def __init__(self):
        super().__init__()
        self.before = peak_megabytes()
        self.table = nn.Parameter(torch.empty(1, 40 * 2**20))
        nn.init.uniform_(self.table)

    def on_save_checkpoint(self, checkpoint):
        pass

    def save_pretrained(self, folder):
        toy.record("added", peak_megabytes() - self.before)


def peak_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


class GivenANetwork(Base):
    def __init__(self, net):
        super().__init__()
        self.save_hyperparameters()
        self.net = net

    def on_train_start(self):
        self.net.note = "changed"

    def forward(self, x):
        return self.net(x.to(self.first.weight.dtype), None)


class DropsASmallLayer(Base):
    """Does not save a frozen layer, whose values are drawn after those of a large one."""

    def __init__(self, inverts=False):
        super().__init__()
        self.large = nn.Linear(200, 200).requires_grad_(False)
        self.small = nn.Linear(2, 2).requires_grad_(False)
        if inverts:
            self.register_buffer("inverse", torch.linalg.inv(self.large.weight))

    def on_save_checkpoint(self, checkpoint):
        toy.record("small", checkpoint["state_dict"].pop("small.weight").tolist())

    def save_pretrained(self, folder):
        toy.record("exported", self.small.weight.tolist())
