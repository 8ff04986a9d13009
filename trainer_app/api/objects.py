"""Checks the objects that a call was given, and puts them into its config."""

import copy
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from omegaconf import DictConfig, open_dict
from torch.utils.data import DataLoader, Dataset

from trainer_app.api.description import describe
from trainer_app.commands.job import key_of, split
from trainer_app.config.kinds import SPLITS
from trainer_app.errors import Refused
from trainer_app.given import TARGET, is_named_in

CUSTOM_DATA = "data=custom"
_DATA_KEYS = ("data.module", "data.collate_fn", *(f"data.{name}_dataset" for name in SPLITS))
_WHOLE_CONFIGS = ("experiment", "config_from", "data")  # each says which data to use


@dataclass(frozen=True)
class _LastRun:
    """How an object was described when its last run began, and when that ended."""

    run_dir: Path
    before: dict[str, Any]
    after: dict[str, Any]


_last_runs: dict[int, _LastRun] = {}  # by the ids of objects that are alive


class GivenObjects:
    """The model, the data and the callbacks of one call.

    Attributes:
        by_key: The objects by their keys in the config. The data is there after `describe_in`.
        argument_names: The arguments of `run` that were given.
    """

    def __init__(self, model: Any, data: Any, callbacks: Iterable[Any]) -> None:
        self.model = model
        self.by_key: dict[str, Any] = {}
        self._data = _checked_splits(data)
        self._descriptions: dict[str, dict[str, Any]] = {}
        if model is not None:
            _check_model(model)
            self.by_key["model"] = model
        self.callbacks = _listed_callbacks(callbacks)
        for callback in self.callbacks:
            key = f"callbacks.given_{type(callback).__name__}"
            while key in self.by_key:
                key += "_"
            self.by_key[key] = callback
        arguments = {"model": model, "data": data, "callbacks": self.callbacks or None}
        self.argument_names = [name for name, value in arguments.items() if value is not None]

    def with_config_groups(self, arguments: list[str]) -> list[str]:
        """Returns the arguments with the config groups that suit the objects.

        It refuses an override that an object would leave without effect.
        """
        _, overrides = split(arguments)
        keys = [key_of(override) for override in overrides]
        added = []
        if self.model is not None:
            _refuse_overrides(overrides, "model", ["model"], allowed="model=custom")
            added.append("model=custom")
        if self._data is not None:
            if not _has_datasets(self._data):
                _refuse_overrides(overrides, "data", _DATA_KEYS)
            if "data" not in keys and "config_from" not in keys:  # it would drop that run's batch
                added.append(CUSTOM_DATA)
        elif self.model is not None and not any(key in _WHOLE_CONFIGS for key in keys):
            uses_saved_data = {"command=evaluate", "command=predict", "command=export"}
            if uses_saved_data.isdisjoint(overrides):
                added.append(CUSTOM_DATA)  # the model's own loaders, and not the built-in text
        return arguments + [override for override in added if override not in overrides]

    def describe_in(self, composed: DictConfig) -> None:
        """Puts a node for each object into the config, in place of what that had there."""
        with open_dict(composed):
            if self._data is not None:
                self._place_data(composed)
            for key, value in self.by_key.items():
                self._descriptions[key] = _description(value, composed.get("run_dir"))
                section, _, name = key.rpartition(".")
                parent = composed[section] if section else composed
                parent[name] = {"_target_": TARGET, "key": key, **self._descriptions[key]}
            if self.model is not None and composed.name == "custom":
                composed.name = type(self.model).__name__

    def remember(self, run_dir: Path | None) -> None:
        """Notes what the run has changed in the objects, so that they can go on with it."""
        if run_dir is None:
            return
        for key, value in self.by_key.items():
            if key not in ("model", "data.module"):
                continue
            if id(value) not in _last_runs:
                weakref.finalize(value, _last_runs.pop, id(value), None)
            before = self._descriptions[key]
            _last_runs[id(value)] = _LastRun(run_dir.resolve(), before, describe(value))

    def _place_data(self, composed: DictConfig) -> None:
        data = self._data
        is_module = _is_lightnings(data, "LightningDataModule")
        by_split = data
        if not is_module and not _is_by_split(data):
            only_split = {"evaluate": composed.split, "predict": "predict"}
            by_split = {only_split.get(composed.command, "train"): data}

        if _has_datasets(data):
            composed.data.module = None
            self.by_key |= {f"data.{name}_dataset": value for name, value in by_split.items()}
            return
        for key in _DATA_KEYS:
            composed.data[key.removeprefix("data.")] = None
        if not is_module:
            _check_loaders(by_split)
            data = GivenLoaders(by_split, self.model)
        self.by_key["data.module"] = data


def with_given_data(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Returns a run's data section, with the data that this call's own section stands for."""
    data = dict(saved)
    for key in _DATA_KEYS:
        name = key.removeprefix("data.")
        if own["module"] or name == "module" or own[name] or is_named_in(saved.get(name)):
            data[name] = own[name]
    return data


class GivenLoaders(pl.LightningDataModule):
    """DataLoaders as a data module. As in Lightning, the model's own serve the other splits."""

    def __init__(self, loaders: Mapping[str, Any], model: Any) -> None:
        super().__init__()
        self.loaders = loaders
        for name in SPLITS:
            method = f"{name}_dataloader"
            if name in loaders:
                setattr(self, method, partial(_copied, loaders[name]))
            elif model is not None and not _is_lightnings_code(getattr(model, method)):
                setattr(self, method, getattr(model, method))


def _copied(loaders: Any) -> Any:
    """Returns loaders whose settings a run may change, without changing the caller's."""
    if isinstance(loaders, dict):
        return {name: _copied(loader) for name, loader in loaders.items()}
    if isinstance(loaders, list | tuple):
        return [_copied(loader) for loader in loaders]
    return copy.copy(loaders)


def _description(value: Any, run_dir: str | None) -> dict[str, Any]:
    """Describes an object. What this very run has changed in it does not count as a change."""
    if isinstance(value, GivenLoaders):
        return describe(value.loaders.get("train", next(iter(value.loaders.values()))))
    now = describe(value)
    last = _last_runs.get(id(value))
    if last is None or run_dir is None or last.run_dir != Path(run_dir).expanduser().resolve():
        return now
    changed_since = {name: entry for name, entry in now.items() if last.after.get(name) != entry}
    return last.before | changed_since


def _is_lightnings(value: Any, class_name: str) -> bool:
    """Returns whether an object is of that class of Lightning, under either package's name."""
    return any(
        cls.__name__ == class_name and _is_lightnings_code(cls) for cls in type(value).__mro__
    )


def _is_lightnings_code(code: Any) -> bool:
    module = getattr(code, "__module__", None) or ""
    return module.startswith(("pytorch_lightning.", "lightning.pytorch."))


def _kind(value: Any) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}, and not an instance"
    return f"a {type(value).__name__}"


def _check_model(model: Any) -> None:
    if not _is_lightnings(model, "LightningModule"):
        fix = "Give a LightningModule."
        if type(model).__name__ == "OptimizedModule":
            fix = "Give the LightningModule itself, and add trainer.compile=true."
        raise Refused(f"model is {_kind(model)}.\n{fix}")


def _listed_callbacks(callbacks: Any) -> list[Any]:
    if callbacks is None:
        return []
    if not isinstance(callbacks, Iterable):
        callbacks = [callbacks]
    listed = list(callbacks)
    for callback in listed:
        if not _is_lightnings(callback, "Callback"):
            raise Refused(f"callbacks holds {_kind(callback)}.\nGive Lightning callbacks.")
    return listed


def _checked_splits(data: Any) -> Any:
    """Returns a dict of splits without those that are None, and refuses a misspelt one.

    It would otherwise count as several training loaders, and so be trained on.
    """
    if not isinstance(data, Mapping) or not any(name in SPLITS for name in data):
        return data
    for name in data:
        if name not in SPLITS:
            raise Refused(
                f"data has the key {name!r}, but the splits are {', '.join(SPLITS)}.\n"
                'Rename it. Give several loaders of one split as {"train": {...}}.'
            )
    return {name: value for name, value in data.items() if value is not None}


def _is_by_split(data: Any) -> bool:
    return isinstance(data, Mapping) and bool(data) and all(name in SPLITS for name in data)


def _has_datasets(data: Any) -> bool:
    if _is_by_split(data):
        return all(map(_is_dataset, data.values()))
    return _is_dataset(data)


def _is_dataset(value: Any) -> bool:
    """A list or a tensor may as well hold batches, so it does not count."""
    if isinstance(value, Dataset):
        return True
    if isinstance(value, type | str | list | tuple | Mapping | torch.Tensor):
        return False
    return hasattr(value, "__getitem__") and hasattr(value, "__len__")


def _check_loaders(loaders: Any) -> None:
    members = loaders.values() if isinstance(loaders, Mapping) else loaders
    if isinstance(loaders, Mapping | list | tuple) and members:
        for member in members:
            _check_loaders(member)
    elif not isinstance(loaders, DataLoader) and not _is_lightnings(loaders, "CombinedLoader"):
        raise Refused(
            f"data holds {_kind(loaders)}.\nGive a LightningDataModule, a DataLoader or a Dataset; "
            'or a dict such as {"train": ..., "val": ...}, of DataLoaders alone or Datasets alone.'
        )


def _refuse_overrides(
    overrides: list[str], argument: str, keys: Iterable[str], allowed: str = ""
) -> None:
    for override in overrides:
        typed_key = key_of(override)
        if override != allowed and any(f"{typed_key}.".startswith(f"{key}.") for key in keys):
            raise Refused(
                f"{typed_key} is set, but {argument} is given as an object, which is built already."
                "\nSet that on the object, or leave the object out."
            )
