"""trainer_app.run with ranks or loader workers in other processes."""

import multiprocessing
import os
import sys
import threading
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

import trainer_app
from tests.api.helpers import TOY, fresh, gap, in_own_process
from tests.oracle import Plain
from tests.project import toy

pytestmark = pytest.mark.slow

SCRIPT = """
import torch, toy, trainer_app
from tests.oracle import Plain, arguments
print("the script runs")

class Net(toy.Net):
    pass

result = trainer_app.run(*arguments(model="__main__.Net"), "trainer.num_nodes=2", "launcher=local")
weights = torch.load(result.checkpoint)["state_dict"].values()
assert (torch.cat([each.flatten() for each in weights]) - Plain().weights).abs().max() < 1e-9
scored = trainer_app.run("command=evaluate", f"ckpt_path={result.checkpoint}", "trainer.devices=2")
assert abs(scored.metrics["val/loss"] - Plain().val_loss) < 1e-9
"""


def test_a_script_needs_no_guard_and_may_name_its_own_classes(app):
    (app.cwd / "script.py").write_text(SCRIPT)
    assert app.shell(sys.executable, "script.py").wait().text.count("the script runs") == 1


class BuiltLate(toy.Net):
    def __init__(self):
        super().__init__()
        self.net = None

    def setup(self, stage):
        assert self.trainer.world_size == 1
        torch.manual_seed(0)
        self.net = toy.network()


@in_own_process
def test_a_caller_keeps_its_process_group_and_gets_the_layers_that_setup_built():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group, model = dist.group.WORLD, BuiltLate()
    trainer_app.run(*TOY, model=model, data=toy.Points())
    assert dist.group.WORLD is group and gap(model, Plain()) < 1e-9


class Collating(pl.LightningDataModule):
    """Its collate function leads to the Trainer, and to a lock that loading does not use."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def collate(self, samples):
        toy.record("collated", [os.getpid(), self.trainer.max_epochs, dist.get_world_size()])
        return default_collate(samples)

    def train_dataloader(self):
        return DataLoader(toy.Points(), 12, shuffle=True, num_workers=1, collate_fn=self.collate)


@in_own_process
def test_a_loaders_workers_are_spawned_and_end_with_the_call():
    model = fresh()
    trainer_app.run(*TOY, model=model, data=Collating())
    assert gap(model, Plain()) < 1e-9
    records = toy.recorded(Path(), "collated")
    assert {tuple(record[1:]) for record in records} == {(2, 1)}
    assert not any(psutil.pid_exists(record[0]) for record in records)
    assert multiprocessing.get_start_method(allow_none=True) == "forkserver"  # which started this process


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DataLoader(toy.Points(), 12))


@in_own_process
def test_a_loader_whose_workers_run_already_trains_and_keeps_them():
    loader = DataLoader(Batches(), None, num_workers=1, persistent_workers=True, multiprocessing_context="forkserver")
    assert len(list(loader)) == 5
    before = dict(vars(loader))

    class Holding(pl.LightningDataModule):
        def train_dataloader(self):
            return loader

    for has_group in False, True:  # with one, the rank is spawned and the loader pickled
        if has_group:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = fresh()
        trainer_app.run("trainer.max_epochs=1", "trainer.precision=64-true", model=model, data=Holding())
        assert gap(model, Plain(epochs=1, order=lambda epoch: range(50))) < 1e-9
        assert vars(loader) == before and len(list(loader)) == 5
