"""Reads a LightningCLI YAML file, with what its script and the overrides add."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger

from trainer_app.config import resolving
from trainer_app.errors import Refused
from trainer_app.importing import classes
from trainer_app.importing.notes import Notes
from trainer_app.importing.sources import cli_links, cli_script
from trainer_app.importing.sources.cli_merging import (
    Merger,
    as_list,
    nested,
    parse_overrides,
    without_sections,
)
from trainer_app.importing.sources.cli_script import CliScript
from trainer_app.importing.sources.cli_values import Converter, as_partial
from trainer_app.importing.sources.python_files import ProjectFiles, PythonFile
from trainer_app.importing.sources.source import Source
from trainer_app.importing.tree import (
    REFERENCE,
    Tree,
    dotted,
    is_interpolation,
    reference_to,
    referred_key,
    walk,
)

_OTHER_COMMANDS = ("validate", "test", "predict")
_BASES = {
    "model": pl.LightningModule,
    "data": pl.LightningDataModule,
    "optimizer": torch.optim.Optimizer,
    "lr_scheduler": torch.optim.lr_scheduler.LRScheduler,
}


def read(
    path: Path, overrides: list[str], files: ProjectFiles, file: PythonFile | None, notes: Notes
) -> Source:
    """Returns the config that `fit` would get, with each object as a `_target_` node."""
    merger = Merger(path)
    pairs = parse_overrides(overrides)
    layers = [_read_file(path.name, merger, notes)]
    typed_keys = []
    for key, value in pairs:
        if key in ("config", "c"):
            layers.append(_read_file(value, merger, notes))
        else:
            layers.append(nested(key.removeprefix("fit."), value))
            typed_keys.append(tuple(without_sections(key.removeprefix("fit."))))

    script = _choose_script(_merged(layers, merger), files, file, merger)
    for warning in script.warnings:
        notes.warn(warning)
    if not script.interpolates:
        layers[0] = resolving.escape(layers[0])
    defaults = [nested(key, value) for key, value in script.defaults]
    default_files = [name for name in script.default_files if Path(name).expanduser().is_file()]
    defaults += [_read_file(name, merger, notes) for name in default_files]
    content = _merged([*defaults, *layers], merger)
    if script.seed is not None and isinstance(content.get("seed_everything"), bool | None):
        content["seed_everything"] = script.seed  # LightningCLI keeps a seed that is set already.

    source = Source(path, is_hydra=False, tree=Tree({}), script=script.file)
    _convert(content, script, Converter(merger, files, script.file), source)
    for link in script.links:
        cli_links.apply(link, source.tree, typed_keys, notes)
    if not script.file:
        notes.warn(
            "no file that calls LightningCLI was found, so its links and defaults are unknown.\n"
            "If it has any, import again with script=PATH."
        )
    return source


def _read_file(name: str, merger: Merger, notes: Notes) -> dict[str, Any]:
    """Returns the part of a file that `fit` reads, with dotted keys nested."""
    content = merger.expand_file(name)
    if not isinstance(content, dict):
        raise Refused(f"{name} holds no settings.\nGive a LightningCLI YAML file.")
    tree = Tree(content)
    for key, value in walk(content):
        if is_interpolation(value):
            tree.set(key, _with_plain_references(value, key))
    if "fit" in content:
        for command in _OTHER_COMMANDS:
            if content.pop(command, None) is not None:
                notes.leave_out(command, "command=evaluate and command=predict use the experiment")
        content.pop("subcommand", None)
        fit = merger.expand(content.pop("fit")) or {}
        if not isinstance(fit, dict):
            raise Refused(f"fit is {fit!r}.\nGive it the sections model, data and trainer.")
        content = merger.merge(content, fit)
    return _merged([nested(str(key), value) for key, value in content.items()], merger)


def _with_plain_references(text: str, holder: tuple[Any, ...]) -> str:
    """Rewrites `${fit.data.init_args.size}` as `${data.size}`, where the value will be."""

    def rewrite(match: re.Match[str]) -> str:
        key = dotted(referred_key(match, holder)).removeprefix("fit.")
        return reference_to(tuple(without_sections(key)))

    return REFERENCE.sub(rewrite, text)


def _merged(layers: list[dict[str, Any]], merger: Merger) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for layer in layers:
        content = merger.merge(content, layer)
    return content


def _choose_script(
    content: dict[str, Any], files: ProjectFiles, typed: PythonFile | None, merger: Merger
) -> CliScript:
    """Returns the nearest script whose classes take the config's arguments."""
    found = [typed] if typed else cli_script.find_all(files)
    if not found:
        return CliScript()
    files.add_import_root(found[0].path.parent)
    scripts = [cli_script.read(file, files) for file in found]
    if len(scripts) > 1:
        scripts = [each for each in scripts if _fits(each, content, merger)] or scripts
        nearest = min(files.distance(each.file) for each in scripts if each.file)
        scripts = [each for each in scripts if each.file and files.distance(each.file) == nearest]
        scripts = [each for each in scripts if "train" in Path(str(each.file)).stem] or scripts
    if any(_meaning(each) != _meaning(scripts[0]) for each in scripts):
        raise Refused(
            f"{' and '.join(str(each.file) for each in scripts)} call LightningCLI, each in "
            f"its own way.\nName the one that trains: script={scripts[0].file}."
        )
    assert scripts[0].file is not None
    files.add_import_root(scripts[0].file.path.parent)
    return scripts[0]


def _meaning(script: CliScript) -> Any:
    links = [(link.sources, link.target) for link in script.links]
    return replace(script, file=None, links=[], warnings=[]), links


def _fits(script: CliScript, content: dict[str, Any], merger: Merger) -> bool:
    for section in ("model", "data"):
        value = merger.expand(content.get(section))
        if not isinstance(value, dict) or "class_path" in value:
            continue
        try:
            target = classes.load(script.classes[section])
        except (KeyError, classes.DoesNotImport):
            return False
        if not all(classes.accepts(target, name) for name in merger.arguments(value)):
            return False
    return True


def _convert(
    content: dict[str, Any], script: CliScript, converter: Converter, source: Source
) -> None:
    """Fills the source's tree with the config's sections."""
    for key, target in script.optimizer_links.items():
        _pass_as_mapping(content, key, target, script, converter)
    root = source.tree.root
    root |= content
    root["trainer"] = _trainer(content.get("trainer"), script, converter)
    for section in ("model", "data"):
        root[section] = _section(content, section, _BASES[section], script, converter)
    for key in script.callback_keys:
        root[key] = _section(content, key, pl.Callback, script, converter)
    for role in ("optimizer", "lr_scheduler"):
        key = script.optimizer_keys.get(role, role)
        if key in script.optimizer_links:
            continue
        if node := _section(content, key, _BASES[role], script, converter):
            root[key] = as_partial(node)
            source.optimizer[role] = (key,)
    for key in script.classes.keys() - {*_BASES, *script.callback_keys, *script.optimizer_links}:
        if key not in script.optimizer_keys.values():
            root[key] = _section(content, key, object, script, converter)


def _section(
    content: dict[str, Any], key: str, base: type, script: CliScript, converter: Converter
) -> dict[str, Any] | None:
    """Returns the node of a top-level section, whose class the script or the file names."""
    value = converter.merger.expand(content.get(key))
    names_class = isinstance(value, str) or isinstance(value, dict) and "class_path" in value
    fixed = script.classes.get(key)
    with suppress(classes.DoesNotImport):
        if fixed and classes.load(fixed) is base:
            fixed = None
    if names_class or fixed:
        return converter.node(value or {}, base, key, base_path=fixed)
    if not value:
        return None
    where = f"{script.file} names none" if script.file else "no call to LightningCLI was found"
    raise Refused(
        f"{key} has arguments ({', '.join(map(str, value))}) but no class_path, and {where}.\n"
        f"Add {key}.class_path=my.Class to this command, or name the script with script=PATH."
    )


def _pass_as_mapping(
    content: dict[str, Any], key: str, target: str, script: CliScript, converter: Converter
) -> None:
    """Moves an optimizer's section to the argument that `link_to` names."""
    base = _BASES["lr_scheduler" if "sched" in key else "optimizer"]
    node = _section(content, key, base, script, converter)
    content.pop(key, None)
    if node:
        mapping = {"class_path": node.pop("_target_"), "init_args": node}
        content |= converter.merger.merge(content, nested(target, mapping))


def _trainer(value: Any, script: CliScript, converter: Converter) -> dict[str, Any]:
    settings = converter.merger.expand(value) or {}
    if not isinstance(settings, dict):
        raise Refused(f"trainer is {settings!r}.\nGive it the Trainer's arguments.")
    converted = dict(settings)
    for name in settings.keys() - {"callbacks", "logger"}:
        converted[name] = converter.convert(settings[name], classes.EMPTY, f"trainer.{name}")
    callbacks = as_list(converter.merger.expand(settings.get("callbacks")))
    converted["callbacks"] = [
        converter.node(item, pl.Callback, f"trainer.callbacks.{number}")
        for number, item in enumerate(callbacks + script.extra_callbacks)
    ]
    logger = settings.get("logger")
    if isinstance(logger, list):
        converted["logger"] = [converter.node(item, Logger, "trainer.logger") for item in logger]
    elif logger and logger is not True:
        converted["logger"] = converter.node(logger, Logger, "trainer.logger")
    return converted
