"""Writes the experiment file."""

import re
from pathlib import Path
from typing import Any

import yaml

from trainer_app.config import secrets
from trainer_app.errors import Refused
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.tree import Key, dotted, is_interpolation, walk

_FIRST_KEYS = ("name", "source", "imports", "seed", "test", "objective")
_SECTIONS = ("model", "data", "trainer", "checkpoint", "callbacks", "logger", "launcher")
_SECRET_KEY = re.compile(
    r"(^|_)(api_?key|access_key|secret(_key)?|password|passwd|(api|auth|access|hf|hub)_token)$"
    r"|^token$",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)([^/:@\s]+):[^/@\s$]+@")


class _Dumper(yaml.SafeDumper):
    """Writes no anchors, plain lists on one line, and quotes around a text such as 1e-4."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        is_flat = not any(
            isinstance(item, dict) or is_interpolation(item) for _, item in walk(data)
        )
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_flat)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "'" if re.fullmatch(r"[-+]?[\d_.]+[eE][-+]?\d+", data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


def take_out_secrets(experiment: Experiment) -> None:
    """Puts an environment variable in the place of each key, token and password."""
    experiment.tree.root = secrets.mask(experiment.tree.root)
    for key, value in walk(experiment.tree.root):
        if not isinstance(value, str) or not value:
            continue
        if _SECRET_KEY.search(str(key[-1])) and not is_interpolation(value):
            variable = _variable_for(experiment, key, str(key[-1]))
            experiment.set(key, variable)
        elif _PASSWORD_IN_URL.search(value):
            variable = _variable_for(experiment, key, f"{key[-1]}_password")
            experiment.set(key, _PASSWORD_IN_URL.sub(rf"\1:{variable}@", value))


def _variable_for(experiment: Experiment, key: Key, name: str) -> str:
    variable = re.sub(r"\W", "_", f"{key[-2:][0]}_{name}").upper()
    experiment.notes.warn(
        f"{dotted(key)} holds a secret, so the file reads it from the variable {variable}.\n"
        "Export that before you train."
    )
    return "${oc.env:" + variable + "}"


def as_text(experiment: Experiment, command: str) -> str:
    """Returns the file's text. `command` is the one that trains it."""
    defaults: list[Any] = [{"override /model": "custom"}, {"override /data": "custom"}]
    if len(experiment.loggers) == 1:
        defaults.append({"override /logger": experiment.loggers[0]})
    elif experiment.loggers:
        defaults.append({"override /logger": experiment.loggers})

    values = dict(experiment.tree.root)
    data = values.get("data", {})
    if "module" in data:
        data["module"] = data.pop("module")  # after the batch keys, which are few
    first = {name: values.pop(name) for name in _FIRST_KEYS if name in values}
    sections = [{name: values.pop(name)} for name in _SECTIONS if name in values]
    blocks = [_dump({"defaults": defaults}), _dump(first), *map(_dump, sections)]
    if values:
        blocks.append(
            "# The project's own keys, which the values above refer to.\n" + _dump(values)
        )
    one_line = " ".join(command.splitlines())
    return f"# @package _global_\n# Train with: {one_line}\n" + "\n".join(blocks)


def _dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)


def check_is_free(path: Path) -> None:
    """Refuses a path at which there is something already."""
    if path.exists() or path.is_symlink():
        raise Refused(f"{path} exists already.\nChoose another name=NAME, or remove that file.")


def write(path: Path, text: str) -> None:
    """Writes a new file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise Refused(
            f"cannot write {path}: {error.strerror}.\nRun this command in a folder of your own."
        ) from None
