"""Maps the arguments of Lightning's Trainer to our `trainer` keys."""

import math
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins import CheckpointIO, ClusterEnvironment

from trainer_app.config import verbatim
from trainer_app.config.kinds import is_node
from trainer_app.config.schema import PASSED_ON, TrainerConfig, declared_fields
from trainer_app.importing import classes
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.parts import Parts, class_of
from trainer_app.importing.settings import nodes, strategy
from trainer_app.importing.settings.layout import Layout
from trainer_app.importing.tree import Key, children, dotted, is_interpolation

_OUR_FIELDS = {field.name: field.metadata for field in declared_fields(TrainerConfig)}
_KINDS = {name: metadata["kind"] for name, metadata in _OUR_FIELDS.items()} | PASSED_ON
_READ_ELSEWHERE = ("devices", "gpus", "num_nodes", "accumulate_grad_batches", "callbacks", "logger")
_COUNTING_BATCHES = ("val_check_interval", "limit_train_batches", "overfit_batches")
_COUNTING_PER_RANK = ("limit_val_batches", "limit_test_batches", "limit_predict_batches")
_NOT_NEEDED = {
    "default_root_dir": "run_dir is the run's folder",
    "enable_checkpointing": "a run always saves, as the checkpoint keys say",
    "barebones": "a run always logs and saves",
    "model_registry": "checkpoints go to the run folder",
    "weights_summary": "Lightning 2 has no such argument",
    "progress_bar_refresh_rate": "Lightning 2 has no such argument",
}
_LIGHTNINGS_EPOCHS = 1000


def add(experiment: Experiment, parts: Parts, layout: Layout) -> None:
    """Sets all `trainer` keys but the layout."""
    if parts.trainer:
        _check_class(experiment, parts.trainer)
        for name in nodes.arguments(experiment.source.get(parts.trainer, {})):
            if name not in _READ_ELSEWHERE and _is_for_the_trainer(parts.trainer, name):
                _add_setting(experiment, (*parts.trainer, name), layout)
        for name in ("_target_", "_partial_", "_convert_", "_recursive_"):
            experiment.account_for((*parts.trainer, name))
        for name in ("callbacks", "logger"):
            if is_interpolation(experiment.source.get((*parts.trainer, name))):
                experiment.account_for((*parts.trainer, name))  # What it names is found by class.
    _add_length(experiment, parts)


def _is_for_the_trainer(section: Key, name: str) -> bool:
    """A section such as `train` may also hold a learning rate, which is not for the Trainer."""
    return "trainer" in dotted(section) or classes.accepts(pl.Trainer, name)


def _check_class(experiment: Experiment, key: Key) -> None:
    node = experiment.source.get(key)
    if is_node(node) and class_of(experiment.source, key) is not pl.Trainer:
        experiment.notes.warn(
            f"{dotted(key)} is {node['_target_']}, but the experiment uses Lightning's own Trainer."
            "\nMove what that adds into a callback."
        )


def _add_setting(experiment: Experiment, key: Key, layout: Layout) -> None:
    name = key[-1]
    experiment.account_for(key)
    if name in _NOT_NEEDED:
        if not nodes.is_default(pl.Trainer, name, experiment.source.get(key)):
            experiment.leave_out(key, _NOT_NEEDED[name])
        return
    if name in ("strategy", "plugins"):
        adder = strategy.add if name == "strategy" else _add_plugins
        adder(experiment, experiment.source.origin(key))
        return

    value = experiment.value(key)
    if isinstance(value, str) and verbatim.read_number(value) is not None:
        value = verbatim.read_number(value)  # It was quoted, or came from a variable.
    if name == "check_val_every_n_epoch" and value is None:
        experiment.copy(key, ("trainer", name))
    elif value is None or nodes.is_default(pl.Trainer, name, value):
        return
    elif name == "accelerator":
        _add_accelerator(experiment, key, value)
    elif name not in _KINDS or not _KINDS[name].accepts(value):
        experiment.notes.warn(
            f"{dotted(key)}={value} has no counterpart here, and is left out.\n{_advice(name)}"
        )
    elif type(value) is int and name in _COUNTING_BATCHES and layout.accumulation > 1:
        _add_in_steps(experiment, key, value, layout.accumulation)
    elif type(value) is int and value and name in _COUNTING_PER_RANK and layout.ranks > 1:
        experiment.set(("trainer", name), value * layout.ranks)
        experiment.notes.change(
            f"{dotted(key)} is {value * layout.ranks}: it counts over all ranks"
        )
    elif name == "precision":
        if _KINDS[name].read(value) != "32-true":
            experiment.set(("trainer", name), _KINDS[name].read(value))
    elif name not in ("deterministic", "sync_batchnorm") or value:
        experiment.copy(key, ("trainer", name))


def _advice(name: str) -> str:
    if name in ("use_distributed_sampler", "replace_sampler_ddp"):
        return "Every loader is shared out among the ranks, and one that shards itself is noticed."
    if name in _KINDS:
        return f"trainer.{name} must be {_KINDS[name].description}."
    return "Lightning 2's Trainer has no such argument."


def _add_accelerator(experiment: Experiment, key: Key, value: Any) -> None:
    if value == "cpu":
        experiment.set(("trainer", "accelerator"), "cpu")
    else:
        experiment.leave_out(key, "a GPU is used where there is one, and else the CPU")


def _add_in_steps(experiment: Experiment, key: Key, batches: int, accumulation: int) -> None:
    steps = math.ceil(batches / accumulation)
    experiment.set(("trainer", key[-1]), steps)
    text = f"{dotted(key)} is {steps}: it counts steps, of {accumulation} batches each"
    if batches % accumulation:
        experiment.notes.warn(f"{text}.\nThat is {steps * accumulation} batches, not {batches}.")
    else:
        experiment.notes.change(text)


def _add_plugins(experiment: Experiment, key: Key) -> None:
    experiment.account_for(key)
    value = experiment.source.get(key)
    keys = [key]
    if not is_node(value) and not isinstance(value, str):
        keys = [(*key, name) for name, _ in children(value)]
    for plugin in keys:
        cls = class_of(experiment.source, plugin)
        if classes.is_subclass(cls, (CheckpointIO, ClusterEnvironment)):
            experiment.leave_out(plugin, "saving and starting the ranks are done for you")
        elif not is_node(experiment.source.get(plugin)):
            experiment.leave_out(plugin, "a plugin must be given as a class with its arguments")
        else:
            plugins = experiment.tree.get(("trainer", "plugins"), [])
            experiment.set(("trainer", "plugins"), [*plugins, None])
            nodes.copy_node(experiment, plugin, ("trainer", "plugins", len(plugins)))


def _add_length(experiment: Experiment, parts: Parts) -> None:
    """Writes down the length that Lightning gives a run that states none."""
    settings = experiment.tree.get(("trainer",), {})
    if "max_steps" in settings:
        code = classes.code(class_of(experiment.source, parts.module))
        if "automatic_optimization = False" in code:
            experiment.notes.warn(
                "max_steps counts calls of training_step here, and each optimizer's steps in "
                "Lightning.\nIf the module steps N optimizers per call, divide it by N."
            )
    elif "max_epochs" not in settings:
        epochs = -1 if "max_time" in settings else _LIGHTNINGS_EPOCHS
        experiment.set(("trainer", "max_epochs"), epochs)
        experiment.notes.change(
            f"trainer.max_epochs is {epochs}, as in Lightning where none is set"
        )
