"""Instantiates the user's model, data and callbacks."""

import importlib
import inspect
from functools import cache
from typing import Any

import hydra.utils
import pytorch_lightning as pl
from hydra.errors import InstantiationException
from torch.utils.data import DataLoader

from trainer_app.config import secrets
from trainer_app.config.schema import Config, DataConfig
from trainer_app.data import seeds, source
from trainer_app.errors import Refused


def _locate(path: str, key: str) -> Any:
    """An error inside the user's module is theirs, and keeps its traceback."""
    found: Any = None
    names = path.split(".")
    try:
        for number, name in enumerate(names, 1):
            found = (
                getattr(found, name)
                if number > 1 and hasattr(found, name)
                else importlib.import_module(".".join(names[:number]))
            )
    except ModuleNotFoundError as error:
        if not f"{path}.".startswith(f"{error.name}."):
            raise Refused(
                f"{key}={path} does not import: it needs {error.name}.\nInstall that package."
            ) from None
        why = (
            f"{'.'.join(names[: number - 1])} has no {name}"
            if number > 1
            else f"there is no module {name}"
        )
        raise Refused(
            f"{key}={path} does not import: {why}.\nCheck the spelling; the current directory is importable."
        ) from None
    except (ValueError, TypeError):
        if all(name.isidentifier() for name in names):
            raise
        raise Refused(f"{key}={path} is not a dotted path.\nWrite it as module.Class.") from None
    if not callable(found):
        raise Refused(
            f"{key}={path} is a {type(found).__name__}.\nName a class or a function in it."
        )
    return found


def _check(node: Any, key: str) -> None:
    """Refuses targets that do not import, and arguments that they do not take."""
    children = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    for name, child in children:
        _check(child, f"{key}.{name}")
    if isinstance(node, dict) and isinstance(node.get("_target_"), str):
        target = _locate(node["_target_"], f"{key}._target_")
        try:
            signature = inspect.signature(target)
        except ValueError:  # a built-in
            return
        arguments = {
            name: value
            for name, value in node.items()
            if not (name.startswith("_") and name.endswith("_"))
        }
        try:
            (signature.bind_partial if node.get("_partial_") else signature.bind)(
                *node.get("_args_", ()), **arguments
            )
        except TypeError as error:
            raise Refused(
                f"{key} does not fit {node['_target_']}({', '.join(signature.parameters)}): {error}.\n"
                f"Add an argument with +{key}.NAME=VALUE, or remove one with ~{key}.NAME."
            ) from None


def instantiate(node: dict[str, Any], key: str) -> Any:
    _check(node, key)
    literal = secrets.each_text(secrets.reveal(node), lambda text: text.replace("${", r"\${"))
    try:
        return hydra.utils.instantiate(literal, _convert_="all")
    except InstantiationException as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
    if isinstance(cause, InstantiationException):
        raise Refused(f"Hydra cannot build {key}:\n{cause}")
    raise cause


def _expect(node: dict[str, Any], key: str, cls: type, hint: str) -> Any:
    made = instantiate(node, key)
    if not isinstance(made, cls):
        raise Refused(
            f"{key}._target_={node['_target_']} gives a {type(made).__name__}, not a {cls.__name__}.\n{hint}"
        )
    return made


def model(config: Config) -> pl.LightningModule:
    _check(config.model, "model")  # imports first: a module may draw random numbers as it loads
    seeds.seed_host(config.seed)
    made: pl.LightningModule = _expect(
        config.model,
        "model",
        pl.LightningModule,
        "A plain nn.Module goes in model.net of model=supervised.",
    )
    return made


def callbacks(config: Config) -> list[pl.Callback]:
    hint = "Give a subclass of Lightning's Callback."
    return [
        _expect(node, f"callbacks.{name}", pl.Callback, hint)
        for name, node in config.callbacks.items()
        if node
    ]


class Datasets(pl.LightningDataModule):
    """The data.*_dataset keys as a data module. Each data set is built when it is first asked for."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._data: DataConfig = config.data
        self._seed = config.seed
        self._loader = cache(self._build)
        for split in config.data.datasets:
            setattr(self, f"{split}_dataloader", lambda split=split: self._loaders(split))

    def _loaders(self, split: str) -> Any:
        node = self._data.datasets[split]
        if "_target_" in node:
            return self._loader(split, None)
        return {name: self._loader(split, name) for name, each in node.items() if each}

    def _build(self, split: str, name: str | None) -> DataLoader[Any]:
        node, key, collate = (
            self._data.datasets[split],
            f"data.{split}_dataset",
            self._data.collate_fn,
        )
        node, key = (node, key) if name is None else (node[name], f"{key}.{name}")
        _check(node, key)
        with seeds.preserved():
            seeds.seed_host(
                self._seed
            )  # alike for each, so that two random splits of one data set agree
            dataset = instantiate(node, key)
        source.check_dataset(dataset, key)
        function = (
            instantiate(collate, "data.collate_fn")
            if isinstance(collate, dict)
            else collate and _locate(collate, "data.collate_fn")
        )
        shuffle = split == "train" and not source.is_stream(dataset)
        return DataLoader(dataset, shuffle=shuffle, collate_fn=function or None)


def datamodule(config: Config) -> pl.LightningDataModule | None:
    """None where the model brings its own loaders."""
    if not config.data.module:
        return Datasets(config) if config.data.datasets else None
    _check(config.data.module, "data.module")
    seeds.seed_host(config.seed)
    made: pl.LightningDataModule = _expect(
        config.data.module,
        "data.module",
        pl.LightningDataModule,
        "A data set goes in data.train_dataset.",
    )
    return made
