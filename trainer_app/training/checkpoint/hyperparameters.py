"""Decides which hyperparameters a run's checkpoints hold, and puts the others back for an export.

A checkpoint opens with `weights_only=True` wherever the rest of it allows, so it leaves out the
hyperparameters that are Python objects. An export builds those again from the config. One that has
changed since it was built, such as a fitted normaliser, is kept as bytes that only an export reads.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypedDict

from omegaconf import DictConfig, OmegaConf
from pytorch_lightning.utilities.parsing import is_picklable

from trainer_app.errors import Refused
from trainer_app.training.checkpoint import load_guard, objects, plain, snapshot, state
from trainer_app.training.checkpoint.load_guard import Owner
from trainer_app.training.checkpoint.sharded import objects as sharded_objects
from trainer_app.training.project import Project

KEY = "trainer_app_hyperparameters"  # holds a `LeftOut` under Lightning's key for each owner
_BY_ATTRIBUTE = "AttributeDict"  # as `hparams_type`, any text has Lightning pass that class


class LeftOut(TypedDict):
    """What a checkpoint lacks of one owner's hyperparameters. These names are the stored format."""

    names: list[str]
    changed: dict[str, objects.Pickled]  # those that are no longer as they were built
    untracked: list[str]  # those that could not be pickled, and so may have changed unseen
    argument: str | None  # Lightning's `hparams_name`, which a guard may have had to remove


def _owners(project: Project) -> list[Owner]:
    return [owner for owner in (project.module, project.datamodule) if owner is not None]


def _as_dict(values: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(values, DictConfig):
        return dict(values)
    missing = {name: "???" for name in values if OmegaConf.is_missing(values, name)}
    return {str(name): missing.get(name) or values[name] for name in values}


def _write(checkpoint: dict[str, Any], owner: Owner, values: dict[str, Any]) -> list[str]:
    """Puts the hyperparameters into the checkpoint. Returns the names of those with a mask."""
    if values or owner.CHECKPOINT_HYPER_PARAMS_KEY in checkpoint:
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = values
    checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)
    if load_guard.argument_for_all(checkpoint, owner):
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = _BY_ATTRIBUTE
    return [name for name, value in values.items() if plain.has_masks(value)]


def _split(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values that are plain, converted and masked, and the others."""
    converted = {}
    for name, value in values.items():
        with suppress(plain.NotPlain):
            converted[name] = plain.convert(value)
    return converted, {name: value for name, value in values.items() if name not in converted}


# Saving


class Simplifier:
    """Rewrites the hyperparameters in each checkpoint. Make it before any hook has run."""

    def __init__(self, project: Project) -> None:
        self._owners = [_OwnerSimplifier(owner) for owner in _owners(project)]

    def simplify(self, checkpoint: dict[str, Any]) -> list[str]:
        """Changes the checkpoint in place, and returns the names that loading it will need."""
        return [name for owner in self._owners for name in owner.simplify(checkpoint)]


class _OwnerSimplifier:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        _, self._first_objects = _split(_as_dict(owner.hparams))
        self._first_states = {
            name: objects.dump(value, owner) for name, value in self._first_objects.items()
        }

    def simplify(self, checkpoint: dict[str, Any]) -> list[str]:
        owner = self._owner
        values = _as_dict(checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY, {}))
        dropped_by_lightning = {
            name: value
            for name, value in self._first_objects.items()
            if name not in values and not is_picklable(value)
        }
        kept, left_out = _split(values | dropped_by_lightning)
        if left_out and _holds_other_objects(checkpoint):  # so leaving these out gains nothing
            for name, value in list(left_out.items()):
                if pickled := objects.dump(value):
                    kept[name] = objects.load(pickled)  # a copy, without any autograd graph
                    del left_out[name]
        masked = _write(checkpoint, owner, kept)
        if not left_out and not masked:
            return []

        record = self._describe(checkpoint, left_out)
        checkpoint.setdefault(KEY, {})[owner.CHECKPOINT_HYPER_PARAMS_KEY] = record
        is_one_argument = load_guard.argument_for_all(checkpoint, owner)
        fix = ""
        if not masked and not dropped_by_lightning:  # which an export would lack as well
            fix = _export_advice(record)
        load_guard.add(checkpoint, owner, left_out, masked, fix)
        return [
            str(name)
            for name, value in left_out.items()
            if is_one_argument or load_guard.is_needed(owner, name, value)
        ]

    def _describe(self, checkpoint: dict[str, Any], left_out: dict[str, Any]) -> LeftOut:
        argument = checkpoint.get(self._owner.CHECKPOINT_HYPER_PARAMS_NAME)
        record = LeftOut(names=list(left_out), changed={}, untracked=[], argument=argument)
        for name, value in left_out.items():
            first = self._first_states.get(name)
            now = objects.dump(value, self._owner)
            if now is None:
                record["untracked"].append(name)
            elif first is None or not objects.are_same(first, now):
                record["changed"][name] = now
        return record


def _export_advice(record: LeftOut) -> str:
    command = "trainer-app command=export ckpt_path=PATH"
    if record["changed"]:
        command += " trust_checkpoint=true"
    return f"run `{command}` and load, with weights_only=False, the run folder's export/model.ckpt"


def _holds_other_objects(checkpoint: dict[str, Any]) -> bool:
    """Returns whether `weights_only=True` refuses the checkpoint, whatever its hyperparameters."""
    others = {
        key: value
        for key, value in checkpoint.items()
        if key not in (KEY, state.KEY)
        and not str(key).endswith(("hyper_parameters", "hparams_type"))
    }
    # Unlike torch.save, this does not gather the sharded tensors that an object holds.
    pickled, _ = sharded_objects.dump([snapshot.map_tensors(others, lambda tensor: None)])
    return bool(sharded_objects.needing_trust(pickled))


# Exporting


@dataclass
class Completion:
    """The names of the hyperparameters that an export has to say something about."""

    untracked: list[str] = field(default_factory=list)  # built anew, and may have changed
    lacking: list[str] = field(default_factory=list)  # the export asks for these too


def complete(checkpoint: dict[str, Any], project: Project, trust: bool) -> Completion:
    """Gives a checkpoint all its hyperparameters, in place. `project` is newly built.

    Whatever the checkpoint holds comes first, since training may have changed it.
    """
    completion = Completion()
    records = checkpoint.pop(KEY, {})
    for owner in _owners(project):
        record = records.get(owner.CHECKPOINT_HYPER_PARAMS_KEY)
        _complete_owner(checkpoint, owner, record, trust, completion)
    return completion


def _complete_owner(
    checkpoint: dict[str, Any],
    owner: Owner,
    record: LeftOut | None,
    trust: bool,
    completion: Completion,
) -> None:
    built = _as_dict(owner.hparams)
    values = _as_dict(checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY, {}))
    if record is None:  # An earlier release kept no record of what it left out.
        names = [name for name in built if name not in values and not plain.is_plain(built[name])]
        argument = checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_NAME)
        record = LeftOut(names=names, changed={}, untracked=names, argument=argument)
    lacking = {}
    for name in record["names"]:
        try:
            values[name] = _recover(name, record, built, owner, trust)
        except KeyError:  # A hook had added layers to it.
            lacking[name] = built.get(name)
    if record["argument"]:
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = record["argument"]

    kept, others = _split(values)
    lacking |= {name: value for name, value in others.items() if not objects.can_be_saved(value)}
    kept |= {name: value for name, value in others.items() if name not in lacking}
    masked = _write(checkpoint, owner, kept)
    for name in kept.keys() - others.keys():
        kept[name] = _in_the_class_of(built.get(name), kept[name])
    load_guard.add(checkpoint, owner, lacking, masked, fix="")
    if isinstance(owner.hparams, DictConfig) and not others:
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = DictConfig
    completion.untracked += [name for name in record["untracked"] if name not in lacking]
    completion.lacking += [*lacking, *masked]


def _recover(name: str, record: LeftOut, built: dict[str, Any], owner: Owner, trust: bool) -> Any:
    """Returns a hyperparameter that the checkpoint has left out."""
    if name in record["changed"]:
        if not trust:
            raise Refused(
                f"the hyperparameter {name} is a Python object that changed during the run, and "
                "loading it can run code.\nIf you trust the checkpoint, add trust_checkpoint=true."
            )
        return objects.load(record["changed"][name], owner)
    if name not in built:
        raise Refused(
            f"the checkpoint leaves out the hyperparameter {name}, and {type(owner).__name__} "
            "is not built with one.\nGive the model and the data that it was trained with."
        )
    return built[name]


def _in_the_class_of(built: Any, value: Any) -> Any:
    """Returns plain data as the kind of mapping that the constructor was given."""
    if OmegaConf.is_config(built) and isinstance(value, dict | list):
        return plain.to_omegaconf(value)
    if plain.is_read_by_attribute(built) and type(value) is dict:  # from an earlier release
        return plain.convert(value, by_attribute=True)
    return value
