"""Copies the callbacks, and maps ModelCheckpoint to our `checkpoint` keys."""

import re
from collections.abc import Container
from datetime import timedelta

from pytorch_lightning import callbacks as stock

from trainer_app.config import late
from trainer_app.config.kinds import is_node
from trainer_app.errors import Refused
from trainer_app.importing import classes
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.parts import class_of
from trainer_app.importing.settings import nodes
from trainer_app.importing.tree import Key, dotted

_CHANGING_THE_RUN = (
    stock.GradientAccumulationScheduler,
    stock.BatchSizeFinder,
    stock.LearningRateFinder,
)


def add(experiment: Experiment, keys: list[Key]) -> None:
    """Sets `callbacks` and `checkpoint`."""
    for key in keys:
        cls = class_of(experiment.source, key)
        label = experiment.source.get(key)["_target_"].rpartition(".")[2]
        if cls is stock.ModelCheckpoint:
            _add_checkpoint(experiment, key)
        elif cls in (stock.TQDMProgressBar, stock.RichProgressBar):
            experiment.leave_out(key, "the trainer has its own progress bar", label)
        elif classes.is_subclass(cls, _CHANGING_THE_RUN):
            experiment.account_for(key)
            experiment.notes.warn(
                f"{label} is left out, so the batch and the learning rate stay as they are set.\n"
                "Set the values that it would have chosen."
            )
        else:
            _copy(experiment, key)


def name_for(experiment: Experiment, key: Key, taken: Container[str]) -> str:
    """Returns the node's own key in the source, or one made from its class if it is in a list."""
    name = str(key[-1])
    if not name.isidentifier() or name in ("callbacks", "logger", "loggers"):
        class_name = experiment.source.get(key)["_target_"].rpartition(".")[2]
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()
    numbered = (name if number == 1 else f"{name}_{number}" for number in range(1, 10**6))
    return next(each for each in numbered if each not in taken)


def _copy(experiment: Experiment, key: Key) -> Key:
    name = name_for(experiment, key, experiment.tree.get(("callbacks",), {}))
    nodes.copy_node(experiment, key, ("callbacks", name))
    return ("callbacks", name)


def _add_checkpoint(experiment: Experiment, key: Key) -> None:
    written = nodes.arguments(experiment.source.get(key))
    given = {
        name: value
        for name, value in written.items()
        if value is not None and not nodes.is_default(stock.ModelCheckpoint, name, value)
    }
    keep = _saves(experiment, (*key, "save_top_k")) if "save_top_k" in given else 1
    is_second_monitor = "monitor" in given and experiment.tree.has(("checkpoint", "monitor"))
    if is_second_monitor or keep == -1:
        # Our keys cannot say this, and the files would be missed.
        place = _copy(experiment, key)
        folder = f"{late.OUTPUT_DIR}/{place[-1]}"
        experiment.source.set((*key, "dirpath"), folder)
        experiment.set((*place, "dirpath"), folder)
        experiment.notes.change(f"{dotted(key)} stays a callback, and saves in the run folder")
        if is_second_monitor:
            return
        given = {name: given[name] for name in given if name in ("monitor", "mode")}

    experiment.account_for(key)
    for name in given:
        _add_checkpoint_setting(experiment, (*key, name), has_monitor="monitor" in given)
    if not given and keep != -1:
        experiment.leave_out(key, "a run always saves", "ModelCheckpoint")


def _saves(experiment: Experiment, key: Key) -> int:
    """Returns `save_top_k`, which is a text if it comes from a variable."""
    value = experiment.value(key)
    if not re.fullmatch(r"-?\d+", str(value)):
        raise Refused(f"{dotted(key)} is {value}.\nGive a whole number.")
    return int(value)


def _add_checkpoint_setting(experiment: Experiment, key: Key, has_monitor: bool) -> None:
    name = key[-1]
    if name in ("monitor", "mode"):
        if has_monitor:
            experiment.copy(key, ("checkpoint", name))
    elif name == "every_n_train_steps" and experiment.value(key):
        experiment.copy(key, ("checkpoint", "every_n_steps"))
    elif name == "train_time_interval" and is_node(interval := experiment.value(key)):
        duration = timedelta(*interval.get("_args_", []), **nodes.arguments(interval))
        experiment.set(("checkpoint", "every_n_minutes"), duration.total_seconds() / 60)
    elif name == "save_top_k" and _saves(experiment, key) > 1:
        experiment.copy(key, ("checkpoint", "keep"))
        experiment.notes.change(
            "save_top_k is checkpoint.keep: the newest are kept, and the best one"
        )
    else:
        reason = (
            "the run folder has last.ckpt, saved every 15 minutes and at the end, and best.ckpt"
        )
        experiment.leave_out(key, reason, f"ModelCheckpoint.{name}")
