"""Runs the recipes from their configs on a stock Trainer in this process, as a user who copied one would."""

from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import get_method, instantiate
from torch.utils.data import DataLoader

CONF = Path(__file__).parents[2] / "conf"


class ConfiguredData(pl.LightningDataModule):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def loader(self, split):
        collate = get_method(self.data.collate_fn) if self.data.collate_fn else None
        dataset = instantiate(self.data[f"{split}_dataset"], _convert_="all")
        return DataLoader(dataset, self.data.fallback.global_batch_size, shuffle=split == "train", collate_fn=collate)

    def train_dataloader(self):
        return self.loader("train")

    def val_dataloader(self):
        return self.loader("val")


@pytest.fixture(autouse=True)
def one_seeded_thread():
    """A process that has used torch's thread pool hangs in a later fork, which other tests do."""
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def config():
    def config(*overrides):
        with initialize_config_dir(str(CONF), version_base="1.3"):
            return compose("config", list(overrides))

    return config


@pytest.fixture
def recipe(config):
    """The model and the data that some overrides select."""

    def recipe(*overrides):
        composed = config(*overrides)
        return instantiate(composed.model, _convert_="all"), ConfiguredData(composed.data)

    return recipe


@pytest.fixture
def trainer(tmp_path):
    def trainer(**options):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        fixed = {"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0, "default_root_dir": tmp_path}
        return pl.Trainer(**{**quiet, **fixed, **options})

    return trainer
