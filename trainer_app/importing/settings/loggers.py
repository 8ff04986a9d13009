"""Maps W&B, TensorBoard and CSV loggers to the built-in ones, and copies any other."""

from pytorch_lightning import loggers as stock

from trainer_app.config.schema import LoggerConfig, declared_fields
from trainer_app.importing import classes
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.parts import Parts, class_of
from trainer_app.importing.settings import nodes
from trainer_app.importing.settings.callbacks import name_for
from trainer_app.importing.tree import Key, Unresolved

_OUR_KEYS = ["chosen", *(field.name for field in declared_fields(LoggerConfig))]
_BUILT_IN: dict[type, str] = {stock.WandbLogger: "wandb", stock.TensorBoardLogger: "tensorboard"}


def add(experiment: Experiment, parts: Parts) -> None:
    """Chooses the loggers, and sets the `logger` keys."""
    for key in parts.loggers:
        cls = class_of(experiment.source, key)
        if cls is stock.CSVLogger:
            experiment.leave_out(key, "every run writes metrics.csv", "CSVLogger")
        elif cls in _BUILT_IN and _BUILT_IN[cls] not in experiment.loggers:
            experiment.loggers.append(_BUILT_IN[cls])
            _add_built_in(experiment, key, cls)
        else:
            taken = [*_OUR_KEYS, *experiment.tree.get(("logger",), {})]
            nodes.copy_node(experiment, key, ("logger", name_for(experiment, key, taken)))

    setting = None
    if parts.trainer:
        setting = experiment.source.get((*parts.trainer, "logger"), None)
        if isinstance(setting, bool):
            experiment.account_for((*parts.trainer, "logger"))
    code = classes.code(class_of(experiment.source, parts.module))
    if not parts.loggers and setting is not False and "logger.experiment" in code:
        experiment.loggers.append("tensorboard")
        experiment.notes.change(
            "the logger is TensorBoard, Lightning's default: the module calls it"
        )


def _add_built_in(experiment: Experiment, key: Key, cls: type) -> None:
    experiment.account_for(key)
    for name, value in nodes.arguments(experiment.source.get(key)).items():
        if value in (None, "", []) or nodes.is_default(cls, name, value):
            continue
        if cls is stock.WandbLogger and name in ("project", "entity", "tags", "mode"):
            if _is_set(experiment, (*key, name)):
                experiment.copy((*key, name), ("logger", name))
        elif cls is stock.WandbLogger and name == "offline":
            if experiment.value((*key, name)):
                experiment.set(("logger", "mode"), "offline")
        else:
            reason = (
                f"logger={_BUILT_IN[cls]} goes by the run's name and folder, and has no such key"
            )
            experiment.leave_out((*key, name), reason, f"{cls.__name__}.{name}")


def _is_set(experiment: Experiment, key: Key) -> bool:
    try:
        return bool(experiment.source.resolve(key))
    except Unresolved:  # It may need a variable that is only set for training.
        return True
