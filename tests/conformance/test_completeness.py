"""Everything that the installed Lightning offers has a case that agrees, or is in the table of docs/lightning.md."""

import inspect

import pytorch_lightning as pl
from pytorch_lightning.core.hooks import DataHooks

from tests.conformance.cases.base import CALLBACK_HOOKS, MODULE_HOOKS
from tests.conformance.cases.hooks import PROPERTIES
from tests.conformance.compare import ARGUMENTS, agreeing_cases, stock
from tests.conformance.table import LISTED

CASES = agreeing_cases()


def test_every_hook(tmp_path):
    called = {label for case in CASES for label, *_ in stock(tmp_path, case).notes}
    data_hooks = [name for cls in (pl.LightningDataModule, DataHooks) for name in vars(cls) if name in MODULE_HOOKS]
    hooks = [f"module.{name}" for name in MODULE_HOOKS] + [f"callback.{name}" for name in CALLBACK_HOOKS]
    hooks += [f"data.{name}" for name in [*data_hooks, "on_exception", "state_dict", "load_state_dict"]]
    # The table speaks of many hooks in passing. Only these have no case, because their calls differ.
    differing = {"state_dict", "load_state_dict", "on_save_checkpoint", "on_load_checkpoint"}
    assert differing <= LISTED
    differing |= {f"{split}_dataloader" for split in ("train", "val", "test", "predict")}  # every case has its batches
    assert [hook for hook in hooks if hook not in called and hook.partition(".")[2] not in differing] == []


def test_every_argument_of_the_trainer():
    given = {name for case in CASES for name in ARGUMENTS | case.arguments}
    assert set(inspect.signature(pl.Trainer).parameters) - given - LISTED == set()


def test_every_shipped_callback():
    used = {cls.__name__ for case in CASES for callback in case().callbacks() for cls in type(callback).__mro__}
    shipped = {name for name, value in vars(pl.callbacks).items() if inspect.isclass(value)}
    assert shipped - used - LISTED == set()


def test_every_argument_of_log():
    source = inspect.getsource(inspect.getmodule(next(case for case in CASES if case.__name__ == "EveryOption")))
    _, _, _, *options = inspect.signature(pl.LightningModule.log).parameters
    assert [name for name in options if f'"{name}"' not in source and f"{name}=" not in source] == []


def test_every_property_of_the_trainer():
    properties = {name for name, value in vars(pl.Trainer).items() if isinstance(value, property) and name[0] != "_"}
    not_compared = {
        *("ckpt_path", "default_root_dir", "log_dir"),  # each side has its own folder
        *("logger", "loggers", "checkpoint_callback", "checkpoint_callbacks"),  # and its own classes of these
        *("strategy", "distributed_sampler_kwargs"),  # see "Gathering" in the table
        *("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders"),  # see own-code.md
    }
    assert properties - not_compared - set(PROPERTIES) == set()
