"""Callbacks that put things into a sharded checkpoint or disturb its saving, and a way to write one without a run."""

import functools
import os
import resource
import signal
from pathlib import Path
from types import SimpleNamespace

import pytorch_lightning as pl
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor


def save_alone(checkpoint, path):
    """Writes any tree in format 2, as a single rank does."""
    from trainer_app.runs import links
    from trainer_app.training.checkpoint.sharded import attempt, parts

    group = SimpleNamespace(rank=0, broadcast=lambda value: value, any=lambda flag, tag: flag)
    part = parts.own_part(checkpoint, {}, group)
    writing = attempt.WritingSignal(SimpleNamespace())
    step = checkpoint.get("global_step")
    steps = (lambda: None, lambda staged: links.move(staged, path))
    assert attempt.Attempt(part, path, attempt.new_save_id(), step, 0, None, writing, *steps).run() is None


def wholes():
    """The values of what `AddsTensors` adds."""
    grid = torch.arange(35.0).view(7, 5)
    return {
        "uneven": grid,
        "one row": grid[:1] + 1,
        "another row": grid[:1] + 2,
        "no rows": grid[:0],
        "bf16": grid.bfloat16(),
        "scalar": torch.tensor(2.5),
        "columns": grid + 3,
    }


class AddsTensors(pl.Callback):
    """Adds DTensors of all kinds to each checkpoint."""

    def __init__(self, in_object=False, on_rank_0=False, only_checks=False):
        self.only_checks = only_checks
        self.in_object = in_object
        self.on_rank_0 = on_rank_0

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if self.only_checks:
            return
        mesh = init_device_mesh("cpu", (trainer.world_size,))
        placements = {"scalar": Replicate(), "columns": Shard(1)}
        added = {
            name: distribute_tensor(whole, mesh, [placements.get(name, Shard(0))], src_data_rank=None)
            for name, whole in wholes().items()
        }
        added["tied"] = added["one row"].detach()
        added["sum"] = DTensor.from_local(torch.tensor(trainer.global_rank + 1.0), mesh, [Partial()])
        if trainer.is_global_zero:
            checkpoint["only here"] = torch.ones(2)
        if trainer.is_global_zero or not self.on_rank_0:
            checkpoint["added"] = SimpleNamespace(**added) if self.in_object else added

    def on_load_checkpoint(self, trainer, module, checkpoint):
        added = vars(checkpoint["added"]) if self.in_object else checkpoint["added"]
        assert all(added[name].equal(whole) for name, whole in wholes().items())
        assert added["tied"].equal(added["one row"])
        print("the added tensors are back")


class Ballast(pl.Callback):
    """Makes a checkpoint large enough for the background, with a tensor that holds the step."""

    def on_train_batch_start(self, trainer, *args):
        _ballast(trainer.world_size).fill_(-1)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["ballast"] = _ballast(trainer.world_size).fill_(trainer.global_step)


@functools.cache
def _ballast(ranks):
    return distribute_tensor(torch.zeros(9, 2**20), init_device_mesh("cpu", (ranks,)), [Shard(0)], src_data_rank=None)


class Disturbs(pl.Callback):
    """Does what SAVING_FAULT=KIND:STEP:RANK says, once per folder, ahead of that step's checkpoint."""

    def on_train_batch_end(self, trainer, module, *args):
        kind, _, place = os.environ.get("SAVING_FAULT", "").partition(":")
        if place != f"{trainer.global_step}:{trainer.global_rank}" or Path("disturbed").exists():
            return
        Path("disturbed").touch()
        trainer.strategy.checkpoint_io.finish_writing()  # the checkpoint before
        if kind == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        elif kind == "nan":
            weight = next(module.parameters()).data
            (weight.to_local() if isinstance(weight, DTensor) else weight).view(-1)[0] = torch.nan
        elif kind == "kill":
            os.fsync = _dying_on_a_shard(os.fsync)


def _dying_on_a_shard(fsync):
    def call(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".safetensors"):
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    return call


class SavesByItself(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint("mine/own.ckpt")

    def on_validation_end(self, trainer, module):
        if trainer.state.fn == "validate":
            trainer.save_checkpoint("mine/evaluated.ckpt", weights_only=True)


class KeepsDoubledWeights(pl.Callback):
    """Saves an object with tensors that are shaped and sharded as the network's parameters."""

    def on_save_checkpoint(self, trainer, module, checkpoint):
        doubled = {name: 2 * each.detach() for name, each in module.net.named_parameters()}
        checkpoint["kept"] = SimpleNamespace(doubled=doubled)
