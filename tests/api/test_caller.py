"""trainer_app.run leaves the calling process as it found it."""

import gc
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path

import hydra
import numpy as np
import psutil
import pytest
import pytorch_lightning as pl
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from torch.utils.data import DataLoader

import trainer_app
from tests.api.helpers import TOY, fresh, gap, in_own_process
from tests.oracle import Plain, arguments
from tests.project import toy
from tests.wandb_files import offline_runs


def state():
    lightning = [pl.LightningModule, pl.Trainer, pl.Callback, pl.callbacks.SpikeDetection]
    return {
        "lightning": [dict(vars(cls)) for cls in lightning],
        "importers": list(sys.meta_path),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        "environment": dict(os.environ),
        "sys": (list(sys.argv), list(sys.path), sys.stdin, sys.stdout, sys.stderr, sys.excepthook),
        "gc": (gc.isenabled(), gc.get_freeze_count() > 0),
        "logging": (logging.root.level, list(logging.root.handlers), logging.getLogger("pytorch_lightning").level),
        "warnings": list(warnings.filters),
        "hydra": (GlobalHydra.instance().hydra, HydraConfig.get(), sorted(ConfigStore.instance().repo)),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "flags": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        "group": torch.distributed.is_initialized(),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "threads": threading.enumerate(),
        "files": psutil.Process().num_fds(),
        "folder": os.getcwd(),
    }


@dataclass
class Schema:
    size: int = 3


@pytest.mark.slow
@in_own_process
def test_a_hydra_application_is_left_as_it_was():
    import trainer_app.api.call

    ConfigStore.instance().store(name="config", node=Schema)
    gc.unfreeze()
    torch.set_num_threads(2)
    signal.signal(signal.SIGTERM, lambda *_: None)

    @hydra.main(config_path=os.getcwd(), config_name="config", version_base="1.3")
    def application(config):
        logging.root.addHandler(logging.FileHandler("own.log", "w"))
        model, data = fresh(), toy.Points()
        with torch.no_grad():
            before = state()
            trainer_app.run(*TOY, "trainer.deterministic=true", "+trainer.benchmark=true", model=model, data=data)
            after = state()
        assert not [(name, before[name], after[name]) for name in before if before[name] != after[name]]
        assert gap(model, Plain()) < 1e-9
        logging.warning("still open")

    application()
    assert "still open" in Path("own.log").read_text()


@pytest.mark.slow
@in_own_process
def test_classes_of_the_other_lightning_package_train_and_stay_its_own():
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = toy.network()

        def training_step(self, batch, batch_idx):
            assert isinstance(self, lightning.LightningModule)
            loss = toy.mean_loss(self.net, batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return toy.optimizer(self.net)[0]

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(toy.Points(), 12, shuffle=True)

    model, data = fresh(Net), Data()
    best = lightning.pytorch.callbacks.ModelCheckpoint("own", monitor="loss")
    trainer_app.run(*TOY, model=model, data=data, callbacks=[best])
    assert gap(model, Plain()) < 1e-9 and Path(best.best_model_path).exists()
    assert not isinstance(model, pl.LightningModule) and not isinstance(best, pl.Callback)

    Path("late.py").write_text("import lightning\nclass Callback(lightning.Callback): pass\n")
    trainer_app.run(*TOY, "+callbacks.late._target_=late.Callback", model=model, data=data)
    callbacks = [sys.modules["late"].Callback(), best]
    stock = lightning.Trainer(max_steps=1, logger=False, precision="64-true", callbacks=callbacks)
    stock.fit(model, data)
    assert "loss" in stock.callback_metrics


SETTINGS = """
import os, sys
os.environ["OWN_LR"] = "0.02"
os.environ.setdefault("OWN_TOKEN", "a-long-secret")
sys.path.append("own")
"""


@in_own_process
def test_what_an_imported_module_sets_holds_in_the_next_call():
    Path("settings.py").write_text(SETTINGS)
    import_path = list(sys.path)
    overrides = [*arguments(lr="'${oc.decode:${oc.env:OWN_LR,0.05}}'"), "imports=[settings]", "+launcher.env.OURS=1"]
    for _ in range(2):
        result = trainer_app.run(*overrides)
        assert abs(result.metrics["val/loss"] - Plain(lr=0.02).val_loss) < 1e-9
    assert "OWN_TOKEN" in os.environ and "OURS" not in os.environ
    assert sys.path == [*dict.fromkeys(import_path), "own"]


@in_own_process
def test_the_callers_own_wandb_run_stays_open_and_gets_none_of_ours():
    import wandb

    own = wandb.init(mode="offline", dir=".")
    trainer_app.run(*TOY, "logger=wandb", "logger.mode=offline", "run_dir=run", model=fresh(), data=toy.Points())
    assert wandb.run is own
    wandb.log({"mine": 1})
    wandb.teardown()
    (ours,), (callers,) = offline_runs(Path("run")), offline_runs(Path())
    assert ours.closed and [row["trainer/global_step"] for row in ours.rows] == [10]
    assert [row["mine"] for row in callers.rows] == [1]


def test_importing_the_package_imports_nothing_else():
    script = "import sys; before = set(sys.modules); import trainer_app; print(set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{'trainer_app'}\n"


def test_windows_is_refused_before_anything_needs_posix():
    script = """
import sys
sys.platform = "win32"
sys.modules["fcntl"] = sys.modules["resource"] = None
import trainer_app.__main__
try:
    trainer_app.run()
except trainer_app.RunError as error:
    print(error.exit_status, error)
trainer_app.__main__.main()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 2 and ended.stderr.startswith("error: trainer_app does not run on Windows")
    assert ended.stdout.startswith("2 trainer_app does not run on Windows")
