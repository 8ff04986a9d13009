"""Instantiates the user's model, data and callbacks from their config nodes.

A node is checked before Hydra builds it, so that a mistake in it gets a message that names its key.
"""

import importlib
import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

import hydra.utils
import pytorch_lightning as pl
from hydra.errors import InstantiationException
from torch.utils.data import DataLoader

from trainer_app.config import added_keys, secrets
from trainer_app.config.attribute_dict import AttributeDict
from trainer_app.config.resolver_process import import_module
from trainer_app.config.schema import Config, DataConfig
from trainer_app.data import source
from trainer_app.errors import Refused
from trainer_app.training.arguments import for_hydra
from trainer_app.training.seeding import Seeder

T = TypeVar("T")


def import_modules(config: Config) -> None:
    """Imports the modules that `imports` lists."""
    for name in config.imports:
        import_module(name)


def model(
    config: Config,
    data: pl.LightningDataModule | None,
    seeder: Seeder,
    context: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> pl.LightningModule:
    """Builds the LightningModule in `context`, with initial weights that follow from the seed."""
    # Checking imports the user's code, which may draw random numbers, so it comes before seeding.
    _check_node(config.model, "model")
    for_hydra(config.model, "model", data)  # and so may a link, the first time that it is followed
    seeder.seed_with(config.seed)
    hint = "A plain nn.Module goes in model.net of model=supervised."
    with context():
        return instantiate_as(pl.LightningModule, config.model, "model", hint, data)


def callbacks(config: Config, data: pl.LightningDataModule | None) -> list[pl.Callback]:
    """Builds the callbacks in the config's order, without those that are set to null."""
    hint = "Give a subclass of Lightning's Callback."
    return [
        instantiate_as(pl.Callback, node, f"callbacks.{name}", hint, data)
        for name, node in config.callbacks.items()
        if node
    ]


def datamodule(config: Config, seeder: Seeder) -> pl.LightningDataModule | None:
    """Builds `data.module`, or else a data module from the `data.*_dataset` keys.

    Returns None if the config has neither, which means that the model brings its own loaders.
    """
    if config.data.module:
        _check_node(config.data.module, "data.module")  # before seeding, as for the model
        seeder.seed_with(config.seed)
        hint = "A data set goes in data.train_dataset."
        return instantiate_as(pl.LightningDataModule, config.data.module, "data.module", hint)
    if config.data.datasets:
        return Datasets(config, seeder)
    return None


class Datasets(pl.LightningDataModule):
    """The `data.*_dataset` keys as a data module.

    It has a `*_dataloader` method only for the splits that are set. Each data set is built once,
    when it is first asked for.
    """

    def __init__(self, config: Config, seeder: Seeder) -> None:
        super().__init__()
        self._data: DataConfig = config.data
        self._seed = config.seed
        self._seeder = seeder
        self._cached_loader = cache(self._build_loaders)
        for split in config.data.datasets:
            setattr(self, f"{split}_dataloader", lambda split=split: self._loaders(split))

    def __getattr__(self, name: str) -> Any:
        """Gives the data sets by their keys, as in `${datamodule:train_dataset.classes}`."""
        split = name.removesuffix("_dataset")
        if split == name or split not in self._data.datasets:
            raise AttributeError(f"the data has no {name}")
        loaders = self._loaders(split)
        if isinstance(loaders, dict):
            return AttributeDict({key: loader.dataset for key, loader in loaders.items()})
        return loaders.dataset

    def _loaders(self, split: str) -> Any:
        """Returns the split's loader, or a dict of loaders if it has several named data sets."""
        node = self._data.datasets[split]
        if "_target_" in node:
            return self._cached_loader(split, None)
        return {name: self._cached_loader(split, name) for name, child in node.items() if child}

    def _build_loaders(self, split: str, name: str | None) -> Any:
        """Returns one node's loader, or a dict of loaders if it makes a dict of data sets."""
        node = self._data.datasets[split]
        key = f"data.{split}_dataset"
        if name is not None:
            node = node[name]
            key = f"{key}.{name}"
        _check_node(node, key)  # before seeding, as for the model
        with self._seeder.preserved():
            # Every data set gets the same seed, so that two random splits of one data set agree.
            self._seeder.seed_with(self._seed)
            built = instantiate(node, key)
        if type(built) is dict and built and name is None and split in ("val", "test"):
            return {
                part: self._loader(each, split, f"{key}.{part}") for part, each in built.items()
            }
        return self._loader(built, split, key)

    def _loader(self, dataset: Any, split: str, key: str) -> DataLoader[Any]:
        source.check_dataset(dataset, key)
        collate_fn = self._build_collate_fn()
        has_own_order = source.is_stream(dataset) or getattr(dataset, "has_own_order", False)
        shuffle = split == "train" and not has_own_order
        return DataLoader(dataset, shuffle=shuffle, collate_fn=collate_fn or None)

    def _build_collate_fn(self) -> Any:
        """Returns what `data.collate_fn` gives, which is a node, a dotted path or nothing."""
        setting = self._data.collate_fn
        if isinstance(setting, dict):
            return instantiate(setting, "data.collate_fn")
        if setting:
            return _import_callable(setting, "data.collate_fn")
        return None


def instantiate(node: dict[str, Any], key: str, data: object | None = None) -> Any:
    """Checks and builds the config node at `key`, with its secrets filled in.

    `data` is the data module that its links lead to. An error in the user's code is raised as it
    is, without Hydra's wrapping.
    """
    _check_node(node, key)
    if isinstance(node.get("_target_"), str):
        node = _without_untaken_defaults(node, _import_callable(node["_target_"], key))
    prepared = for_hydra(secrets.reveal(node), key, data)
    try:
        return hydra.utils.instantiate(prepared)
    except InstantiationException as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
    # These are raised outside the `except`, so that Hydra's error does not become their context.
    if isinstance(cause, InstantiationException):
        raise Refused(f"Hydra cannot build {key}:\n{cause}")
    raise cause


def instantiate_as(
    cls: type[T], node: dict[str, Any], key: str, hint: str, data: object | None = None
) -> T:
    """Builds a node, and refuses the result with the hint unless it is an instance of `cls`."""
    instance = instantiate(node, key, data)
    if not isinstance(instance, cls):
        raise Refused(
            f"{key}._target_={node['_target_']} gives a {type(instance).__name__}, "
            f"not a {cls.__name__}.\n{hint}"
        )
    return instance


def _check_node(node: Any, key: str) -> None:
    """Refuses any target in a node that does not import, or does not take its arguments."""
    if isinstance(node, list):
        for number, child in enumerate(node):
            _check_node(child, f"{key}.{number}")
    elif isinstance(node, dict):
        if node.get("_recursive_") is not False:  # else the user's code completes and builds them
            for name, child in node.items():
                _check_node(child, f"{key}.{name}")
        if isinstance(node.get("_target_"), str):
            target = _import_callable(node["_target_"], f"{key}._target_")
            _check_arguments(target, _without_untaken_defaults(node, target), key)


def _without_untaken_defaults(node: dict[str, Any], target: Callable[..., Any]) -> dict[str, Any]:
    """Leaves out what a recipe's config has gained, for a class that was written before that."""
    kept = added_keys.without_defaults(node)
    if len(kept) == len(node):
        return node
    parameters = inspect.signature(target).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return node
    return {name: value for name, value in node.items() if name in kept or name in parameters}


def _check_arguments(target: Callable[..., Any], node: dict[str, Any], key: str) -> None:
    try:
        signature = inspect.signature(target)
    except ValueError:  # A built-in may have none.
        return
    arguments = {name: value for name, value in node.items() if not _is_hydra_keyword(name)}
    bind = signature.bind
    if node.get("_partial_"):
        bind = signature.bind_partial
    try:
        bind(*node.get("_args_", ()), **arguments)
    except TypeError as error:
        fix = f"Add an argument with +{key}.NAME=VALUE, or remove one with ~{key}.NAME."
        if unexpected := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            name = f"{key}.{unexpected[1]}"
            fix = f"Leave +{name} out, or if a file sets it, remove it with ~{name}."
        raise Refused(
            f"{key} does not fit {node['_target_']}({', '.join(signature.parameters)}): {error}.\n"
            f"{fix}"
        ) from None


def _is_hydra_keyword(name: str) -> bool:
    return name.startswith("_") and name.endswith("_")


def _import_callable(path: str, key: str) -> Callable[..., Any]:
    """Returns the class or function at a dotted path, which is the value of the config's `key`.

    Any other error inside the user's module is not a refusal, and keeps its traceback.
    """
    names = path.split(".")
    target: Any = None
    for depth, name in enumerate(names):
        try:
            if depth > 0 and hasattr(target, name):
                target = getattr(target, name)
            else:
                target = importlib.import_module(".".join(names[: depth + 1]))
        except ModuleNotFoundError as error:
            raise _does_not_import(path, key, depth, error) from None
        except (ValueError, TypeError):
            if all(part.isidentifier() for part in names):
                raise
            raise Refused(
                f"{key}={path} is not a dotted path.\nWrite it as module.Class."
            ) from None
    if not callable(target):
        raise Refused(
            f"{key}={path} is a {type(target).__name__}.\nName a class or a function in it."
        )
    return target


def _does_not_import(path: str, key: str, depth: int, error: ModuleNotFoundError) -> Refused:
    """Returns the refusal for a dotted path whose name number `depth`, from 0, failed to import."""
    is_part_of_path = f"{path}.".startswith(f"{error.name}.")
    if not is_part_of_path:
        return Refused(
            f"{key}={path} does not import: it needs {error.name}.\nInstall that package."
        )
    names = path.split(".")
    if depth == 0:
        reason = f"there is no module {names[0]}"
    else:
        reason = f"{'.'.join(names[:depth])} has no {names[depth]}"
    return Refused(
        f"{key}={path} does not import: {reason}.\n"
        "Check the spelling; the current directory is importable."
    )
