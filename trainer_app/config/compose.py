"""Turns what Hydra composed into a checked `Config`, and what Hydra raised into a refusal."""

import re
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainer_app.config import unknown
from trainer_app.config.parse import parse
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


def load(composed: DictConfig, hydra: Any) -> Config:
    """Checks a composed config and returns it typed. `hydra` is the job's `hydra` node."""
    _check_not_shadowed(hydra)
    unknown.check_keys(cast(dict[str, Any], OmegaConf.to_container(composed)))
    return parse(resolve(composed, hydra))


def resolve(composed: DictConfig, hydra: Any) -> dict[str, Any]:
    """Returns the config as plain values, with no interpolation left."""
    try:
        container = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise Refused(
            f"{error.full_key} has no value.\nGive it one: {error.full_key}=VALUE."
        ) from None
    raw = cast(dict[str, Any], container)
    if raw.get("run_dir") is None and hydra.run.dir != ".":
        raw["run_dir"] = hydra.run.dir
    return raw


def _check_not_shadowed(hydra: Any) -> None:
    """Refuses a chosen file in --config-dir that has the name of a built-in one.

    Hydra would take the built-in file, and say nothing.
    """
    for source in hydra.runtime.config_sources:
        if source.provider != "command-line":
            continue
        for group, option in hydra.runtime.choices.items():
            name = f"{group}/{option}.yaml"
            user_file = Path(source.path, name)
            if user_file.exists() and (CONF / name).exists() and not CONF.samefile(source.path):
                raise Refused(
                    f"{user_file} is hidden by the built-in {group}={option}.\n"
                    f"Rename it, and choose it with {group}=NEW_NAME."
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
    if options:
        fix = f"Choose from {', '.join(options)}, or add your own with --config-dir."
    else:
        fix = "Add your own with --config-dir."
    return Refused(f"there is no {group or 'config'}={option}.\n{fix}")


def _sibling_keys(key: str, error: Exception) -> list[str]:
    """Returns the keys of the node in which Hydra looked for an unknown key."""
    parent_node = getattr(error.__cause__, "parent_node", None)
    parent_key = key.rpartition(".")[0]
    if not parent_key or not isinstance(parent_node, DictConfig):
        return []
    return [f"{parent_key}.{name!s}" for name in parent_node]
