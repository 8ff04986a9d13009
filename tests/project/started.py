"""Modules that build their layers in every way that users do, and callbacks that copy their weights."""

import copy
import os
import pickle
import resource
import warnings

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

WIDTH = 400  # at which the layers are paged out several times over
KEPT = []


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu().clone()


def save(module, name, tensors):
    module.trainer.strategy.barrier()
    tensors = {key: whole(tensor) for key, tensor in tensors.items()}
    torch.save(tensors, f"{module.folder}/{name}.{module.global_rank}.pt")


def loss_of(net, batch):
    x, y, *_ = batch
    return (net(x) - y).square().mean()


def stack(width, depth):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(nn.Linear(4, width), *blocks, nn.Linear(width, 1))


def classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Linear(32, 10))


class Base(pl.LightningModule):
    folder = "."

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return loss_of(self, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", loss_of(self, batch))

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.05)


class Habits(Base):
    """Saves what each rank starts from."""

    def __init__(self, block="block.pt"):
        super().__init__()
        self.net = stack(WIDTH, 6)
        self.net.apply(lambda layer: isinstance(layer, nn.Linear) and nn.init.normal_(layer.weight, std=0.02))
        nn.init.trunc_normal_(self.net[1][0].weight, std=0.02, a=-0.03, b=0.03)
        nn.init.orthogonal_(self.net[2][0].weight)
        self.net[3][0].weight = self.net[4][0].weight
        self.net[5].load_state_dict(torch.load(block))
        self.rates = torch.linspace(0, 0.1, 3).tolist()
        features = self.net[:-1](torch.randn(2, 4))
        self.probe = nn.LazyLinear(300)
        self.probe(features)
        self.teacher = copy.deepcopy(self.net).requires_grad_(False).double()
        self.net[6][0].weight.data.numpy()[7] = 0.25
        self.net[1][0].weight.data = self.net[1][0].weight.data * 0.5
        self.memory = nn.GRU(200, 200)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.normed = nn.utils.weight_norm(nn.Linear(200, 200))
        self.normed.weight_v.data.normal_()
        self.scale = nn.Parameter(torch.rand(()))
        self.register_buffer("noise", torch.randn(WIDTH), persistent=False)
        self.register_buffer("means", self.net[2][0].weight.detach().mean(1))
        self.features = features * 2  # with its graph
        self.norm = self.net[1][0].weight.norm().item()

    def setup(self, stage):
        self.late = nn.Linear(WIDTH, WIDTH)
        self.split = torch.utils.data.random_split(range(40), [30, 10])[1].indices

    def configure_model(self):
        self.last = nn.Linear(WIDTH, WIDTH, dtype=torch.float32)
        self.last.weight.data.copy_(self.teacher[2][0].weight.T)

    def everything(self):
        others = {name: torch.as_tensor(getattr(self, name)) for name in ("rates", "features", "norm", "split")}
        return dict(self.named_parameters()) | dict(self.named_buffers()) | others

    def on_fit_start(self):
        save(self, "start", self.everything())


class Unseeded(Base):
    """Some of its values differ from rank to rank, so those of rank 0 count."""

    def __init__(self):
        super().__init__()
        self.net = stack(WIDTH, 2)
        generator = np.random.default_rng(int(os.environ["RANK"]))
        self.net[1][0].weight.data.copy_(torch.from_numpy(generator.normal(0, 0.02, (WIDTH, WIDTH))))
        self.register_buffer("flags", torch.from_numpy(generator.random((9, 5)) > 0.5).T)

    def on_fit_start(self):
        save(self, "start", self.state_dict())


class Flawed(Base):
    def __init__(self, flaw):
        super().__init__()
        self.net = stack(8, 2)
        first, second = self.net[1][0], self.net[2][0]
        if flaw == "hook":
            first.weight.register_post_accumulate_grad_hook(print)
        if flaw == "view":
            self.transposed = first.weight.T
        if flaw == "alias":
            second.weight.data = first.weight.data
        if flaw == "meta":
            self.net.to("meta")
        if flaw == "global":
            KEPT.append(first.weight)
        if flaw == "copy" and os.environ["RANK"] == "0":
            self.copies = [copy.deepcopy(self.net)]

    def training_step(self, batch, batch_idx):
        return loss_of(self, batch) + sum(weight.norm() for weight in KEPT)


def megabytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


class Large(Base):
    """Has 4 MB in each block. With `cap`, its rank may take only that many MB more."""

    def __init__(self, depth, cap=None, loads=False):
        super().__init__()
        if cap:
            limit = int(megabytes("VmData") + cap) * 2**20
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # which resets the peak
        self.before = megabytes("VmRSS")
        self.net = stack(1024, depth)
        if loads:
            self.net.load_state_dict(torch.load("large.pt"))

    def configure_optimizers(self):
        with open(f"peak.{self.global_rank}", "w") as file:
            file.write(str(megabytes("VmHWM") - self.before))
        return torch.optim.AdamW(self.parameters())


class InBuffers(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.register_buffer("updates", torch.zeros((), dtype=torch.float64))
        for number, parameter in enumerate(net.parameters()):
            self.register_buffer(f"average{number}", parameter.clone().detach().data)

    @torch.no_grad()
    def forward(self, net):
        self.updates += 1
        for average, parameter in zip(list(self.buffers())[1:], net.parameters(), strict=True):
            average.sub_((average - parameter) / (1 + self.updates))


class Small(Base):
    def __init__(self, anchored=False):
        super().__init__()
        self.net = stack(6, 3).double()
        self.net[2][0].weight = self.net[1][0].weight
        self.scale = nn.Parameter(torch.tensor(0.9, dtype=torch.float64))
        self.register_buffer("shift", torch.rand(1, dtype=torch.float64))
        self.anchors = [parameter.detach().clone() for parameter in self.parameters()] if anchored else []
        self.shadow = {name: each.data.clone() for name, each in self.named_parameters()} if anchored else {}
        self.in_buffers = InBuffers(self.net)
        # References that are taken before the parameters are sharded:
        self.undecayed = {id(self.scale), id(self.net[0].bias)}
        self.trained = tuple(self.parameters())
        last = self.net[-1].weight
        self.penalty = lambda: last.abs().sum() / 10

    def configure_optimizers(self):
        groups = [{"params": [each], "weight_decay": 0.1 * (id(each) not in self.undecayed)} for each in self.trained]
        return torch.optim.SGD(groups, lr=0.05)

    def forward(self, x):
        return self.net(x) * self.scale + self.shift

    def training_step(self, batch, batch_idx):
        pairs = zip(self.parameters(), self.anchors, strict=False)
        distance = sum((parameter - anchor).square().sum() for parameter, anchor in pairs)
        return loss_of(self, batch) + distance + self.penalty()

    def on_train_batch_end(self, *args):
        self.in_buffers(self.net)
        for name, shadow in self.shadow.items():
            shadow.lerp_(self.get_parameter(name).detach(), 0.2)

    def on_fit_end(self):
        tensors = self.state_dict() | {f"shadow.{name}": each for name, each in self.shadow.items()}
        for number, callback in enumerate(each for each in self.trainer.callbacks if hasattr(each, "results")):
            tensors |= {f"{number}.{name}": each for name, each in callback.results().items()}
        save(self, "end", tensors)


class Averaged(pl.Callback):
    """Keeps torch's AveragedModel, and calls it."""

    def setup(self, trainer, module, stage):
        self.average = AveragedModel(module.net, device=module.device, multi_avg_fn=get_ema_multi_avg_fn(0.8))

    def on_train_batch_end(self, trainer, module, *args):
        self.average.update_parameters(module.net)

    def on_train_end(self, trainer, module):
        with torch.no_grad():
            self.output = self.average(torch.ones(2, 4, dtype=torch.float64, device=module.device))

    def results(self):
        return self.average.state_dict() | {"output": self.output}


class Shadows(pl.Callback):
    """Keeps a copy of the state dict, in which tied weights stay tied, and sums that begin at zero."""

    def setup(self, trainer, module, stage):
        self.state = copy.deepcopy(module.state_dict())
        self.sums = [parameter.detach().to(module.device) * 0 for parameter in module.parameters()]
        self.zeros = [torch.zeros_like(parameter, device=module.device) for parameter in module.parameters()]
        self.own = nn.Linear(6, 6)  # which is no copy

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *args):
        for name, value in module.state_dict().items():
            self.state[name].mul_(0.7).add_(value.to(self.state[name].device), alpha=0.3)
        for total, zeros, parameter in zip(self.sums, self.zeros, module.parameters(), strict=True):
            total += parameter + zeros

    def results(self):
        assert type(self.own.weight) is nn.Parameter
        return self.state | {f"sum {number}": total for number, total in enumerate(self.sums)}


class Unpickled(Averaged):
    """Its copy has come through a pickle, as one does that is given to trainer_app.run."""

    def setup(self, trainer, module, stage):
        self.average = pickle.loads(pickle.dumps(AveragedModel(module.net)))
