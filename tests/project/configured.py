"""Modules that take their config as Hydra projects do."""

import json
from dataclasses import dataclass
from pathlib import Path

import hydra.utils
import pytorch_lightning as pl
import torch
import toy
import yaml
from omegaconf import OmegaConf
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only


class ConfigArgument(toy.Net):
    """Reads its learning rate by attribute, and counts its steps in the same mapping."""

    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        toy.record("cfg", {"is_dict": isinstance(cfg, dict), "type": type(cfg).__name__})

    def on_train_batch_end(self, *args):
        self.cfg["steps"] = self.cfg.get("steps", 0) + 1

    def on_train_end(self):
        toy.record("steps", self.cfg["steps"])

    def configure_optimizers(self):
        return toy.optimizer(self.net, self.cfg.optimizer.lr)[0]


class CountsInHyperparameters(toy.Net):
    def __init__(self, steps=0):
        super().__init__()
        self.save_hyperparameters()

    def on_train_batch_end(self, *args):
        self.hparams.steps += 1

    def on_train_end(self):
        toy.record("steps", self.hparams.steps)


class TreatsItAsADict(toy.Net):
    def __init__(self, cfg):
        super().__init__()
        built = hydra.utils.instantiate(cfg["layer"], out_features=3)
        texts = [yaml.safe_dump(cfg), OmegaConf.to_yaml(OmegaConf.create(cfg)), json.dumps(cfg)]
        toy.record("cfg", [built.out_features, *map(yaml.safe_load, texts)])


class Pretrained(toy.Net):
    def __init__(self, in_train_mode):
        super().__init__(dropout=0.1)
        self.teacher = toy.network(dropout=0.1).eval().requires_grad_(False)
        self.net.train(in_train_mode)


class Keeps(toy.Net):
    """Records its arguments, and writes a file into `out`."""

    def __init__(self, out=None, **arguments):
        super().__init__()
        self.out = out
        toy.record("arguments", {name: repr(value) for name, value in arguments.items()})

    def on_train_end(self):
        if self.out and self.global_rank == 0:
            Path(self.out).write_text("sample")


@dataclass
class Shape:
    rows: int


class Data(pl.LightningDataModule):
    def __init__(self, width=16):
        super().__init__()
        self.width = width
        self.dims = (4, 1)
        self.shape = Shape(50)

    def setup(self, stage):
        self.too_late = 1

    def train_dataloader(self):
        return torch.utils.data.DataLoader(toy.Points(), batch_size=12, shuffle=True)


class FileLogger(Logger):
    name = "file"
    version = ""

    def __init__(self, path):
        super().__init__()
        self.path = Path(path)

    @rank_zero_only
    def _add(self, line):
        with open(self.path, "a") as file:
            file.write(json.dumps(line) + "\n")

    def log_metrics(self, metrics, step=None):
        self._add({"step": step, **metrics})

    def log_hyperparams(self, params):
        self._add({"seed": params["seed"]})
