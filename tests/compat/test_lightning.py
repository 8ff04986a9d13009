"""Fails when a private part of Lightning moves or changes. The end-to-end tests check what each part does."""

import importlib
import inspect
import json
import sys

import pytest
import pytorch_lightning as pl

from tests.compat import lightning_sources
from trainer_app.compat import lightning_patches
from trainer_app.compat.lightning_names import one_lightning
from trainer_app.training.metrics.router import LogRouter

KNOWN = json.loads(lightning_sources.KNOWN.read_text())


@pytest.fixture
def trainer():
    return pl.Trainer(logger=False, enable_checkpointing=False)


@pytest.mark.parametrize("method", lightning_sources.METHODS)
def test_a_method_that_we_replace_has_the_source_that_we_know(method):
    found = lightning_sources.fingerprint(lightning_sources.find(method))
    assert found in KNOWN[method], f"It has changed in Lightning {pl.__version__}.\n{lightning_sources.__doc__}"


def test_a_fingerprint_follows_the_code_and_not_its_comments():
    def step(loss):
        return loss / 2

    plain = lightning_sources.fingerprint(step)

    def step(loss):
        """Halves it."""
        # A comment.
        return loss / 2

    assert lightning_sources.fingerprint(step) == plain

    def step(loss):
        return loss / 3

    assert lightning_sources.fingerprint(step) != plain


def test_the_private_attributes_exist(trainer):
    loop = trainer.fit_loop
    epoch_loop = loop.epoch_loop
    for owner, names in [
        (loop, ["_combined_loader", "_last_train_dl_reload_epoch", "_can_stop_early", "max_batches"]),
        (epoch_loop, ["_batches_that_stepped", "_should_check_val_epoch", "_update_learning_rates"]),
        (epoch_loop, ["_save_loggers_on_train_batch_end"]),
        (epoch_loop.automatic_optimization, ["_on_before_zero_grad", "_optimizer_zero_grad"]),
        (epoch_loop.val_loop, ["_combined_loader"]),
        (trainer.strategy, ["_lightning_optimizers"]),
        (trainer._checkpoint_connector, ["_loaded_checkpoint", "restore_datamodule", "restore_callbacks"]),
        (pl.LightningModule(), ["_on_before_batch_transfer"]),
    ]:
        assert [name for name in names if not hasattr(owner, name)] == []


def test_the_stand_in_for_log_takes_lightnings_arguments():
    def shape(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    assert shape(LogRouter.log) == shape(pl.LightningModule.log)


def test_log_is_replaced_until_the_patch_is_undone():
    logged, original = [], pl.LightningModule.log
    with lightning_patches.log_replaced(lambda *args, **kwargs: logged.append((args, kwargs))):
        pl.LightningModule().log("loss", 1.0, prog_bar=True)
    assert logged == [(("loss", 1.0), {"prog_bar": True})]
    assert pl.LightningModule.log is original


def test_signals_are_left_alone_until_the_patch_is_undone(trainer):
    connector = trainer._signal_connector
    with lightning_patches.signals_left_alone(trainer):
        connector.register_signal_handlers()
        assert not connector._original_handlers
    assert "register_signal_handlers" not in vars(connector)


def test_the_two_lightnings_are_one_until_the_patch_is_undone():
    finders = list(sys.meta_path)
    with one_lightning():
        assert importlib.import_module("lightning.pytorch").Trainer is pl.Trainer
    assert sys.meta_path == finders
    assert importlib.import_module("lightning.pytorch").Trainer is not pl.Trainer


def test_saving_hyperparameters_adds_the_attributes_that_we_name():
    class Module(pl.LightningModule):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()

    added = vars(Module()).keys() - vars(pl.LightningModule()).keys()
    assert added == lightning_patches.HYPERPARAMETER_ATTRIBUTES
