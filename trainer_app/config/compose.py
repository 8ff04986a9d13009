"""Turns what Hydra composed into a checked `Config`, and what Hydra raised into a refusal."""

import re
from contextlib import closing
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from trainer_app.config import late, references, unknown
from trainer_app.config.composed import as_written, was_typed
from trainer_app.config.hidden_files import check_not_hidden
from trainer_app.config.parse import parse, read_imports
from trainer_app.config.resolver_process import ResolverProcess
from trainer_app.config.schema import Config
from trainer_app.errors import Refused


def _find_conf_folder() -> Path:
    """Returns conf/, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parent.parent
    if (package / "conf" / "config.yaml").exists():
        return package / "conf"
    return package.parent / "conf"


CONF = _find_conf_folder()
ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError)

# Hydra's messages, which are the only place where it names the file or the key.
_MISSING_HEADER = re.compile(r"In '((experiment|debug)/[^']+)': Could not override '\w+@\2")
_UNKNOWN_KEY = re.compile(r"Could not override '([^']+)'")


def load(composed: DictConfig, hydra: Any, resolver: ResolverProcess | None = None) -> Config:
    """Checks a composed config and returns it typed.

    `hydra` is the job's `hydra` node. A sweep gives the `resolver` that all its jobs share.
    """
    unresolved = as_written(composed)
    _check_config_from_was_typed(unresolved, hydra)
    if not unresolved.get("source"):  # an imported experiment needs no other file of its project
        check_not_hidden(hydra, CONF)
    unknown.check_keys(unresolved)
    if resolver:
        return resolve(composed, hydra, resolver)
    with closing(ResolverProcess()) as resolver:
        return resolve(composed, hydra, resolver)


def resolve(composed: DictConfig, hydra: Any, resolver: ResolverProcess) -> Config:
    """Resolves the interpolations of a config whose keys have been checked."""
    unresolved = as_written(composed)
    modules = read_imports(unresolved)
    is_in_sweep = hydra.mode == RunMode.MULTIRUN
    raw = resolver.resolve(composed, modules, is_in_sweep)
    if late.names_folder(raw.get("run_dir")):  # through another key, so it means Hydra's folder
        raw["run_dir"] = late.with_folder(raw["run_dir"], hydra.run.dir)
    if raw.get("run_dir") is None and hydra.run.dir != ".":
        raw["run_dir"] = hydra.run.dir
    if raw.get("run_dir") is None and not is_in_sweep:
        _check_folder_is_not_needed_yet(raw)
    _list_chosen_loggers(raw.get("logger"))
    return parse(raw, references=references.to_other_keys(unresolved))


def _check_folder_is_not_needed_yet(raw: dict[str, Any]) -> None:
    """Refuses `${run_dir}` in the keys that are read before a new folder is chosen."""
    for key in references.to_folder(raw):
        if key.partition(".")[0] in ("launcher", "name", "ckpt_path", "init_from"):
            raise Refused(
                f"{key} refers to the run's folder, but is needed before one is chosen.\n"
                "Give run_dir."
            )


def _list_chosen_loggers(logger: Any) -> None:
    """Makes `logger.kind` a list where several options of the group were chosen.

    Hydra merges their files, so `kind` is the last one's, but each adds its name to `chosen`.
    """
    if not isinstance(logger, dict):
        return
    chosen = logger.pop("chosen", {})
    if isinstance(chosen, dict) and len(chosen) > 1:
        logger["kind"] = list(chosen)


def _check_config_from_was_typed(unresolved: dict[str, Any], hydra: Any) -> None:
    if unresolved.get("config_from") and not was_typed("config_from", hydra):
        raise Refused(
            "a config file sets config_from, which works only on the command line.\n"
            f"Move it there: config_from={unresolved['config_from']}."
        )


def explain(error: Exception) -> Refused:
    """Returns a refusal that gives the cause and the fix for any of `ERRORS`."""
    text = str(error).strip()
    if isinstance(error, UnicodeDecodeError):
        return Refused(f"a config file is not UTF-8 ({error.reason}).\nSave it as UTF-8.")
    if isinstance(error, yaml.YAMLError):
        return Refused(f"a config file is not valid YAML:\n{text}")
    if isinstance(error, OverrideParseException):
        return Refused(
            f"cannot read the override {error.override!r}: {text.splitlines()[0]}\n"
            "Write KEY=VALUE. Quote a value that holds other than letters, digits and /:-+._ "
            "twice: \"KEY='a=b'\"."
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        return _missing_file_refusal(error.missing_cfg_file, error.options)
    if match := _MISSING_HEADER.match(text):
        return Refused(
            f"{match[1]}.yaml lacks its header.\nMake this its first line: # @package _global_"
        )
    if key := unknown_key(error):
        return unknown.refusal(key, _sibling_keys(key, error))
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        return Refused(f"{error.full_key!s}: {text.splitlines()[0]}\nCorrect that value.")
    if error.__cause__:
        return Refused(f"{text}\n{str(error.__cause__).splitlines()[0]}")
    return Refused(text)


def unknown_key(error: Exception) -> str | None:
    """Returns the key that an override named in vain, if that is what Hydra's error is about."""
    match = _UNKNOWN_KEY.match(str(error).strip())
    if match is None:
        return None
    return match[1]


def _missing_file_refusal(missing_file: str, options: Any) -> Refused:
    group, _, option = missing_file.rpartition("/")
    if group == "logger":
        fix = (
            f"Choose from {', '.join(options)}, or give any Lightning logger: "
            "+logger.NAME._target_=my.Logger."
        )
    elif options:
        fix = f"Choose from {', '.join(options)}, or add your own with --config-dir."
    else:
        fix = "Add your own with --config-dir."
    return Refused(f"there is no {group or 'config'}={option}.\n{fix}")


def _sibling_keys(key: str, error: Exception) -> dict[str, Any]:
    """Returns the entries of the node in which Hydra looked for an unknown key, by dotted key."""
    node = getattr(error.__cause__, "parent_node", None)
    missing_key = str(getattr(error.__cause__, "full_key", key))
    parent_key = missing_key.rpartition(".")[0]
    if not parent_key or not isinstance(node, DictConfig):
        return {}
    entries = as_written(node)
    return {f"{parent_key}.{name}": value for name, value in entries.items()}
