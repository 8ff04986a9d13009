"""Networks with the habits that plain FSDP2 does not take, and one LightningModule around any of them.

A network maps rows of toy.Points to predictions. `index` lets it treat samples differently, whatever the batch.
"""

import copy
import os
from types import SimpleNamespace

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

try:
    import toy
except ImportError:
    from tests.project import toy

WIDTH = 7


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 5), nn.Linear(5, WIDTH)
        self.gate = nn.Parameter(torch.ones(1))  # fewer rows than ranks

    def forward(self, x, index=None):
        return x + self.gate * self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    block = Block

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 1)
        self.blocks = nn.ModuleList(self.block() for _ in range(3))

    def forward(self, x, index):
        return self.head(self.middle(self.first(x), index))

    def middle(self, x, index):
        for block in self.blocks:
            x = block(x, index)
        return x

    def penalty(self):
        return 0

    def start(self):
        pass

    def after_update(self):
        pass


def only(rows, layer, x):
    """Applies the layer to those samples, and does not call it if there are none."""
    return x + layer(x) * rows[:, None, None] if rows.any() else x


def statistics(net):
    """Numbers that DTensor by itself gets wrong, on one version of torch or another."""
    weight = net.first.weight.detach()
    total = weight.sum()
    numbers = [weight.norm() + 1, weight.norm(dim=0).sum(), weight.mean() - weight.max(), sum([total, total])]
    numbers += [(weight / (total + 0.1)).max(), nn.functional.mse_loss(weight, weight.square())]
    return [number.item() for number in numbers]


class Everything(Stack):
    """Frozen, tied, scalar and unused parameters, and one that only some steps use."""

    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)
        self.blocks[1].up.requires_grad_(False)
        self.blocks[2].down.weight = self.blocks[1].down.weight
        self.blocks[2].scale = nn.Parameter(torch.tensor(0.9))
        self.temperature = nn.Parameter(torch.tensor(1.1))
        self.never, self.rare = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.unused_scalar = nn.Parameter(torch.tensor(2.0))

    def middle(self, x, index):
        return only(index % 20 == 0, self.rare, super().middle(x, index)) * self.temperature * self.blocks[2].scale

    def after_update(self):
        with torch.no_grad():
            self.temperature.clamp_(max=1.12)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))

    def forward(self, x, index):
        for number, expert in enumerate(self.experts):
            x = only(index % len(self.experts) == number, expert, x)
        return x.tanh()


class Experts(Stack):
    """The ranks use different experts, all of one size."""

    block = Mixture


class SkippedBlocks(Stack):
    def middle(self, x, index):
        for number, block in enumerate(self.blocks):
            x = only(index % 7 == number, block, x)
        return x


class DroppedLayers(Stack):
    """Takes one of many layers at random, so a padding batch takes one that the step's samples have not."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(12))

    def middle(self, x, index):
        return self.blocks[torch.randint(12, ()) if self.training else 0](x)


class Reused(Stack):
    def middle(self, x, index):
        return self.blocks[1](super().middle(x, index)) + self.blocks[0](x.detach())


class Penalty(Stack):
    def penalty(self):
        return 0.01 * sum(parameter.square().sum() for parameter in self.parameters())


class ReachesIn(Stack):
    """Uses the blocks by other ways than a call."""

    def middle(self, x, index):
        x = self.blocks[0].forward(x)
        x = only(index % 5 == 0, self.blocks[1].norm, self.blocks[1](x))
        return self.blocks[2].up(x) @ self.blocks[2].down.weight.T


class Checkpointed(Stack):
    def middle(self, x, index):
        x = checkpoint(self.blocks[0], x, use_reentrant=False)
        x = checkpoint(self.blocks[1], x, use_reentrant=True)
        return checkpoint(
            lambda x: self.blocks[1](self.blocks[2](x)) @ self.first.weight @ self.first.weight.T,
            x,
            use_reentrant=False,
        )


class Recomputing(Block):
    def forward(self, x, index=None):
        return checkpoint(super().forward, x, use_reentrant=False)


class CheckpointedInside(Stack):
    block = Recomputing


class Forces(Stack):
    """Predicts a gradient, so the loss needs a second derivative."""

    def forward(self, x, index):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            (force,) = torch.autograd.grad(super().forward(x, index).sum(), x, create_graph=self.training)
        return force[..., :1] + super().forward(x.detach(), index)


class Masking(Block):
    def forward(self, x, index=None):
        self.up.weight.data *= torch.ones_like(self.up.weight).tril()
        self.down.weight.data = self.down.weight.data.clamp(-0.3, 0.3)
        return super().forward(x)


class ChangedInForward(Stack):
    block = Masking


class Auxiliary(Block):
    def forward(self, x, index=None):
        output = self.down(self.up(x))  # a view, for a batch of sequences
        self.aside = self.up(self.norm(x)).square().mean(-1, keepdim=True) * self.gate
        return output


class InPlaceAndAside(Stack):
    block = Auxiliary

    def middle(self, x, index):
        total = 0
        for block in self.blocks:
            x = block(x).relu_()
            total = total + vars(block).pop("aside")
        return x + total


class Boxing(Block):
    def forward(self, box, index=None):
        return SimpleNamespace(x=super().forward(box.x))


class Boxed(Stack):
    block = Boxing

    def middle(self, x, index):
        return super().middle(SimpleNamespace(x=x), index).x


class Teacher(Stack):
    """Follows the student as MoCo's does, by setting `.data`."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.blocks).requires_grad_(False)

    def middle(self, x, index):
        return super().middle(x, index) + self.teacher[0](x)

    def after_update(self):
        for slow, fast in zip(self.teacher.parameters(), self.blocks.parameters(), strict=True):
            slow.data = slow.data * 0.5 + fast.data * 0.5


class Anchored(Stack):
    """Its penalty needs copies of the weights, which a hook makes."""

    def start(self):
        self.anchors = {name: parameter.detach() * 0.5 for name, parameter in self.named_parameters()}
        self.head.register_buffer("anchor", self.head.weight.detach().clone(), persistent=False)
        self.twins = [copy.deepcopy(self.blocks[0]).requires_grad_(False)]

    def middle(self, x, index):
        return only(index % 5 == 0, self.twins[0], super().middle(x, index))

    def penalty(self):
        distances = [(parameter - self.anchors[name]).square().sum() for name, parameter in self.named_parameters()]
        return 0.01 * sum(distances) + (self.head.weight * self.head.anchor).sum()


class FewRows(Stack):
    """Has a large parameter of which some ranks get no row."""

    def __init__(self):
        super().__init__()
        self.blocks[1].table = nn.Parameter(torch.randn(2, 2**19))

    def penalty(self):
        return self.blocks[1].table.square().mean()


class Noting(Block):
    def forward(self, x, index=None):
        self.was_compiled = getattr(self, "was_compiled", False) or torch.compiler.is_compiling()
        return super().forward(x)


class NotesCompiling(Penalty):
    block = Noting

    def after_update(self):
        if "RANK" in os.environ:
            toy.record("compiled", [block.was_compiled for block in self.blocks])


class TorchLayers(Stack):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(WIDTH, 8, batch_first=True)
        layer = nn.TransformerEncoderLayer(8, 2, 6, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.back = nn.utils.parametrizations.weight_norm(nn.Linear(8, WIDTH))

    def middle(self, x, index):
        return self.back(self.encoder(self.rnn(super().middle(x, index))[0]))


class Momentum(Stack):
    """Updates its teacher by setting `.data` just before it calls it, as MoCo does."""

    def __init__(self):
        super().__init__()
        self.teacher = Stack().requires_grad_(False)
        students = [self.first, self.head, self.blocks]
        fast = [parameter for student in students for parameter in student.parameters()]
        self.pairs = list(zip(self.teacher.parameters(), fast, strict=True))

    def forward(self, x, index):
        for slow, fast in self.pairs * self.training:
            slow.data = slow.data * 0.5 + fast.data * 0.5
        return super().forward(x, index) + self.teacher(x, index)


class Appending(Block):
    def forward(self, state, losses):
        state["x"] = super().forward(state["x"])
        losses.append(state["x"].square().mean(-1, keepdim=True))
        return state


class SharedArguments(Stack):
    """Its blocks write into the dict and the list that they are given."""

    block = Appending

    def middle(self, x, index):
        state, losses = {"x": x}, []
        for block in self.blocks:
            block(state, losses)
        return state["x"] + sum(losses)


class Marked(Penalty):
    """Has attributes and gradient hooks on its parameters, and freezes some in its forward pass."""

    def __init__(self):
        super().__init__()
        self.updates = 0
        for parameter in self.parameters():
            parameter.factor = 0.5
        self.first.weight.register_hook(torch.tril)
        self.blocks[2].register_forward_hook(lambda block, x, y: y * getattr(block.gate, "factor", 1))
        self.blocks[2].up.register_forward_hook(lambda layer, x, y: y * getattr(layer.weight, "factor", 1))

    def start(self):
        self.blocks[1].up.weight.register_hook(torch.triu)
        self.blocks[1].gate.register_hook(torch.neg)

    def middle(self, x, index):
        if self.training and self.updates in (1, 3):
            self.head.requires_grad_(self.updates == 3)
        return super().middle(x, index)

    def after_update(self):
        self.updates += 1


class EditedInHook(Stack):
    @torch.no_grad()
    def after_update(self):
        up, down = self.blocks[0].up.weight, self.blocks[0].down.weight
        up[0] = 0
        up[[1, 4]] *= 0.9
        up[up > 0.3] = 0.3
        first, last = down[:2], down[-1]
        first.data.mul_(0.9)
        last[1:].zero_()
        down.chunk(2)[1].add_(0.01)
        self.first.weight.fill_diagonal_(0.1)
        self.first.weight.view(-1)[-2:] = up.flatten()[-2:]
        self.blocks[1].norm.load_state_dict({"weight": torch.arange(7.0) / 4, "bias": torch.ones(7)})
        torch.manual_seed(0)
        self.blocks[2].up.reset_parameters()
        self.blocks[2].down.weight.add_(torch.randn_like(self.blocks[2].down.weight), alpha=0.01)


class BackwardInHook(Stack):
    """Reads the gradients of a backward pass of its own, as for Fisher information."""

    def after_update(self):
        self.zero_grad()
        self(torch.ones(1, 1, 4, dtype=torch.float64), None).sum().backward()
        with torch.no_grad():
            for parameter in self.parameters():
                if parameter.grad is not None:
                    parameter -= 0.01 * parameter.grad


class Adversarial(Stack):
    """Runs a backward pass of its own in the step, for the gradient of its input."""

    def forward(self, x, index):
        if self.training:
            x = x.clone().requires_grad_()
            super().forward(x, index).sum().backward()
            x = x.detach() + 0.1 * x.grad
        return super().forward(x, index)


def loss_of(net, batch):
    x, y, mask, index = batch
    return ((net(x, index) - y).square()[..., 0] * mask).sum() / mask.sum() + net.penalty()


def optimizer_for(parameters, kind="AdamW"):
    if kind == "AdamW":  # The larger eps keeps it from magnifying a gradient that is only rounding.
        return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1, eps=1e-4)
    return getattr(torch.optim, kind)(parameters, lr=0.01)


def is_skipped(index):
    return index % 3 == 0


class Net(pl.LightningModule):
    """With `skips`, a microbatch of one sample may have no loss."""

    def __init__(self, network="Everything", tokens=False, optimizer="AdamW", skips=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = globals()[network]()

    def training_step(self, batch, batch_idx):
        if self.hparams.skips and is_skipped(batch[3]).all():
            return None
        loss, count = loss_of(self.net, batch) * toy.fault(self), batch[2].sum()
        self.log("train/loss", loss, batch_size=count)
        return {"loss": loss, "weight": count} if self.hparams.tokens else loss

    def on_train_start(self):
        self.net.start()

    def on_train_batch_end(self, *args):
        self.net.after_update()

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", loss_of(self.net, batch), batch_size=batch[2].sum())

    def test_step(self, batch, batch_idx):
        self.log("test/loss", loss_of(self.net, batch), batch_size=batch[2].sum())

    def predict_step(self, batch, batch_idx):
        return {"index": batch[3], "y": self.net(batch[0], batch[3])}

    def configure_optimizers(self):
        return optimizer_for(self.parameters(), self.hparams.optimizer)

    def on_train_end(self):
        """Keeps the weights in a file of the test's own, and how much of them this rank holds."""
        state = self.net.state_dict()
        toy.record("held", sum(getattr(each, "to_local", lambda e=each: e)().numel() for each in state.values()))
        whole = {name: getattr(each, "full_tensor", lambda e=each: e)() for name, each in state.items()}
        if self.global_rank == 0:
            torch.save(whole, os.path.join(self.trainer.default_root_dir, "whole.pt"))


class Manual(Net):
    def __init__(self, network="Everything"):
        super().__init__(network)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = loss_of(self.net, batch)
        self.zero_grad()
        self.manual_backward(loss)
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        self.optimizers().step()
        self.log("train/loss", loss)


class RawUpdate(Manual):
    """Has the optimizer's own `step` called, as a wrapper such as SAM does."""

    def configure_optimizers(self):
        self.inner = super().configure_optimizers()
        return torch.optim.SGD(self.parameters(), lr=0)

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.inner.step()
