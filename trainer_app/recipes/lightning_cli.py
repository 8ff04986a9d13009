"""Gives a module the optimizer and the scheduler that a LightningCLI file has at its top level."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


def with_optimizer(
    module: pl.LightningModule,
    optimizer: Callable[..., Optimizer],
    lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
) -> pl.LightningModule:
    """Returns `module` with a `configure_optimizers` that replaces its own, if it has one.

    The optimizer gets all of the module's parameters, and the scheduler steps after each epoch.
    """
    configure = partial(_configure_optimizers, module, optimizer, lr_scheduler)
    module.configure_optimizers = configure  # type: ignore[method-assign]
    return module


def _configure_optimizers(
    module: pl.LightningModule,
    make_optimizer: Callable[..., Optimizer],
    make_scheduler: Callable[[Optimizer], LRScheduler] | None,
) -> Any:
    optimizer = make_optimizer(module.parameters())
    if make_scheduler is None:
        return optimizer
    scheduler = make_scheduler(optimizer)
    settings: dict[str, Any] = {"scheduler": scheduler}
    if isinstance(scheduler, ReduceLROnPlateau):
        settings["monitor"] = getattr(scheduler, "monitor", None)  # LightningCLI's subclass has it
    return {"optimizer": optimizer, "lr_scheduler": settings}
