"""Resolves the interpolations of a composed config, and gives plain values."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer_app.config import late, secrets
from trainer_app.config.compare import flatten
from trainer_app.config.composed import as_written
from trainer_app.errors import Refused

# While a config is resolved, these paths stand in for the run's folder.
_STAND_INS = {
    late.RUN_DIR: "RUN_FOLDER_1/RUN_FOLDER_2",
    late.OUTPUT_DIR: "/RUN_FOLDER_3/RUN_FOLDER_4",
}
_PIECE_OF_A_STAND_IN = re.compile(r"RUN_FOLDER_\d", re.IGNORECASE)
_FOLDER = re.compile(r"(?<!\\)\$\{\s*(run_dir|hydra:run\.dir|hydra:runtime\.output_dir)\s*\}")

UNKNOWN_RESOLVER = re.compile(r"Unsupported interpolation type (\S+)")
_LAYOUT_KEY = re.compile(r"trainer\.(devices|num_nodes|accumulate_grad_batches)")


def resolve(composed: DictConfig, is_in_sweep: bool) -> dict[str, Any]:
    """Returns the config as plain values. The only interpolations left are those of `late`."""
    unresolved = as_written(composed)
    try:
        with _links_kept():
            if _FOLDER.search(str(unresolved)):
                return _resolve_around_folder(composed, unresolved, is_in_sweep)
            return _to_plain_values(composed)
    except OmegaConfBaseException as error:
        raise _refusal(error, unresolved) from None


@contextmanager
def _links_kept() -> Iterator[None]:
    """Makes `${datamodule:NAME}` resolve to its own text, unless a project has that resolver."""
    if OmegaConf.has_resolver("datamodule"):
        yield
        return
    OmegaConf.register_new_resolver("datamodule", _link_text)
    try:
        yield
    finally:
        OmegaConf.clear_resolver("datamodule")


def _link_text(*names: object) -> str:
    text = "${datamodule:" + ",".join(map(str, names)) + "}"
    if not late.LINK.fullmatch(text):  # It would reach the user's code as text.
        raise ValueError(f"{text} must name one attribute, as in " + "${datamodule:vocab.size}")
    return text


def _resolve_around_folder(
    composed: DictConfig, unresolved: dict[str, Any], is_in_sweep: bool
) -> dict[str, Any]:
    """Resolves a config that refers to the run's folder, and keeps those references.

    A resolver may compute something from the folder, such as its last name. Such a value needs
    the real folder, which is known by now only if the user has given it.
    """
    if late.RUN_DIR in str(unresolved.get("run_dir")):
        raise Refused("run_dir refers to itself.\nGive a folder, or leave it out for a new one.")
    run_dir = composed.get("run_dir")
    if run_dir is not None and not is_in_sweep:
        folders = {text: late.with_folder(text, str(run_dir)) for text in _STAND_INS}
        real = _resolve_with(composed, unresolved, folders)
        with suppress(OmegaConfBaseException):
            return _prefer_references(real, _resolve_with_stand_ins(composed, unresolved), run_dir)
        return real

    raw = _resolve_with_stand_ins(composed, unresolved)
    for key, value in flatten(raw).items():
        if _PIECE_OF_A_STAND_IN.search(str(value)):
            raise Refused(
                f"{key} is computed from the run's folder, which is not chosen yet.\n"
                "Pass ${run_dir} as it is and compute in your code, or give run_dir without -m."
            )
    return raw


def _resolve_with_stand_ins(composed: DictConfig, unresolved: dict[str, Any]) -> dict[str, Any]:
    def put_references_back(text: str) -> str:
        for reference, stand_in in _STAND_INS.items():
            text = text.replace(stand_in, reference)
        return text

    return secrets.map_strings(_resolve_with(composed, unresolved, _STAND_INS), put_references_back)


def _resolve_with(
    composed: DictConfig, unresolved: dict[str, Any], folders: dict[str, str]
) -> dict[str, Any]:
    """Resolves with the given paths in the place of `late.RUN_DIR` and `late.OUTPUT_DIR`."""

    def redirect(match: re.Match[str]) -> str:
        if match[0].rstrip("} ").endswith("output_dir"):
            return "${_folders.absolute}"
        return "${_folders.relative}"

    content = secrets.map_strings(unresolved, lambda text: _FOLDER.sub(redirect, text))
    content["run_dir"] = None
    paths = {"relative": folders[late.RUN_DIR], "absolute": folders[late.OUTPUT_DIR]}
    content["_folders"] = escape(paths)
    config = OmegaConf.create(content)
    OmegaConf.copy_cache(composed, config)  # so that ${now:...} is the same time throughout
    raw = _to_plain_values(config)
    OmegaConf.copy_cache(config, composed)
    del raw["_folders"]
    raw["run_dir"] = composed.get("run_dir")
    return raw


def _prefer_references(real: Any, referring: Any, folder: object) -> Any:
    """Returns `real`, with each value of `referring` that gives the same in this folder."""
    if late.with_folder(referring, str(folder)) == real:
        return referring
    if isinstance(real, dict) and isinstance(referring, dict) and real.keys() == referring.keys():
        return {key: _prefer_references(real[key], referring[key], folder) for key in real}
    return real


def escape(value: Any) -> Any:
    """Escapes each `${`, and the backslashes before it, so that resolving gives `value` back."""

    def escape_text(text: str) -> str:
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)

    return secrets.map_strings(value, escape_text)


def _to_plain_values(config: DictConfig) -> dict[str, Any]:
    container = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return cast(dict[str, Any], _plain(container, key=""))


def _plain(value: Any, key: str) -> Any:
    """Returns what a resolver gave as a value that YAML and JSON can hold."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple | range) or OmegaConf.is_list(value):
        return [_plain(item, key) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        if path := _import_path(value):
            return {"_target_": "hydra.utils.get_object", "path": path}
    elif type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    raise Refused(
        f"{key.lstrip('.')} resolves to a {type(value).__name__}, which a config cannot store.\n"
        "Build it with a node instead, such as {_target_: hydra.utils.get_object, path: my.THING}."
    )


def _import_path(function: Any) -> str | None:
    """Returns the dotted path of a class or a function, unless it is local or a lambda."""
    name = function.__qualname__
    if inspect.isbuiltin(function):
        name = function.__name__  # torch.tanh has the qualified name of a private class's method
    if "<" in name or not function.__module__:
        return None
    return f"{function.__module__}.{name}"


def _refusal(error: OmegaConfBaseException, unresolved: dict[str, Any]) -> Refused:
    key = str(error.full_key)
    cause = str(error).strip().partition("\n")[0]
    if cause.startswith("Missing mandatory value"):
        return Refused(f"{key} has no value.\nGive it one: {key}=VALUE.")
    if match := UNKNOWN_RESOLVER.search(cause):
        return Refused(
            f"{key} needs the resolver {match[1]}, which nothing has registered.\n"
            "Name the module that registers it: imports=[my.module]."
        )
    fix = "Correct that value."
    if "Environment variable" in cause:
        fix = "Export it. If a module sets it on import, name that: imports=[my.module]."
    elif match := _LAYOUT_KEY.search(str(flatten(unresolved).get(key))):
        fix = (
            f"It computes with {match[0]}, which is not known until the launch. Give a plain "
            "number, and set data.global_batch_size; command=import does that for you."
        )
    return Refused(f"{key}: {cause}\n{fix}")
