"""Combines the losses of a mixture's sources, each of which is scored as a loader of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import pytorch_lightning as pl


def log_mixed_loss(module: pl.LightningModule, split: str, loaders: Any) -> None:
    """Logs `SPLIT/loss` as the mean of the sources' losses, weighted by their shares in training.

    It does nothing unless there are several loaders, whose data sets all have a `share`.
    """
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    if not isinstance(loaders, Sequence) or len(loaders) < 2:
        return
    total = 0.0
    for number, loader in enumerate(loaders):
        share = getattr(getattr(loader, "dataset", None), "share", None)
        loss = module.trainer.callback_metrics.get(f"{split}/loss/dataloader_idx_{number}")
        if share is None or loss is None:
            return
        total += share * loss
    module.log(f"{split}/loss", total, prog_bar=True)
