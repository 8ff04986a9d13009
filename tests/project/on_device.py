"""Modules and data that meet the difference between a GPU and its host."""

import torch
import torchmetrics
import toy
from torch.utils.data import default_collate

from trainer_app.recipes.common.optimization import fused_where_possible


class ForgetsATensor(toy.Net):
    def training_step(self, batch, batch_idx):
        return (self.net(batch[0]) + torch.ones(1)).mean()


class ReducesOnTheHost(toy.Net):
    def on_train_start(self):
        torch.distributed.all_reduce(torch.ones(1))


class ReadsItsLoss(toy.Net):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        loss.item()
        return loss


class ScoresOnBothSides(toy.Net):
    """Has a torchmetric on its device, and one in a list, where `to` does not find it."""

    def __init__(self):
        super().__init__()
        self.moved = torchmetrics.SumMetric()
        self.on_host = [torchmetrics.SumMetric()]

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.moved.update(batch[3].float())
        self.on_host[0].update(batch[3].float().cpu())
        self.log("val/moved", self.moved)

    def on_validation_epoch_end(self):
        self.trainer.strategy.barrier()
        self.log("val/on_host", self.on_host[0].compute())
        self.log("val/mean_rank", self.trainer.strategy.reduce(torch.tensor(float(self.global_rank))))
        self.on_host[0].reset()


class LogsFromBothSides(toy.Net):
    """Its values and their weights are on different devices."""

    def training_step(self, batch, batch_idx):
        self.log("train/one", 1.0, batch_size=batch[2].sum(), on_step=False, on_epoch=True)
        loss = toy.mean_loss(self.net, batch)
        self.log("train/loss", loss, batch_size=torch.tensor(len(batch[0])), on_step=False, on_epoch=True)
        return loss


def _gpu():
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"


class BuiltOnTheGpu(toy.Net):
    """Records what it draws on the GPU while it is built and set up."""

    def __init__(self):
        super().__init__()
        toy.record("drawn", ["model", torch.rand((), device=_gpu()).item()])

    def prepare_data(self):
        torch.rand(3, device=_gpu())  # on one rank only

    def setup(self, stage):
        toy.record("drawn", ["setup", torch.rand((), device=_gpu()).item()])


class PointsFromTheGpu(toy.Points):
    def __init__(self, **options):
        super().__init__(**options)
        toy.record("drawn", ["data", torch.rand((), device=_gpu()).item()])


def collate_with_gpu_noise(samples):
    x, *rest = default_collate(samples)
    return x + 0.1 * torch.randn(x.shape, device=_gpu()).cpu(), *rest


class WithAdam(toy.Net):
    """With `fused`, it chooses its kernel as the recipes do. One step overflows."""

    def __init__(self, fused):
        super().__init__()
        self.fused = fused

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1e6 if self.global_step == 4 else 1)

    def configure_optimizers(self):
        options = {"lr": 0.01, "eps": 0.1}  # so large that the gradients' scale matters
        if self.fused:
            return fused_where_possible(self, torch.optim.AdamW, self.parameters(), **options)
        return torch.optim.AdamW(self.parameters(), **options)


class WithAdamNeverWaiting(WithAdam):
    """Raises if the host waits for a CUDA device anywhere from step 12 to step 18."""

    def on_train_batch_start(self, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if 11 <= batch_idx < 18 else "default")


class _Lstm(torch.nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Recurrent(toy.Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.net = torch.nn.Sequential(_Lstm(4, 8, num_layers=2, dropout=0.3, batch_first=True), torch.nn.Linear(8, 1))


class Hungry(toy.Net):
    """Needs a MiB on its device for each sample."""

    def training_step(self, batch, batch_idx):
        batch[0].new_empty(len(batch[0]), 2**20, dtype=torch.uint8)
        return super().training_step(batch, batch_idx)


def labelled(size=96):
    return torch.utils.data.TensorDataset(torch.randn(size, 4), torch.arange(size) % 3)


class GathersWithGradients(toy.Net):
    """Compares each sample with those of all ranks. The gathered features get a transposed gradient."""

    def training_step(self, batch, batch_idx):
        features = self.net(batch[0]).flatten(1) * batch[0].flatten(1)
        gathered = self.all_gather(features, sync_grads=True).flatten(0, 1)
        return torch.einsum("id,jd->ij", features, gathered).logsumexp(dim=1).mean()
