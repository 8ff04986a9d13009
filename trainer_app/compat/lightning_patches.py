"""Patches of Lightning's classes, and its private ways of loading a checkpoint."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import SpikeDetection
from pytorch_lightning.trainer.call import _call_lightning_module_hook

from trainer_app.compat.patching import replaced

# The attributes in which `save_hyperparameters` keeps its values. A bare module lacks them.
HYPERPARAMETER_ATTRIBUTES = frozenset({"_hparams", "_hparams_initial", "_hparams_name"})


def log_replaced(log: Callable[..., None]) -> AbstractContextManager[None]:
    """Sends every `self.log(...)` to `log`.

    The class is patched, so that nested modules, copies, callbacks and overrides of `log` all
    arrive there.
    """

    def method(module: pl.LightningModule, *args: Any, **kwargs: Any) -> None:
        log(*args, **kwargs)

    return replaced(pl.LightningModule, "log", torch.compiler.disable(method))


def reduce_with_trainer(module: pl.LightningModule) -> tuple[Any, ...]:
    """Returns how to pickle a module together with its Trainer, which it would leave out."""
    return object.__new__, (type(module),), module.__getstate__() | {"_trainer": module._trainer}


def signals_left_alone(trainer: pl.Trainer) -> AbstractContextManager[None]:
    """Keeps Lightning from installing its SIGTERM handler, which runs a collective."""
    return replaced(trainer._signal_connector, "register_signal_handlers", lambda: None)


def spike_detection_loadable() -> AbstractContextManager[None]:
    """Lets a run with SpikeDetection resume. Its load hook misnames its running mean."""
    load_state_dict = SpikeDetection.load_state_dict

    def load(callback: Any, state: dict[str, Any]) -> None:
        callback.running = callback.running_mean
        load_state_dict(callback, state)
        del callback.running

    return replaced(SpikeDetection, "load_state_dict", load)


def load_checkpoint_again(
    trainer: pl.Trainer, checkpoint: dict[str, Any], load_weights: Callable[[], None]
) -> None:
    """Restores the module, the data module and the callbacks, in Lightning's order.

    Their load hooks run. `load_weights` is called where Lightning would load the state dict.
    """
    _call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
    load_weights()
    connector = trainer._checkpoint_connector
    with replaced(connector, "_loaded_checkpoint", checkpoint):
        connector.restore_datamodule()
        connector.restore_callbacks()
