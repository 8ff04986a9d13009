"""Chooses the kind of parallelism for a job."""

from collections.abc import Callable
from dataclasses import replace

import pytorch_lightning as pl

from trainer_app.config.schema import TrainerConfig
from trainer_app.distributed.group import Group
from trainer_app.training.building.builder import Builder
from trainer_app.training.parallel.base import Parallelism
from trainer_app.training.parallel.ddp import DataParallel
from trainer_app.training.parallel.fsdp.fully_sharded import FullySharded
from trainer_app.training.parallel.fsdp.refusals import check_torch


def parallelism_for(
    module: pl.LightningModule,
    config: TrainerConfig,
    group: Group,
    on_gradients_ready: Callable[[], None],
    builder: Builder | None,
) -> Parallelism:
    """Returns FSDP or DDP for several ranks. One rank does without, which saves it the overhead."""
    if config.shards:
        check_torch()
    if group.world_size == 1:
        return Parallelism(module)
    if not config.shards:
        return DataParallel(module, config, group, on_gradients_ready)
    if config.shard_within == "node" and group.devices_per_node == 1:  # so nothing is cut
        config = replace(config, find_unused_parameters=True)
        return DataParallel(module, config, group, on_gradients_ready)
    assert builder is not None
    return FullySharded(module, config, group, builder)
