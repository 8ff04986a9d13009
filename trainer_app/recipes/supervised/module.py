"""Trains any `nn.Module` on inputs and targets, so that its author writes no Lightning code."""

import functools
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainer_app.errors import Refused
from trainer_app.recipes.common.optimization import (
    WarmupCosine,
    check_optimization,
    fused_where_possible,
    run_length,
)
from trainer_app.recipes.supervised import parts
from trainer_app.recipes.supervised.batches import Unpacker
from trainer_app.recipes.supervised.scores import accuracy, loss_weight
from trainer_app.transfer import count_on_host


class Supervised(pl.LightningModule):
    """Minimizes `loss(net(inputs), target)`. The default loss is cross entropy.

    `optimizer` and `scheduler` are classes or partials. Each is given those of the module's
    settings that its signature names, so one can be swapped for another without touching any other
    key. `Unpacker` says how the inputs and the target are found in a batch.
    """

    def __init__(
        self,
        net: nn.Module,
        loss: Callable[[Any, Any], Tensor] | None = None,
        optimizer: Callable[..., Optimizer] = torch.optim.AdamW,
        scheduler: Callable[..., LRScheduler] | None = WarmupCosine,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        warmup_steps: int | None = None,
        scheduler_interval: str = "step",
        monitor: str = "val/loss",
        input_keys: list[str] | None = None,
        target_key: str = "target",
    ) -> None:
        super().__init__()
        if loss is None:
            loss = nn.CrossEntropyLoss()
        parts.check_parts(net, loss, optimizer, scheduler)
        check_optimization(lr, weight_decay, warmup_steps)
        if scheduler_interval not in ("step", "epoch"):
            raise Refused(f"model.scheduler_interval={scheduler_interval!r} must be step or epoch.")
        self.save_hyperparameters(ignore=["net", "loss", "optimizer", "scheduler"])
        self.net = net
        self.loss = loss
        self.make_optimizer = parts.as_partial(optimizer)
        self.make_scheduler = scheduler
        self.scheduler_interval = scheduler_interval
        self.monitor = monitor
        self.unpacker = Unpacker(net, input_keys, target_key)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the net's output."""
        return self.net(*args, **kwargs)

    # Steps

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Returns the loss and, if it is a mean over labels rather than samples, its weight."""
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Logs `val/loss`, and for classification `val/acc`."""
        self._step(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Logs `test/loss`, and for classification `test/acc`."""
        self._step(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Returns the net's output. The batch need not have a target."""
        args, kwargs = self.unpacker.unlabelled(batch)
        return self(*args, **kwargs)

    def _step(self, batch: Any, split: str) -> dict[str, Any]:
        """Logs the batch's scores, and returns what `training_step` does."""
        args, kwargs, target = self.unpacker.labelled(batch)
        output = self(*args, **kwargs)
        loss = self._apply_loss(output, target)
        parts.check_loss_value(loss)

        weight: Any = loss_weight(self.loss, target)
        if weight is None:
            self.log(f"{split}/loss", loss, prog_bar=True, batch_size=_sample_count(target))
            self._log_accuracy(output, target, split)
            return {"loss": loss}

        loss = torch.where(weight > 0, loss, 0)  # If every target is ignored, the mean is NaN.
        self.log(f"{split}/loss", loss, prog_bar=True, batch_size=weight)
        self._log_accuracy(output, target, split)
        # Class weights are on the device, so with them the CPU cannot do the counting.
        if getattr(self.loss, "weight", None) is None:
            weight = count_on_host(functools.partial(loss_weight, self.loss), target, weight)
        return {"loss": loss, "weight": weight}

    def _apply_loss(self, output: Any, target: Any) -> Any:
        # On a GPU, torch refuses BCELoss under autocast.
        if isinstance(self.loss, nn.BCELoss) and torch.is_autocast_enabled(output.device.type):
            with torch.autocast(output.device.type, enabled=False):
                return self.loss(output.float(), target.float())
        return self.loss(output, target)

    def _log_accuracy(self, output: Any, target: Any, split: str) -> None:
        score: Any = accuracy(self.loss, output, target)
        if score is not None:
            share, answer_count = score
            self.log(f"{split}/acc", share, prog_bar=split != "train", batch_size=answer_count)

    # The optimizer and the scheduler

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Builds the optimizer, and the scheduler if there is one."""
        optimizer = self._build_optimizer()
        if self.hparams["warmup_steps"] and not self._scheduler_takes_warmup():
            raise Refused(
                f"model.warmup_steps={self.hparams['warmup_steps']} would have no effect "
                "with this model.scheduler.\n"
                "Set it to null, or use the default scheduler."
            )
        if self.make_scheduler is None:
            return optimizer
        scheduler = self._build_scheduler(self.make_scheduler, optimizer)
        config: Any = {"scheduler": scheduler, "interval": self.scheduler_interval}
        if isinstance(scheduler, ReduceLROnPlateau):
            config["interval"] = "epoch"
            config["monitor"] = self.monitor
            # Where validation is rarer than epochs, the first epochs have no score yet.
            config["strict"] = self.trainer.check_val_every_n_epoch == 1
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _build_optimizer(self) -> Optimizer:
        factory = self.make_optimizer
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not parameters:
            raise Refused("model.net has no parameter to train.\nCheck its _target_, and freeze.")
        keys = parts.unset_arguments(factory) & {"lr", "weight_decay"}
        options = {key: self.hparams[key] for key in keys}
        parts.check_call("model.optimizer", factory, parameters, options)

        is_adam = factory.func in (torch.optim.Adam, torch.optim.AdamW)
        is_kernel_chosen = "fused" in factory.keywords or "foreach" in factory.keywords
        if is_adam and not is_kernel_chosen:
            return fused_where_possible(self, factory, parameters, **options)
        optimizer = factory(parameters, **options)
        if not isinstance(optimizer, Optimizer):
            raise Refused(
                f"model.optimizer made {parts.describe(optimizer)}.\n"
                "It must make a torch.optim.Optimizer."
            )
        return optimizer

    def _scheduler_takes_warmup(self) -> bool:
        if self.make_scheduler is None:
            return False
        return "warmup_steps" in parts.unset_arguments(self.make_scheduler)

    def _build_scheduler(
        self, factory: Callable[..., LRScheduler], optimizer: Optimizer
    ) -> LRScheduler:
        options = {}
        if self._scheduler_takes_warmup():
            options["warmup_steps"] = self.hparams["warmup_steps"]
        length_keys = parts.unset_arguments(factory) & {"total_steps", "T_max"}
        if length_keys and self.scheduler_interval != "step":
            raise Refused(
                "model.scheduler_interval=epoch needs the scheduler's length in epochs.\n"
                f"Give it as +model.scheduler.{min(length_keys)}=EPOCHS, "
                "or leave the interval at step."
            )
        for key in length_keys:
            options[key] = run_length(self.trainer)
        parts.check_call("model.scheduler", factory, optimizer, options)

        scheduler = factory(optimizer, **options)
        if not isinstance(scheduler, LRScheduler):
            raise Refused(
                f"model.scheduler made {parts.describe(scheduler)}.\n"
                "It must make a torch LRScheduler."
            )
        return scheduler


def _sample_count(target: Any) -> int | None:
    """Returns the number of samples in a batch, or None if the target does not tell."""
    if isinstance(target, Tensor):
        return len(target)
    return None
