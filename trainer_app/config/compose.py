"""From what Hydra composed, or the error that it raised, to a checked `Config` or a refusal."""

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

_PACKAGE = Path(__file__).parent.parent
CONF = (
    _PACKAGE / "conf" if (_PACKAGE / "conf" / "config.yaml").exists() else _PACKAGE.parent / "conf"
)
ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError)


def load(composed: DictConfig, hydra: Any) -> Config:
    """`hydra` is the job's `hydra` node."""
    _check_shadowed(hydra)
    unknown.check_keys(cast(dict[str, Any], OmegaConf.to_container(composed)))
    return parse(resolve(composed, hydra))


def resolve(composed: DictConfig, hydra: Any) -> dict[str, Any]:
    """The config as plain values, with no interpolation left."""
    try:
        raw = cast(
            dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        )
    except MissingMandatoryValue as error:
        raise Refused(
            f"{error.full_key} has no value.\nGive it one: {error.full_key}=VALUE."
        ) from None
    if raw.get("run_dir") is None and hydra.run.dir != ".":
        raw["run_dir"] = hydra.run.dir
    return raw


def _check_shadowed(hydra: Any) -> None:
    """Hydra takes our file where --config-dir has one of the same name, and says nothing."""
    for source in hydra.runtime.config_sources:
        for group, option in (
            hydra.runtime.choices.items() if source.provider == "command-line" else ()
        ):
            name = f"{group}/{option}.yaml"
            if (
                Path(source.path, name).exists()
                and (CONF / name).exists()
                and not CONF.samefile(source.path)
            ):
                raise Refused(
                    f"{Path(source.path, name)} is hidden by the built-in {group}={option}.\n"
                    f"Rename it, and choose it with {group}=NEW_NAME."
                )


def explain(error: Exception) -> Refused:
    """One message for any of `ERRORS`."""
    text = str(error).strip()
    if isinstance(error, UnicodeDecodeError):
        return Refused(f"a config file is not UTF-8 ({error.reason}).\nSave it as UTF-8.")
    if isinstance(error, yaml.YAMLError):
        return Refused(f"a config file is not valid YAML:\n{text}")
    if isinstance(error, OverrideParseException):
        return Refused(
            f"cannot read the override {error.override!r}: {text.splitlines()[0]}\n"
            "Write KEY=VALUE. Quote a value that holds other than letters, digits and /:-+._ twice: \"KEY='a=b'\"."
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        options = f"Choose from {', '.join(error.options)}, or add" if error.options else "Add"
        return Refused(
            f"there is no {group or 'config'}={option}.\n{options} your own with --config-dir."
        )
    if match := re.match(r"In '((experiment|debug)/[^']+)': Could not override '\w+@\2", text):
        return Refused(
            f"{match[1]}.yaml lacks its header.\nMake this its first line: # @package _global_"
        )
    if match := re.match(r"Could not override '([^']+)'", text):
        parent = getattr(error.__cause__, "parent_node", None)
        group = match[1].rpartition(".")[0]
        siblings = (
            [f"{group}.{name!s}" for name in parent]
            if group and isinstance(parent, DictConfig)
            else []
        )
        return unknown.refusal(match[1], siblings)
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        return Refused(f"{error.full_key!s}: {text.splitlines()[0]}\nCorrect that value.")
    cause = f"\n{str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    return Refused(text + cause)
