"""Runs a case under stock Lightning and under the product, and compares what the two did."""

import importlib
import json
import os
import warnings
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch

from tests.conformance.cases.base import Case, plain

WEIGHT_TOLERANCE = 1e-12
TOLERANCE = 1e-6  # stock Lightning keeps many logged values in float32

# What both sides get, unless a case has other `arguments`.
ARGUMENTS = {"accelerator": "cpu", "precision": "64-true", "max_epochs": 2, "log_every_n_steps": 1}
# The product's defaults, where stock Lightning has others.
_STOCK_ARGUMENTS = {"num_sanity_val_steps": 0, "enable_model_summary": False, "enable_progress_bar": False}
_COMMANDS = {
    "fit": [],
    "validate": ["command=evaluate", "split=val"],
    "test": ["command=evaluate", "split=test"],
    "predict": ["command=predict"],
}


def agreeing_cases():
    """Returns the cases of every file in cases/ but differing.py, less those whose name starts with `_`."""
    cases = []
    for path in sorted(Path(__file__).with_name("cases").glob("*.py")):
        if path.stem == "differing":
            continue
        module = importlib.import_module(f"tests.conformance.cases.{path.stem}")
        for name, value in vars(module).items():
            is_case = isinstance(value, type) and issubclass(value, Case) and value.__module__ == module.__name__
            if is_case and not name.startswith("_"):
                cases.append(value)
    return cases


@dataclass
class Result:
    """What one side did."""

    notes: list  # each is a label and some values
    logged: dict  # each name's values, in order
    checkpoint: dict | None = None  # the weights in the product's last.ckpt
    said: str = ""  # the product's output, on one line

    def noted(self, label):
        return [values for name, *values in self.notes if name == label]

    @property
    def weights(self):
        return self.noted("weights")[-1][0]


class _Recorder(pl.loggers.Logger):
    """Keeps what stock Lightning sends to its logger."""

    name = ""
    version = ""

    def __init__(self):
        super().__init__()
        self.logged = defaultdict(list)

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.logged[name].append(float(value))

    def log_hyperparams(self, *arguments, **keywords):
        pass


@contextmanager
def _isolated(folder):
    """Lets stock Lightning run in the test's process, and undoes what its arguments set for good."""
    folder.mkdir(exist_ok=True)
    before = os.getcwd(), torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    os.chdir(folder)
    try:
        with mock.patch.dict(os.environ, CONFORMANCE_NOTES=str(folder / "notes")), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        os.chdir(before[0])
        torch.use_deterministic_algorithms(before[1])
        torch.backends.cudnn.benchmark = before[2]


def _read_notes(path):
    if not path.exists():
        return []
    notes = [json.loads(line) for line in path.read_text().splitlines()]
    path.unlink()
    return notes


def _comparable(logged, case):
    """Leaves out what either side adds to the logs, and the values of what the case measures."""
    return {
        name: "any" if name.startswith(case.measured) else values
        for name, values in logged.items()
        if name not in ("step", "epoch") and not name.startswith("perf/")
    }


def _stock_trainer(logger, arguments):
    arguments = ARGUMENTS | _STOCK_ARGUMENTS | {"enable_checkpointing": False} | arguments
    arguments["plugins"] = [_build(node) for node in arguments.get("plugins", [])]
    if arguments["plugins"]:
        del arguments["precision"]
    return pl.Trainer(logger=logger, **arguments)


def _build(node):
    package, _, name = node["_target_"].rpartition(".")
    return getattr(importlib.import_module(package), name)()


def _checkpoint(folder):
    """Returns a checkpoint of stock Lightning's, for the commands that need one."""
    path = folder / "trained.ckpt"
    if not path.exists():
        with _isolated(folder / "trained"):
            trainer = _stock_trainer(False, {})
            trainer.fit(Case())
            trainer.save_checkpoint(path)
    return path


def stock(folder, case, **arguments):
    """Runs the case under stock Lightning, with these arguments of the Trainer on top of its own."""
    options = {}
    if case.command != "fit":
        options["ckpt_path"] = _checkpoint(folder)
    logger = _Recorder()
    with _isolated(folder / "stock"):
        trainer = _stock_trainer(logger, case.arguments | arguments)
        with pytest.raises(case.raises) if case.raises else nullcontext():
            getattr(trainer, case.command)(case(), datamodule=case.data and case.data(), **options)
    return Result(_read_notes(folder / "stock" / "notes"), _comparable(logger.logged, case))


def _as_override(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_override, value)) + "]"
    return json.dumps(value)


def command_line(case):
    """Returns the product's arguments for a case."""
    line = ["model=custom", f"model._target_={case.__module__}.{case.__name__}", "data=custom", "data.num_workers=0"]
    if case.data:
        line.append(f"+data.module._target_={case.data.__module__}.{case.data.__name__}")
    line += [f"++trainer.{key}={_as_override(value)}" for key, value in (ARGUMENTS | case.arguments).items()]
    return [*line, *_COMMANDS[case.command], *case.overrides]


def ours(app, case, *overrides, expect=0):
    """Runs the case under the product."""
    line = [*command_line(case), *overrides]
    if case.command != "fit":
        line.append(f"ckpt_path={_checkpoint(app.cwd)}")
    notes = app.cwd / "notes"
    run = app.train(*line, expect=1 if case.raises else expect, env={"CONFORMANCE_NOTES": notes})
    result = Result(_read_notes(notes), {}, said=" ".join(run.said.split()))
    if (run.path / "metrics.csv").exists():
        rows = run.rows
        columns = {name: [float(row[name]) for row in rows if row[name]] for name in rows[0]} if rows else {}
        result.logged = _comparable(columns, case)
    for scores in run.path.glob("evaluate-*.json"):
        result.logged = {name: [value] for name, value in run.json(scores.stem)["metrics"].items()}
    if (run.path / "checkpoints" / "last.ckpt").exists():
        result.checkpoint = plain(run.checkpoint()["state_dict"])
    return result


def close_to(value, tolerance=TOLERANCE):
    """Returns what equals any nested value whose numbers are that close to this one's."""
    if isinstance(value, dict):
        return {key: close_to(item, tolerance) for key, item in value.items()}
    if isinstance(value, list):
        return [close_to(item, tolerance) for item in value]
    if isinstance(value, float):
        return pytest.approx(value, rel=tolerance, abs=tolerance, nan_ok=True)
    return value


def first_difference(our, stocks, tolerance=TOLERANCE, where=""):
    """Says where two nested values first differ, or returns None."""
    if our == close_to(stocks, tolerance):
        return None
    parts = []
    if isinstance(our, dict) and isinstance(stocks, dict):
        parts = [(key, our.get(key, "absent"), stocks.get(key, "absent")) for key in our | stocks]
    elif isinstance(our, list) and isinstance(stocks, list) and len(our) == len(stocks):
        parts = [(number, *pair) for number, pair in enumerate(zip(our, stocks, strict=True))]
    for key, our_part, stocks_part in parts:
        if difference := first_difference(our_part, stocks_part, tolerance, f"{where}[{key!r}]"):
            return difference
    return f"{where} is {our} here, and {stocks} under stock Lightning"


def _assert_close(our, stocks, what, tolerance=TOLERANCE):
    if difference := first_difference(our, stocks, tolerance, what):
        pytest.fail(difference)


def assert_same_weights(our, stocks):
    """Compares the module's final weights, and those of the product's last checkpoint."""
    _assert_close(our.weights, stocks.weights, "weights", WEIGHT_TOLERANCE)
    if our.checkpoint is not None:
        _assert_close(our.checkpoint, stocks.weights, "last.ckpt", WEIGHT_TOLERANCE)


def assert_agree(our, stocks):
    """Compares the notes in their order, the logged values and the weights."""
    for number, (our_note, stocks_note) in enumerate(zip_longest(our.notes, stocks.notes, fillvalue=["nothing"])):
        _assert_close(our_note[0], stocks_note[0], f"note {number}")
        _assert_close(our_note[1:], stocks_note[1:], f"note {number}, {our_note[0]}")
    _assert_close(our.logged, stocks.logged, "logged")
    assert_same_weights(our, stocks)
