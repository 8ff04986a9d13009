"""Trains any `nn.Module` on inputs and targets, so that its author writes no Lightning code."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainer_app.errors import Refused
from trainer_app.recipes.batches import Unpacker
from trainer_app.recipes.optimization import (
    WarmupCosine,
    check_optimization,
    fused_where_possible,
    run_length,
)
from trainer_app.recipes.scores import accuracy, loss_weight
from trainer_app.transfer import count_on_host


class Supervised(pl.LightningModule):
    """Minimizes `loss(net(inputs), target)`.

    `optimizer` and `scheduler` are classes or partials. Each is given those of the module's settings that its
    signature names, so one can be swapped for another without touching any other key.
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
        loss = nn.CrossEntropyLoss() if loss is None else loss
        _check_parts(net, loss, optimizer, scheduler)
        check_optimization(lr, weight_decay, warmup_steps)
        if scheduler_interval not in ("step", "epoch"):
            raise Refused(f"model.scheduler_interval={scheduler_interval!r} must be step or epoch.")
        self.save_hyperparameters(ignore=["net", "loss", "optimizer", "scheduler"])
        self.net, self.loss = net, loss
        self.make_optimizer, self.make_scheduler = functools.partial(optimizer), scheduler
        self.scheduler_interval, self.monitor = scheduler_interval, monitor
        self.unpacker = Unpacker(net, input_keys, target_key)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.net(*args, **kwargs)

    def _apply_loss(self, output: Any, target: Any) -> Any:
        if not isinstance(self.loss, nn.BCELoss) or not torch.is_autocast_enabled(
            output.device.type
        ):
            return self.loss(output, target)
        with torch.autocast(
            output.device.type, enabled=False
        ):  # on a GPU, torch refuses this loss under autocast
            return self.loss(output.float(), target.float())

    def _step(self, batch: Any, split: str) -> dict[str, Any]:
        args, kwargs, target = self.unpacker.labelled(batch)
        output = self(*args, **kwargs)
        loss = self._apply_loss(output, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"a tensor of shape {tuple(loss.shape)}"
                if isinstance(loss, Tensor)
                else _kind(loss)
            )
            raise Refused(
                f"model.loss returned {found}.\nIt must return one number, the mean over the batch."
            )
        weight: Any = loss_weight(self.loss, target)
        if weight is None:
            result = {"loss": loss}
            weight = len(target) if isinstance(target, Tensor) else None
        else:
            result = {"loss": torch.where(weight > 0, loss, 0), "weight": weight}
        self.log(f"{split}/loss", result["loss"], prog_bar=True, batch_size=weight)
        score: Any = accuracy(self.loss, output, target)
        if score is not None:
            self.log(f"{split}/acc", score[0], prog_bar=split != "train", batch_size=score[1])
        if (
            "weight" in result and getattr(self.loss, "weight", None) is None
        ):  # class weights are on the device
            result["weight"] = count_on_host(
                functools.partial(loss_weight, self.loss), target, weight
            )
        return result

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """The net's output."""
        args, kwargs = self.unpacker.unlabelled(batch)
        return self(*args, **kwargs)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self._optimizer()
        takes_warmup = self.make_scheduler is not None and "warmup_steps" in _open_arguments(
            self.make_scheduler
        )
        if self.hparams["warmup_steps"] and not takes_warmup:
            raise Refused(
                f"model.warmup_steps={self.hparams['warmup_steps']} would have no effect with this model.scheduler.\n"
                "Set it to null, or use the default scheduler."
            )
        if self.make_scheduler is None:
            return optimizer
        scheduler = self._scheduler(self.make_scheduler, optimizer)
        config: Any = {"scheduler": scheduler, "interval": self.scheduler_interval}
        if isinstance(scheduler, ReduceLROnPlateau):
            # Where validation is rarer than epochs, the first epochs have no score yet.
            config.update(
                interval="epoch",
                monitor=self.monitor,
                strict=self.trainer.check_val_every_n_epoch == 1,
            )
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _optimizer(self) -> Optimizer:
        make = self.make_optimizer
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not parameters:
            raise Refused("model.net has no parameter to train.\nCheck its _target_, and freeze.")
        options = {key: self.hparams[key] for key in _open_arguments(make) & {"lr", "weight_decay"}}
        _check_call("model.optimizer", make, parameters, options)
        if (
            make.func in (torch.optim.Adam, torch.optim.AdamW)
            and not {"fused", "foreach"} & make.keywords.keys()
        ):
            return fused_where_possible(self, make, parameters, **options)
        optimizer = make(parameters, **options)
        if not isinstance(optimizer, Optimizer):
            raise Refused(
                f"model.optimizer made {_kind(optimizer)}.\nIt must make a torch.optim.Optimizer."
            )
        return optimizer

    def _scheduler(self, make: Callable[..., LRScheduler], optimizer: Optimizer) -> LRScheduler:
        wanted = _open_arguments(make)
        options = {"warmup_steps": self.hparams["warmup_steps"]} if "warmup_steps" in wanted else {}
        if lengths := wanted & {"total_steps", "T_max"}:
            if self.scheduler_interval != "step":
                raise Refused(
                    "model.scheduler_interval=epoch needs the scheduler's length in epochs.\n"
                    f"Give it as +model.scheduler.{min(lengths)}=EPOCHS, or leave the interval at step."
                )
            options.update(dict.fromkeys(lengths, run_length(self.trainer)))
        _check_call("model.scheduler", make, optimizer, options)
        scheduler = make(optimizer, **options)
        if not isinstance(scheduler, LRScheduler):
            raise Refused(
                f"model.scheduler made {_kind(scheduler)}.\nIt must make a torch LRScheduler."
            )
        return scheduler


def _check_parts(net: object, loss: object, optimizer: object, scheduler: object) -> None:
    if not isinstance(net, nn.Module):
        raise Refused(f"model.net is {_kind(net)}.\nSet model.net._target_ to a torch.nn.Module.")
    if not callable(loss) or isinstance(loss, type):
        raise Refused(
            f"model.loss is {_kind(loss)}.\n"
            "Set its _target_ to a class such as torch.nn.MSELoss, or to a function with +model.loss._partial_=true."
        )
    reduction = getattr(loss, "keywords", {}).get("reduction", getattr(loss, "reduction", None))
    if reduction in ("sum", "none"):
        raise Refused(
            f"model.loss has reduction={reduction}, but a step needs the mean over its batch.\nUse mean."
        )
    _check_factory("model.optimizer", optimizer, Optimizer)
    if scheduler is not None:
        _check_factory("model.scheduler", scheduler, LRScheduler)


def _check_factory(key: str, make: object, base: type) -> None:
    target = make.func if isinstance(make, functools.partial) else make
    if (
        not callable(target)
        or isinstance(target, nn.Module)
        or (inspect.isclass(target) and not issubclass(target, base))
    ):
        raise Refused(
            f"{key} is {_kind(target)}.\nSet {key}._target_ to a subclass of torch's {base.__name__}, "
            "and keep _partial_: true."
        )


def _check_call(
    key: str, make: Callable[..., Any], first: object, options: Mapping[str, Any]
) -> None:
    bound = functools.partial(make)
    try:
        inspect.signature(bound.func).bind(*bound.args, first, **bound.keywords, **options)
    except TypeError as error:
        raise Refused(f"{key}: {error}.\nGive its arguments as +{key}.NAME=VALUE.") from error


def _open_arguments(make: Callable[..., Any]) -> set[str]:
    """The arguments that `make` names and that the user has not given."""
    bound = functools.partial(make)
    return set(inspect.signature(bound.func).parameters) - bound.keywords.keys()


def _kind(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
