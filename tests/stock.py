"""Runs a module of habits.py under stock Lightning and under the product."""

import json
import os
import warnings
from unittest import mock

import pytorch_lightning as pl

from tests.project import habits

_QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


def written(folder, name):
    """What each rank's teardown wrote."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}.*.json"))]


def stock(folder, name):
    """How the module ends on one process of stock Lightning."""
    module = getattr(habits, name)()
    options = {"accelerator": "cpu", "precision": "64-true", "num_sanity_val_steps": 0, **module.trainer_arguments}
    with mock.patch.dict(os.environ, HABIT_OUT=str(folder / "stock")), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pl.Trainer(**options, **_QUIET).fit(module)
    return written(folder, "stock")[0]


def task(name):
    trainer = [f"++trainer.{key}={value}" for key, value in getattr(habits, name).trainer_arguments.items()]
    model = ["model=custom", f"model._target_=habits.{name}"]
    return [*model, "data=custom", "data.num_workers=0", "trainer.precision=64-true", *trainer]


def ours(app, name, *more, into="run", stop=None, env=None, expect=0):
    """Trains it, or stops it in step `stop`. The run's `ends` are what each rank wrote."""
    env = {"HABIT_OUT": into, "HABIT_STOP": stop, **(env or {})}
    run = app.train(*task(name), *more, into=into, env=env, expect=143 if stop else expect)
    run.ends = written(app.cwd, into)
    return run
