"""What hooks and callbacks do with a sharded model, and modules that cannot be sharded."""

import copy

import pytorch_lightning as pl
import sharded
import torch
import toy
from pytorch_lightning.utilities import grad_norm
from torch import nn

PROBE = torch.ones(1, 1, 4, dtype=torch.float64), torch.zeros(1)


class Curious(sharded.Net):
    """Looks at the model in the ways that people do, some on rank 0 alone."""

    def on_fit_start(self):
        self.first = [copy.deepcopy(self.net)]
        with torch.inference_mode():
            self.net(*PROBE)

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", grad_norm(self, 2)["grad_2.0_norm_total"])
        self.log("by_hand", sum(p.grad.norm().item() ** 2 for p in self.parameters() if p.grad is not None) ** 0.5)
        self.log("largest", max(float(parameter.abs().max()) for parameter in self.parameters()))
        self.log("weight", self.net.first.weight.norm())
        if self.global_step == 0:
            toy.record("statistics", sharded.statistics(self.net))

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        if self.trainer.is_global_zero:
            self.net(*PROBE)
            self.net.first.weight.detach().cpu().numpy()
        self.trainer.strategy.barrier()

    def teardown(self, stage):
        if self.trainer.is_global_zero:
            torch.save(self.net.state_dict(), "by_hand.pt")
            toy.record(
                "probe", [self.net(*PROBE).item(), self.first[0](*PROBE).item(), type(self.net.blocks[0]).__name__]
            )


class Swapping(sharded.Net):
    """Validates on zeros, which it puts in and takes out again by setting `.data`."""

    def on_validation_start(self):
        self.held = [parameter.data for parameter in self.parameters()]
        for parameter in self.parameters():
            parameter.data = torch.zeros_like(parameter.data)

    def on_validation_end(self):
        for parameter, values in zip(self.parameters(), vars(self).pop("held"), strict=True):
            parameter.data = values


class Thawing(sharded.Net):
    def on_train_epoch_start(self):
        self.net.blocks[0].requires_grad_(self.current_epoch == 1)
        self.net.head.requires_grad_(self.current_epoch == 0)
        self.net.temperature.requires_grad_(self.current_epoch == 1)


class Watching(sharded.Net):
    """Records the most elements of whole weights that any block has seen at once."""

    def on_train_start(self):
        self.most = 0
        for block in self.net.blocks:
            block.up.register_forward_hook(self.count)
            block.up.register_full_backward_hook(self.count)

    def count(self, layer, *_):
        whole = [each for each in self.net.blocks.parameters() if type(each) is nn.Parameter]
        self.most = max(self.most, sum(each.numel() for each in whole))
        self.dtypes = [str(layer.weight.dtype), str(layer.bias.dtype)]

    def on_train_end(self):
        super().on_train_end()
        toy.record("seen", [self.most, self.dtypes])


class Limited(sharded.Net):
    """Runs out of memory in the middle of the network, on rank 1, with more than two samples."""

    def on_fit_start(self):
        self.net.blocks[1].down.register_forward_pre_hook(self.check)

    def check(self, layer, inputs):
        if self.training and self.global_rank == 1 and len(inputs[0]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class Flawed(sharded.Net):
    def __init__(self, network, flaw):
        super().__init__(network)
        self.flaw = flaw
        if flaw == "lazy":
            self.extra = nn.LazyLinear(2)
        if flaw in ("sparse", "max_norm"):
            self.extra = nn.Embedding(3, 2, **{flaw: 1})
        if flaw == "script":
            self.extra = torch.jit.trace(nn.Linear(2, 2), torch.ones(2))
        if flaw == "ignored":
            self._ddp_params_and_buffers_to_ignore = ["net.head.bias"]
        if flaw == "in_place":
            self.net.blocks[1].norm = nn.ReLU(inplace=True)
        if flaw == "inside":
            self.net.blocks[2].down.register_forward_hook(lambda layer, x, y: vars(self).update(inside=y))
        if flaw == "own_weights":
            self.net.blocks[1].up.register_forward_pre_hook(self.change_by_rank)

    def change_by_rank(self, layer, inputs):
        layer.bias.data += inputs[0].mean()

    def configure_callbacks(self):
        return [pl.callbacks.ModelPruning("l1_unstructured")] if self.flaw == "pruning" else []

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.flaw == "outsider":
            optimizer.add_param_group({"params": [torch.zeros(3, requires_grad=True)]})
        return optimizer

    def on_train_start(self):
        if self.flaw == "new_head":
            self.net.head = nn.Linear(sharded.WIDTH, 1).double()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.flaw == "meta":
            torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
        return vars(self).pop("inside").square().mean() if self.flaw == "inside" else loss

    def on_after_backward(self):
        if self.flaw == "mask":
            self.net.first.weight.grad.mul_(torch.ones(sharded.WIDTH, 4))
        if self.flaw == "number" and self.trainer.is_global_zero:
            print(f"{self.net.first.weight.grad.norm():.2f}")
        if self.flaw == "own_rate":
            self.optimizers().param_groups[0]["lr"] = 0.01 * (1 + self.global_rank)
