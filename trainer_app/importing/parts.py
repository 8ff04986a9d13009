"""Finds the module, the data module and the rest in a config, by their classes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger

from trainer_app.config.kinds import is_node
from trainer_app.errors import Refused
from trainer_app.importing import classes
from trainer_app.importing.notes import Notes
from trainer_app.importing.sources.source import Source
from trainer_app.importing.tree import Key, Tree, Unresolved, children, dotted, is_within, walk

_BASES = {
    "module": pl.LightningModule,
    "data": pl.LightningDataModule,
    "trainer": pl.Trainer,
    "callback": pl.Callback,
    "logger": Logger,
}
# Where a node's class is unknown, as for a function without a return type, its key decides.
_USUAL_KEYS = {
    "module": ("model", "module", "lightning_module", "pl_module", "lit_module", "task", "system"),
    "data": ("data", "datamodule", "data_module"),
    "trainer": ("trainer",),
    "callback": ("callbacks",),
    "logger": ("logger", "loggers"),
}
_SEED_NAMES = ("seed", "seed_everything", "random_seed", "manual_seed", "rng_seed")


@dataclass
class Parts:
    """The keys of a config's parts."""

    module: Key
    data: Key | None = None
    trainer: Key | None = None
    seed: Key | None = None
    callbacks: list[Key] = field(default_factory=list)
    loggers: list[Key] = field(default_factory=list)


def target_of(tree: Tree, key: Key) -> Any:
    """Returns the class or function that a node names, or raises `DoesNotImport`."""
    try:
        return classes.load(tree.resolve((*key, "_target_")))
    except Unresolved as error:
        raise classes.DoesNotImport(str(error)) from None


def class_of(tree: Tree, key: Key | None) -> type | None:
    """Returns the class of what a node builds, if that can be told."""
    if key is None or not is_node(tree.get(key)):
        return None
    try:
        return classes.product(target_of(tree, key))
    except classes.DoesNotImport:
        return None


def find(source: Source, notes: Notes) -> Parts:
    """Returns the parts. A config without a module, or with two, is refused."""
    tree = source.tree
    found: dict[str | None, list[Key]] = {role: [] for role in (*_BASES, None)}
    for key, role in _nodes(tree, ()):
        found[role].append(key)
    modules = _outermost(tree, found["module"])
    if not modules:
        raise _no_module(source, [key for keys in found.values() for key in keys])
    parts = Parts(_only(modules, "LightningModule", source))
    if data_modules := _outermost(tree, found["data"]):
        parts.data = _only(data_modules, "LightningDataModule", source)
    parts.trainer = next(iter(found["trainer"]), None) or _plain_trainer_settings(tree)
    parts.seed = _seed(tree)
    parts.callbacks = _chosen(tree, found["callback"], (*(parts.trainer or ()), "callbacks"))
    parts.loggers = _chosen(tree, found["logger"], (*(parts.trainer or ()), "logger"))
    for key in found[None]:
        _check_is_not_a_broken_part(tree, key, notes)
    for key in filter(None, (parts.module, parts.data)):
        _check_imports(tree, key)
    return parts


def _nodes(tree: Tree, key: Key) -> Iterator[tuple[Key, str | None]]:
    """Yields the nodes that are not an argument of a part, with their roles."""
    value = tree.get(key)
    if key and is_node(value):
        role = role_of(tree, key)
        yield key, role
        if role != "trainer":
            return
    for name, _ in children(value):
        yield from _nodes(tree, (*key, name))


def has_class_for(tree: Tree, role: str) -> bool:
    """Returns whether a node's class makes it the `module` or the `data`."""
    return any(found == role and class_of(tree, key) for key, found in _nodes(tree, ()))


def role_of(tree: Tree, key: Key) -> str | None:
    """Returns which part a node is, such as `module` or `callback`."""
    if cls := class_of(tree, key):
        return next((role for role, base in _BASES.items() if issubclass(cls, base)), None)
    for role, names in _USUAL_KEYS.items():
        is_in_a_list = role in ("callback", "logger") and len(key) > 1 and key[-2] in names
        if key[-1] in names or is_in_a_list:
            return role
    return None


def _outermost(tree: Tree, keys: list[Key]) -> list[Key]:
    """Drops those that another one takes as an argument, and those that a key does not choose."""
    arguments = {
        tree.origin(inner) for key in keys for inner, _ in walk(tree.get(key), key) if inner != key
    }
    keys = [key for key in keys if key not in arguments]
    aliases = [tree.origin((name,)) for name in tree.root if isinstance(tree.root[name], str)]
    return [key for key in keys if key in aliases] or keys


def _chosen(tree: Tree, keys: list[Key], argument: Key) -> list[Key]:
    """Where the Trainer's argument refers to some of the nodes, drops those that it does not."""
    places = [tree.origin(key) for key, _ in walk(tree.get(argument), argument)]
    if not any(place in keys and not is_within(place, argument) for place in places):
        return keys
    return [key for key in keys if key in places]


def _only(keys: list[Key], kind: str, source: Source) -> Key:
    if len(keys) == 1:
        return keys[0]
    listed = " and ".join(f"{dotted(key)} ({source.tree.get(key)['_target_']})" for key in keys)
    removal = f"'~{dotted(keys[-1])}'" if source.is_hydra else f"{dotted(keys[-1])}=null"
    raise Refused(
        f"{source.path} has {len(keys)} {kind}s: {listed}.\n"
        f"Leave one, by adding an override such as {removal} to this command."
    )


def _no_module(source: Source, nodes: list[Key]) -> Refused:
    found = [f"{dotted(key)} ({_describe(source.tree, key)})" for key in nodes]
    if not found:
        found = [str(name) for name, value in source.tree.root.items() if value]
    if source.is_hydra:
        fix = "Choose its group, or add its class to this command: +model._target_=my.Module."
    else:
        fix = "Add its class to this command: model.class_path=my.Module."
    listed = ", ".join(found) or "nothing"
    return Refused(f"{source.path} has no LightningModule. It has: {listed}.\n{fix}")


def _describe(tree: Tree, key: Key) -> str:
    path = tree.get(key)["_target_"]
    try:
        target_of(tree, key)
    except classes.DoesNotImport as error:
        return f"{path}, which does not import: {error}"
    return path


def _check_imports(tree: Tree, key: Key) -> None:
    try:
        target_of(tree, key)
    except classes.DoesNotImport as error:
        raise Refused(
            f"{dotted(key)} is {tree.get(key)['_target_']}, which does not import: {error}.\n"
            "Run this command in the project's folder, with the project's packages installed."
        ) from None


def _check_is_not_a_broken_part(tree: Tree, key: Key, notes: Notes) -> None:
    try:
        target_of(tree, key)
    except classes.DoesNotImport as error:
        notes.warn(
            f"{dotted(key)} is {tree.get(key)['_target_']}, which does not import: {error}.\n"
            "If it is a data module, a callback or a logger, mend that and import again."
        )


def _plain_trainer_settings(tree: Tree) -> Key | None:
    """Returns the mapping that the script unpacks, as in `Trainer(**cfg.trainer)`."""
    arguments = set(classes.parameters(pl.Trainer)) | {"gpus"}
    nodes = [key for key, value in walk(tree.root) if key and is_node(value)]
    best: tuple[tuple[bool, int], Key | None] = ((False, 1), None)
    for key, value in walk(tree.root):
        if not key or not isinstance(value, dict) or any(is_within(key, node) for node in nodes):
            continue
        count = len(arguments & set(value))
        score = (count > 0 and "trainer" in dotted(key), count)
        if score > best[0]:
            best = (score, key)
    return best[1]


def _seed(tree: Tree) -> Key | None:
    """Returns the seed's key: at the top, or in a section on training."""
    sections = [name for name in tree.root if name in ("train", "training", "run", "general")]
    for section in [(), *((name,) for name in sections)]:
        for name in _SEED_NAMES:
            if tree.has((*section, name)):
                return (*section, name)
    return None
