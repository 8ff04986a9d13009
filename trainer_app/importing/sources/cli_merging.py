"""Merges LightningCLI's defaults, files and overrides, as its parser does.

An object is written as `{class_path, init_args, dict_kwargs}`. An override may leave out
`init_args`, so an argument may also stand beside `class_path`.
"""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainer_app.config import compose
from trainer_app.errors import Refused
from trainer_app.importing.sources.reading import read_yaml

INHERITED = "inherited_args"  # those that were given for another class, and count if they fit
_ARGUMENT_SECTIONS = ("init_args", "dict_kwargs")


def is_object(value: Any) -> bool:
    """Returns whether a value is written in LightningCLI's form for objects."""
    return isinstance(value, dict) and any(
        name in value for name in ("class_path", *_ARGUMENT_SECTIONS)
    )


def without_sections(dotted_key: str) -> list[str]:
    """Returns the names in a key, without `init_args` and `dict_kwargs`."""
    return [name for name in dotted_key.split(".") if name not in _ARGUMENT_SECTIONS]


def nested(dotted_key: str, value: Any) -> dict[str, Any]:
    """Returns `{a: {b: value}}` for `a.b`."""
    for name in reversed(dotted_key.split(".")):
        value = {name: value}
    return value


def parse_overrides(arguments: list[str]) -> list[tuple[str, Any]]:
    """Returns the keys and values of `key=value`, `--key=value` and `--key value`."""
    pairs = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "fit":
            continue
        key, equals, text = argument.partition("=")
        if not equals and argument.startswith("-"):
            text = next(remaining, "")
        if not text and not equals or key.startswith("~"):
            raise Refused(
                f"cannot read {argument} as an override of a LightningCLI file.\n"
                "Write KEY=VALUE, as in model.init_args.lr=0.1. KEY=null takes a value away."
            )
        try:
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        except compose.ERRORS:
            parsed = {"value": text}
        pairs.append((key.lstrip("-+"), parsed["value"]))
    return pairs


class Merger:
    """Merges values, and reads the files that stand in for a section."""

    def __init__(self, source: Path) -> None:
        self._folders = [source.parent, Path()]

    def expand(self, value: Any) -> Any:
        """Returns the content of the file that a value names, and any other value as it is."""
        if not isinstance(value, str) or not value.endswith((".yaml", ".yml", ".json")):
            return value
        return self.expand_file(value)

    def expand_file(self, name: str) -> Any:
        """Returns the content of a file, whose path starts at a config's folder or at this one."""
        for folder in self._folders:
            path = folder / Path(name).expanduser()
            if path.is_file():
                self._folders.insert(0, path.parent)
                return read_yaml(path)
        raise Refused(
            f"the config names {name}, which is neither beside it nor in this folder.\n"
            "Correct that path."
        )

    def merge(self, base: Any, new: Any) -> Any:
        """Returns `new` on top of `base`."""
        if isinstance(base, dict):
            new = self.expand(new)
            if isinstance(new, str) and "class_path" in base and "${" not in new:
                new = {"class_path": new}
        if not isinstance(new, dict):
            return new
        base = self.expand(base)
        if isinstance(base, list) and base and "class_path" not in new:
            return self._merge_into_list(base, new)
        if isinstance(base, str) and "${" not in base:
            base = {"class_path": base}
        if not isinstance(base, dict):
            base = {}
        if "class_path" in base and not _is_same_class(base, new):
            base = {INHERITED: self.arguments(base)}
        return self._merge_mappings(base, new)

    def arguments(self, value: dict[str, Any]) -> dict[str, Any]:
        """Returns an object's arguments, wherever they stand."""
        found: dict[str, Any] = {}
        for section in _ARGUMENT_SECTIONS:
            given = self.expand(value.get(section)) or {}
            if not isinstance(given, dict):
                raise Refused(f"{section} is {given!r}.\nGive it arguments by name, as in lr: 0.1.")
            found |= given
        for name, item in value.items():
            if name not in ("class_path", INHERITED, *_ARGUMENT_SECTIONS):
                found[name] = self.merge(found[name], item) if name in found else item
        return found

    def _merge_into_list(self, base: list[Any], new: dict[str, Any]) -> list[Any]:
        """Changes the item with the given index, or else the last one."""
        items = list(base)
        for name, item in new.items():
            if str(name).isdecimal() and int(name) < len(items):
                items[int(name)] = self.merge(items[int(name)], item)
            else:
                items[-1] = self.merge(items[-1], {name: item})
        return items

    def _merge_mappings(self, base: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        merged = dict(base)
        for name, item in new.items():
            if isinstance(name, str) and name.endswith("+"):
                merged[name[:-1]] = as_list(merged.get(name[:-1])) + as_list(item)
            elif name == "init_args" and "class_path" in base:
                # The arguments that stood beside class_path came earlier, so they must not win.
                arguments = self.merge(self.arguments(merged), item)
                merged = {key: merged[key] for key in ("class_path", INHERITED) if key in merged}
                merged["init_args"] = arguments
            elif name in merged or isinstance(item, dict) and _appends(item):
                merged[name] = self.merge(merged.get(name), item)
            else:
                merged[name] = item
        return merged


def _appends(mapping: dict[Any, Any]) -> bool:
    return any(str(name).endswith("+") for name in mapping)


def _is_same_class(base: dict[str, Any], new: dict[str, Any]) -> bool:
    old_name = str(base["class_path"]).rpartition(".")[2]
    return str(new.get("class_path", old_name)).rpartition(".")[2] == old_name


def as_list(value: Any) -> list[Any]:
    """Returns the items of a value that may be a list, one item or nothing."""
    if value is None or isinstance(value, bool):
        return []
    if isinstance(value, list):
        return value
    return [value]
