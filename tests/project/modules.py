"""Modules and callbacks that do what real ones do."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import pytorch_lightning as pl
import torch
import torchmetrics
import toy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook


class Seeing(toy.Net):
    """Records its samples, and what it can read from its trainer."""

    def training_step(self, batch, batch_idx):
        trainer = self.trainer
        toy.record("samples", [self.global_step, batch[3].tolist(), batch[0].sum(dim=(1, 2)).tolist()])
        reads = [batch_idx, self.current_epoch, trainer.num_training_batches, trainer.estimated_stepping_batches]
        reads += [len(trainer.train_dataloader), len(trainer.datamodule.train_dataloader()), trainer.is_last_batch]
        toy.record("reads", [self.global_step, *reads, trainer.accumulate_grad_batches])
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        toy.record("ends", [self.global_step, round(float(self.trainer.callback_metrics["train/loss"]), 9)])

    def on_train_start(self):
        toy.record("threads", torch.get_num_threads())


class CountingReductions(toy.Net):
    def on_train_start(self):
        def hook(state, bucket):
            toy.record("reductions", self.global_step)
            return allreduce_hook(None, bucket)

        self.trainer.model.register_comm_hook(None, hook)


class Scoring(toy.Net):
    """Logs the sample's index in every way there is."""

    def __init__(self, **options):
        super().__init__(**options)
        self.mean, self.all = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.auroc = torchmetrics.classification.BinaryAUROC()
        self.train_mean = torchmetrics.MeanMetric()
        self.best = torchmetrics.MaxMetric()

    def training_step(self, batch, batch_idx):
        self.train_mean.update(batch[3].double())
        self.log("train/metric", self.train_mean, on_step=False, on_epoch=True)
        self.log("train/index", batch[3].double().mean(), on_step=True, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        index = batch[3].double()
        self.log_dict({"val/mean": index.mean(), "val/square": index.square().mean()}, sync_dist=self.hparams.sync)
        self.log("val/count", len(index), reduce_fx="sum")
        self.log("val/max", index.max(), reduce_fx=torch.max)
        if 0 in batch[3]:
            self.log("val/first", 5.0, sync_dist=True)
        self.mean.update(index)
        self.all.update(index)
        self.auroc.update(index / 100, batch[3] % 2)
        self.log("val/metric", self.mean)
        self.log("val/auroc", self.auroc)
        super().validation_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        self.log("val/listed", self.all.compute().numel())
        self.all.reset()
        self.best.update(-self.global_step)
        self.log("val/best", self.best.compute(), sync_dist=True)


class Skipping(toy.Net):
    """Leaves out every third step, and every sample whose index is a multiple of five."""

    def training_step(self, batch, batch_idx):
        if self.global_step % 3 == 1 or int(batch[3][0]) % 5 == 0:
            return None
        return super().training_step(batch, batch_idx)


class Manual(toy.Net):
    """Two optimizers that take turns."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            loss = toy.mean_loss(self.net, batch) * toy.fault(self)
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.log("train/loss", loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[layer].parameters(), lr=0.05, momentum=0.5) for layer in (1, 4)]


class SecondOrder(toy.Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.5, max_iter=3, line_search_fn="strong_wolfe")


class Unused(toy.Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.spare = nn.Linear(2, 2)


class Limited(toy.Net):
    """Runs out of memory above LIMIT samples: on rank LIMIT_RANK or all, from step LIMIT_FROM on."""

    def training_step(self, batch, batch_idx):
        here = os.environ.get("LIMIT_RANK", str(self.global_rank)) == str(self.global_rank)
        if (
            here
            and self.global_step >= int(os.environ.get("LIMIT_FROM", 0))
            and len(batch[0]) > int(os.environ["LIMIT"])
        ):
            raise torch.OutOfMemoryError("planted: out of memory")
        return super().training_step(batch, batch_idx)


class Holding(toy.Net):
    """Keeps a network and config nodes among its hyperparameters, and state of its own in its checkpoint."""

    def __init__(self, head, sizes, **options):
        super().__init__(**options)
        self.save_hyperparameters()
        self.head, self.epochs_begun = head.requires_grad_(False), 0

    def on_train_epoch_start(self):
        self.epochs_begun += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_begun"] = self.epochs_begun

    def on_load_checkpoint(self, checkpoint):
        self.epochs_begun = checkpoint["epochs_begun"]


class Pickling(toy.Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = Path("object")


class Overflowing(toy.Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (float("inf") if self.global_step == 2 else 1)


class BadGradient(toy.Net):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss + (self.net[1].bias.sum() * 0).sqrt() if self.global_step == 3 else loss


class Large(toy.Net):
    """Its checkpoint is large enough to be written in the background. The ballast holds the step."""

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("ballast", torch.zeros(5_000_000, dtype=torch.float64))

    def on_train_batch_end(self, *args):
        self.ballast.fill_(self.global_step)


class SlowValidation(toy.Net):
    def validation_step(self, batch, batch_idx):
        time.sleep(4)
        super().validation_step(batch, batch_idx)


class SignalledInValidation(toy.Net):
    def validation_step(self, batch, batch_idx):
        toy.fault(self)
        super().validation_step(batch, batch_idx)

    def training_step(self, batch, batch_idx):
        loss = toy.mean_loss(self.net, batch)
        self.log("train/loss", loss)
        return loss


class StuckInBackward(toy.Net):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if (self.global_step, self.global_rank) == (2, 1):
            loss.register_hook(lambda _: time.sleep(1000))
        return loss


@dataclass
class Rows:
    x: torch.Tensor
    y: torch.Tensor
    mask: torch.Tensor
    index: torch.Tensor


def as_dataclass(samples):
    return Rows(*torch.utils.data.default_collate(samples))


def as_dict(samples):
    return vars(as_dataclass(samples))


class Unpacking(toy.Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return tuple((batch if isinstance(batch, dict) else vars(batch)).values())


class StopOnFirstRank(pl.Callback):
    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop |= trainer.is_global_zero and trainer.global_step == 3


class Counter(pl.Callback):
    def __init__(self):
        self.steps = 0

    def on_train_batch_end(self, trainer, module, *args):
        self.steps += 1
        self.log("counted", self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class BreakCheckpoints(pl.Callback):
    """From step 3 on, no file may grow: as on a full disk."""

    def on_train_batch_end(self, trainer, *args):
        import resource
        import signal

        if trainer.global_step == 3:
            while not Path("run/checkpoints/step-00000002.ckpt").exists():
                time.sleep(0.01)
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))


class Compilable(toy.Net):
    def training_step(self, batch, batch_idx):
        loss, compiled = toy.mean_loss(self.net, batch), torch.compiler.is_compiling()
        self.log("compiled", float(compiled))
        return loss


class BreakTemporaryFolder(pl.Callback):
    def on_train_start(self, *args):
        import tempfile

        tempfile.tempdir = "/proc/no-such-folder"


class WithToken(toy.Net):
    def __init__(self, token):
        super().__init__()
        self.save_hyperparameters()
        toy.record("token", len(token))
        print("my token is", token)


class Hungry(toy.Net):
    """Each sample takes a tenth of the GPU."""

    def training_step(self, batch, batch_idx):
        tenth = torch.cuda.get_device_properties(self.device).total_memory // 10
        self.ballast = None  # held through the step, or cuBLAS would take its workspace from the freed block
        self.ballast = torch.empty(len(batch[0]) * tenth, dtype=torch.uint8, device=self.device)
        return super().training_step(batch, batch_idx)


class SetUpEachEpoch(toy.Net):
    """Its hooks set attributes and modes, step by hand, and reset a metric."""

    def __init__(self):
        super().__init__(dropout=0.5)
        self.best = torchmetrics.MaxMetric()

    def on_train_start(self):
        self.best.reset()

    def on_train_epoch_start(self):
        self.factor = 1 + self.current_epoch
        self.net[3].eval()
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.factor

    def on_validation_epoch_end(self):
        self.best.update(-self.global_step)
        self.log("best", self.best.compute())


class Unfreezing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[1])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.net[1])


class Gathering(toy.Net):
    def on_validation_epoch_start(self):
        self.indices = []

    def validation_step(self, batch, batch_idx):
        self.indices.append(batch[3])

    def on_validation_epoch_end(self):
        self.logger.experiment.add_image("picture", None)
        toy.record("gathered", self.all_gather(torch.cat(self.indices)).flatten().tolist())


class GatheringInStep(toy.Net):
    def training_step(self, batch, batch_idx):
        self.all_gather(batch[3])
        return super().training_step(batch, batch_idx)


class Swapping(pl.Callback):
    """Validates with other weights, which are its own state."""

    bias = None

    def on_train_start(self, trainer, module):
        self.bias = 3.0

    def on_validation_start(self, trainer, module):
        module.net[4].bias.data += self.bias

    def on_validation_end(self, trainer, module):
        module.net[4].bias.data -= self.bias

    def state_dict(self):
        return {"bias": self.bias}

    def load_state_dict(self, state):
        self.bias = state["bias"]


class ZeroAtTheEnd(pl.Callback):
    def on_train_end(self, trainer, module):
        module.net[4].weight.data.zero_()


class DyingAtTheEnd(ZeroAtTheEnd):
    def on_train_end(self, trainer, module):
        if not Path("died").exists():
            Path("died").touch()
            os._exit(3)
        super().on_train_end(trainer, module)


def accumulating():
    return pl.callbacks.GradientAccumulationScheduler({1: 2})


class LeavingOpen(pl.Callback):
    def on_train_start(self, *args):
        self.file = open("notes.txt", "w")  # noqa: SIM115
        self.file.write("kept")
