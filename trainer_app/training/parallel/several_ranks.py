"""What DDP and FSDP have in common: buffers that every rank has, and SyncBatchNorm."""

import pytorch_lightning as pl
import torch

from trainer_app.compat.torch import broadcast_all, ignored_by_ddp
from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.training.parallel.base import Parallelism


class SeveralRanks(Parallelism):
    """A model of which each rank runs its own microbatches."""

    def __init__(self, module: pl.LightningModule, group: Group) -> None:
        super().__init__(module)
        self._group = group
        self._has_sync_batchnorm = False
        self._is_trained = False

    def wrap(self) -> None:
        super().wrap()
        self._is_trained = True
        self._has_sync_batchnorm = any(
            isinstance(child, torch.nn.SyncBatchNorm) for child in self.module.modules()
        )

    def loss_for_backward(self, loss: torch.Tensor | None, is_left_out: bool) -> torch.Tensor:
        """With SyncBatchNorm, whose backward pass is a collective, all ranks run it or none."""
        if not self._has_sync_batchnorm:
            return super().loss_for_backward(loss, is_left_out)
        any_rank_runs_it = self._group.any(not is_left_out, "SyncBatchNorm's backward pass")
        if not (is_left_out and any_rank_runs_it):
            return super().loss_for_backward(loss, is_left_out)
        if loss is None or not loss.isfinite():
            raise Failed(
                "with trainer.sync_batchnorm, a rank cannot skip a backward pass that the others "
                "run.\nWhere a microbatch has nothing to learn from, return a finite loss of the "
                "network's, and the weight 0."
            )
        return loss * 0

    def broadcast_buffers(self, buffers: list[torch.Tensor]) -> None:
        broadcast_all(buffers)

    def prepare_evaluation(self) -> None:
        """Copies rank 0's buffers, such as BatchNorm's statistics, as DDP's forward pass would."""
        if not self._is_trained:  # so all ranks have the checkpoint's
            return
        self._group.settle()
        ignored = ignored_by_ddp(self.module)
        for name, buffer in self.module.named_buffers():
            if name not in ignored and not shards.is_spread(buffer):
                self._group.broadcast_tensor(buffer)
