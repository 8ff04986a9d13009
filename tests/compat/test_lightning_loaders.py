"""Fails when a private part of Lightning's loaders moves."""

from types import SimpleNamespace

from pytorch_lightning import Trainer
from pytorch_lightning.utilities.combined_loader import CombinedLoader

from trainer_app.compat.lightning_loaders import batch_sampler_that_saw, combination_mode


def test_a_combined_loaders_mode():
    assert combination_mode(CombinedLoader([[1], [2]], "max_size")) == "max_size"


def test_the_prediction_loop_finds_the_indices_that_we_give_it():
    loader = SimpleNamespace(batch_sampler=batch_sampler_that_saw([[4, 2]], None))
    assert Trainer(accelerator="cpu", logger=False).predict_loop._get_batch_indices(loader) == [[4, 2]]
