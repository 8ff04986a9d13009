"""Composes a Hydra project's config as its own script would."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf

from trainer_app.compat.hydra import headers_read_after_a_bom
from trainer_app.config import compose, late, secrets
from trainer_app.errors import Refused
from trainer_app.importing import classes
from trainer_app.importing.notes import Notes
from trainer_app.importing.sources.python_files import ProjectFiles, PythonFile, arguments_of, calls
from trainer_app.importing.sources.source import Source
from trainer_app.importing.tree import Tree, walk

_HYDRA_VALUE = re.compile(r"(?<!\\)\$\{\s*hydra[:.]\s*([\w./@-]+)\s*\}")
_KEPT_FOR_TRAINING = {
    "runtime.output_dir": late.OUTPUT_DIR,
    "run.dir": late.OUTPUT_DIR,
    "sweep.dir": late.OUTPUT_DIR,
    "runtime.cwd": "${hydra:runtime.cwd}",
}
_BUILT_IN_OPTIONS = {"hydra/launcher": "basic", "hydra/sweeper": "basic"}


def read(
    path: Path, overrides: list[str], files: ProjectFiles, script: PythonFile | None, notes: Notes
) -> Source:
    """Returns the composed config, without its `hydra` node."""
    for override in overrides:
        if override.startswith("-"):
            raise Refused(
                f"command=import takes a Hydra project's overrides, but not the flag {override}.\n"
                "Choose the primary config with source=PATH. Sweep the experiment afterwards."
            )
    script = script or find_script(path, files)
    if script:
        files.add_import_root(script.path.parent)
    _register_structured_configs(files, script)
    composed = _compose(path, overrides)
    content = cast(dict[str, Any], OmegaConf.to_container(composed, enum_to_str=True))
    hydra_node = content.pop("hydra")
    if script:
        hydra_node["job"]["name"] = script.path.stem
    tree = Tree(_with_hydra_values(content, hydra_node))
    for key, value in walk(tree.root):
        if isinstance(value, Path):
            tree.set(key, {"_target_": "pathlib.Path", "_args_": [str(value)]})
        elif script and isinstance(value, str) and value.startswith("__main__."):
            tree.set(key, script.path_of(value.removeprefix("__main__.")))
    notes.leave_out("hydra", "run_dir, launcher and -m take its place")
    if variables := hydra_node["job"].get("env_set"):
        tree.root["hydra_env_set"] = variables
    return Source(path, is_hydra=True, tree=tree, script=script)


def find_script(path: Path, files: ProjectFiles) -> PythonFile | None:
    """Returns the file whose `@hydra.main` names the config, or else a config beside it.

    Users choose the latter with --config-name. Among several files, one that trains is preferred.
    """
    naming_it, naming_a_sibling = [], []
    for file in files.containing(r"\bhydra\b"):
        for call in calls(file.syntax, "main"):
            name = arguments_of(call, "config_path", "config_name").get("config_name")
            stem = Path(str(getattr(name, "value", ""))).stem
            if stem == path.stem:
                naming_it.append(file)
            elif (path.parent / f"{stem}.yaml").exists():
                naming_a_sibling.append(file)
    scripts = naming_it or naming_a_sibling
    training = [file for file in scripts if file.path.stem in ("train", "run", "main")]
    training += [file for file in scripts if calls(file.syntax, "fit") or "train" in file.path.stem]
    return next(iter(training or scripts), None)


def _register_structured_configs(files: ProjectFiles, script: PythonFile | None) -> None:
    """Imports the modules that put configs into Hydra's ConfigStore."""
    storing = files.containing(r"\bConfigStore\b")
    if script and storing:
        used = [*files.imported_by(script), script]
        storing = [file for file in used if file in storing] or storing
    for file in storing:
        if file.module and file.is_safe_to_import:
            with suppress(classes.DoesNotImport):  # Composing then names the missing config.
                classes.load_module(file.module)


def _compose(path: Path, overrides: list[str]) -> DictConfig:
    try:
        with _hydra_in(path.parent), headers_read_after_a_bom():
            return _compose_without_missing_plugins(path.name, overrides)
    except compose.ERRORS as error:
        lines = str(error).strip().partition("Config search path")[0].strip()
        if error.__cause__ and str(error.__cause__) not in lines:
            lines += "\n" + str(error.__cause__).partition("\n")[0]
        raise Refused(
            f"Hydra cannot compose {path}:\n{lines}\n"
            "Give the project's primary config as source, and only its own overrides."
        ) from None


def _compose_without_missing_plugins(name: str, overrides: list[str]) -> DictConfig:
    """Composes. The `hydra` node is left out later, so a plugin that it needs may be absent."""
    try:
        return hydra.compose(name, overrides, return_hydra_config=True)
    except MissingConfigException as error:
        group = str(error.missing_cfg_file).rpartition("/")[0]
        replacement = f"{group}={_BUILT_IN_OPTIONS.get(group, 'default')}"
        if not group.startswith("hydra/") or replacement in overrides:
            raise
    return _compose_without_missing_plugins(name, [*overrides, replacement])


@contextmanager
def _hydra_in(folder: Path) -> Iterator[None]:
    """Points Hydra at the project's folder, with the rules of 1.1, which accept later configs."""
    ours = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with hydra.initialize_config_dir(os.path.abspath(folder), version_base="1.1"):
                yield
    finally:
        hydra.version.setbase("1.3")
        GlobalHydra.instance().hydra = ours


def _with_hydra_values(content: dict[str, Any], hydra_node: dict[str, Any]) -> dict[str, Any]:
    """Fills in `${hydra:...}`, which in the experiment would describe our config, not this one."""

    def replace(match: re.Match[str]) -> str:
        if match[1] in _KEPT_FOR_TRAINING:
            return _KEPT_FOR_TRAINING[match[1]]
        value = Tree(hydra_node).get(tuple(match[1].split(".")), None)
        if isinstance(value, str | int) and value != "???":
            return str(value)
        return match[0]

    return secrets.map_strings(content, lambda text: _HYDRA_VALUE.sub(replace, text))
