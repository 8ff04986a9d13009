"""The forms that `configure_optimizers` may return, and the hooks around the optimizer."""

import torch
from torch.optim import lr_scheduler

from tests.conformance.cases.base import Case


class NoOptimizer(Case):
    def configure_optimizers(self):
        return None


class OptimizerInAList(Case):
    """With groups of parameters, and every hook that replaces a part of the update."""

    def configure_optimizers(self):
        groups = [{"params": self.backbone.parameters(), "lr": 0.01}, {"params": self.head.parameters()}]
        return [torch.optim.AdamW(groups, lr=0.05)]

    def backward(self, loss):
        (2 * loss).backward()

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 0.2, "norm")

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        if batch_idx == 1:
            optimizer_closure()
        else:
            optimizer.step(closure=optimizer_closure)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx != 2:
            optimizer.zero_grad(set_to_none=False)


class SchedulersInAList(Case):
    """By steps and by epochs, with frequencies, and following a metric."""

    arguments = {"max_epochs": 4}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()

        def plateau():
            return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.3)

        return [optimizer], [
            lr_scheduler.ExponentialLR(optimizer, 0.9),
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.8), "frequency": 2},
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step", "frequency": 3},
            {"scheduler": plateau(), "monitor": "val/loss"},
            {"scheduler": plateau(), "monitor": "absent", "strict": False},
        ]


class PlateauByStepsInADict(Case):
    arguments = {"log_every_n_steps": 4}
    is_traced = False

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.3)
        config = {"scheduler": scheduler, "interval": "step", "monitor": "train/loss"}
        return {"optimizer": optimizer, "lr_scheduler": config}


class _OwnScheduler:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def set_epoch(self, epoch):
        self.optimizer.param_groups[0]["lr"] = 0.1 / (2 + epoch)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class SchedulerOfAnotherLibrary(Case):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return {"optimizer": optimizer, "lr_scheduler": _OwnScheduler(optimizer)}

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.set_epoch(self.current_epoch)


class Lbfgs(Case):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.3, max_iter=3)


class ManualWithTwoOptimizers(Case):
    """It is not traced, since `global_step` differs."""

    is_traced = False

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        first = torch.optim.SGD(self.backbone.parameters(), lr=0.1)
        second = torch.optim.Adam(self.head.parameters(), lr=0.05)
        return {"optimizer": first, "lr_scheduler": lr_scheduler.ExponentialLR(first, 0.9)}, {"optimizer": second}

    def training_step(self, batch, batch_idx):
        for number, optimizer in enumerate(self.optimizers()):
            with self.toggled_optimizer(optimizer):
                loss = self.loss(batch)
                self.log("train/loss", loss)
                self.manual_backward(loss)
                if number == 0 or batch_idx % 2 == 1:
                    self.clip_gradients(optimizer, 0.5)
                    optimizer.step()
                    optimizer.zero_grad()
        self.lr_schedulers().step()
