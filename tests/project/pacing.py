"""Modules that show when ranks wait for each other, and when the host waits for its device."""

import os
from unittest import mock

import psutil
import pytorch_lightning as pl
import torch
import toy

from trainer_app.distributed.scalar_all_reduce import ScalarAllReduce
from trainer_app.recipes.supervised import Supervised
from trainer_app.training.checkpoint.one_file import OneFileStore


class Meeting(toy.Net):
    """Records the meetings so far at each step, and how many of its threads give way to the others."""

    def on_train_start(self):
        self.meetings = mock.patch.object(
            ScalarAllReduce, "reduce", autospec=True, side_effect=ScalarAllReduce.reduce
        ).start()
        policies = [os.sched_getscheduler(thread.id) for thread in psutil.Process().threads()]
        toy.record("yielding", [policies.count(os.SCHED_BATCH), os.sched_getscheduler(0) == os.SCHED_BATCH])

    def training_step(self, batch, batch_idx):
        if self.global_rank == 0:
            toy.record("meetings", self.meetings.call_count)
        return super().training_step(batch, batch_idx)


class CountingAtTimes(toy.Net):
    """Some of its steps return a weight, which is in proportion to the samples."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return {"loss": loss, "weight": 7 * len(batch[0])} if self.global_step % 4 > 1 else loss


class StoppingInClipping(toy.Net):
    def configure_gradient_clipping(self, *args, **kwargs):
        self.trainer.should_stop |= (self.global_step, self.global_rank) == (2, 1)


class StoppingInTheOptimizer(toy.Net):
    def on_train_start(self):
        def hook(*_):
            self.trainer.should_stop |= (self.global_step, self.global_rank) == (2, 1)

        self.trainer.optimizers[0].register_step_post_hook(hook)


class StoppingCheckpoint(pl.callbacks.ModelCheckpoint):
    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop |= (trainer.global_step, trainer.global_rank) == (3, 1)


class TurningManual(toy.Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.automatic_optimization = batch_idx < 10

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss


class CountingManyOnce(toy.Net):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return {"loss": loss, "weight": 10**5 * len(batch[0])} if self.global_step == 5 else loss


class Frozen(toy.Net):
    """Has 64 MB that are not trained, and records the megabytes that are set aside for saving."""

    def __init__(self):
        super().__init__()
        self.base = torch.nn.Parameter(torch.zeros(2**23, dtype=torch.float64), requires_grad=False)

    def on_train_start(self):
        def reserve(_, state):
            toy.record("reserved", [self.global_step, sum(tensor.nbytes for tensor in state) // 2**20])

        mock.patch.object(OneFileStore, "reserve_memory", reserve).start()


class FrozenAndUnsaved(Frozen):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["base"]


class SharingStatistics(toy.Net):
    """Stands in for SyncBatchNorm, which needs GPUs: its backward pass is a collective. Rank 1 leaves out step 3."""

    def __init__(self, returns_none):
        super().__init__()
        self.returns_none = returns_none

    def on_train_start(self):
        self.trainer.strategy.parallelism._has_sync_batchnorm = True

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        loss.register_hook(lambda _: torch.distributed.all_reduce(torch.ones(1)))
        left_out = (self.global_step, self.global_rank) == (2, 1) or self.global_step == 4
        if left_out and (self.returns_none or self.global_step == 4):
            return None
        return {"loss": loss, "weight": 0 if left_out else len(batch[0])}


class NotSharingStatistics(SharingStatistics):
    def on_train_start(self):
        mock.patch.object(torch.distributed, "all_reduce", return_value=None).start()


class WithStridedBuffers(toy.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("own", torch.zeros(2, 3, dtype=torch.float64).t(), persistent=False)

    def on_train_batch_end(self, *args):
        self.own.copy_(torch.arange(6).view(3, 2) + self.global_rank)

    def on_validation_epoch_start(self):
        toy.record("buffers", self.own.flatten().tolist())


class Impatient:
    """Raises if the host waits for the GPU anywhere from step 12 to step 18."""

    def on_train_batch_start(self, batch, batch_idx):
        if self.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if 11 <= batch_idx < 18 else "default")


class NeverWaiting(Impatient, toy.Net):
    pass


class NeverWaitingClassifier(Impatient, Supervised):
    def __init__(self):
        super().__init__(torch.nn.Linear(4, 3))


def labelled():
    return torch.utils.data.TensorDataset(torch.randn(240, 4), torch.arange(240) % 3)
