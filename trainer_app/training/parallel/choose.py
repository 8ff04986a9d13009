"""Chooses the kind of parallelism for a job."""

from collections.abc import Callable

import pytorch_lightning as pl

from trainer_app.config.schema import TrainerConfig
from trainer_app.distributed.group import Group
from trainer_app.training.parallel.base import Parallelism
from trainer_app.training.parallel.ddp import DataParallel


def parallelism_for(
    module: pl.LightningModule,
    config: TrainerConfig,
    group: Group,
    on_gradients_ready: Callable[[], None],
) -> Parallelism:
    """Returns DDP for several ranks. One rank does without, which saves it DDP's overhead."""
    if group.world_size == 1:
        return Parallelism(module)
    return DataParallel(module, config, group, on_gradients_ready)
