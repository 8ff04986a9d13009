"""Runs a module under stock Lightning and under the product. Its name is one in habits.py, or FILE.NAME."""

import importlib
import json
import os
import sys
import warnings
from unittest import mock

import pytorch_lightning as pl

from tests.harness import PROJECT

_QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


def written(folder, name):
    """What each rank's teardown wrote."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}.*.json"))]


def target(name):
    return name if "." in name else f"habits.{name}"


def find(name):
    file, class_name = target(name).split(".")
    with mock.patch.object(sys, "path", [str(PROJECT), *sys.path]):
        return getattr(importlib.import_module(file), class_name)


def stock(folder, name, **arguments):
    """How the module ends on one process of stock Lightning, with those further Trainer arguments."""
    module = find(name)()
    options = {"accelerator": "cpu", "precision": "64-true", "num_sanity_val_steps": 0, **module.trainer_arguments}
    with mock.patch.dict(os.environ, HABIT_OUT=str(folder / "stock")), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pl.Trainer(**options | arguments, **_QUIET).fit(module)
    return written(folder, "stock")[0]


def task(name):
    trainer = [f"++trainer.{key}={value}" for key, value in find(name).trainer_arguments.items()]
    model = ["model=custom", f"model._target_={target(name)}"]
    return [*model, "data=custom", "data.num_workers=0", "trainer.precision=64-true", *trainer]


def ours(app, name, *more, into="run", stop=None, env=None, expect=0):
    """Trains it, or stops it in step `stop`. The run's `ends` are what each rank wrote."""
    env = {"HABIT_OUT": into, "HABIT_STOP": stop, **(env or {})}
    run = app.train(*task(name), *more, into=into, env=env, expect=143 if stop else expect)
    run.ends = written(app.cwd, into)
    return run


def gap(first, second, what="values"):
    """The largest difference between two ends, which must have come to the same step."""
    assert first["step"] == second["step"]
    return max(abs(a - b) for a, b in zip(first[what], second[what], strict=True))
