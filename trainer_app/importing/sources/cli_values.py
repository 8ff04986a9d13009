"""Turns LightningCLI's values into `_target_` nodes, by the type hints of the arguments.

The same text means different things to LightningCLI: `torch.nn.Tanh` is a class for `type[Module]`,
an instance for `Module`, and a text for `str`. Hydra must be told which.
"""

import collections.abc
import dataclasses
import difflib
import enum
import inspect
import os
import re
import sys
import types
import typing
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from trainer_app.config import verbatim
from trainer_app.config.kinds import MODULE
from trainer_app.errors import Refused
from trainer_app.importing import classes
from trainer_app.importing.classes import EMPTY
from trainer_app.importing.sources.cli_merging import INHERITED, Merger, is_object
from trainer_app.importing.sources.python_files import ProjectFiles, PythonFile
from trainer_app.importing.tree import is_interpolation

_PLAIN_TYPES = (str, int, float, bool, bytes, dict, list, tuple, set, object, type(None))


class _DoesNotFit(Exception):
    """A value is not of a hinted type, so the union's next type is tried."""


class Converter:
    """Converts the values of one config."""

    def __init__(self, merger: Merger, files: ProjectFiles, script: PythonFile | None) -> None:
        self.merger = merger
        self._files = files
        self._script = script

    def node(self, value: Any, base: Any, key: str, base_path: str | None = None) -> dict[str, Any]:
        """Returns the node for an object whose class is `base`, unless the value names another."""
        value = self.merger.expand(value)
        if isinstance(value, str):
            value = {"class_path": value}
        if not isinstance(value, dict):
            raise Refused(f"{key} is {value!r}.\nGive it a class_path and init_args.")
        if "class_path" in value:
            if not MODULE.accepts(value["class_path"]):
                raise Refused(
                    f"{key} has {value['class_path']!r} as its class_path.\n"
                    "Give a class, as in my.module.Class."
                )
            path = self._full_path(value["class_path"], base, key)
        else:
            path = base_path or classes.path_of(base)
        arguments = self.merger.arguments(value)
        try:
            target = classes.load(path)
        except classes.DoesNotImport:  # That is reported once the node is known to be needed.
            return {"_target_": path} | self._untyped(arguments, key)

        parameters = classes.parameters(target)
        inherited = value.get(INHERITED, {})
        arguments = {name: inherited[name] for name in inherited if name in parameters} | arguments
        node: dict[str, Any] = {"_target_": path}
        for name, item in arguments.items():
            parameter = parameters.get(name, classes.Parameter(EMPTY, EMPTY))
            if is_object(item) and hasattr(parameter.default, "lazy_get_init_data"):
                item = self.merger.merge(parameter.default.lazy_get_init_data().as_dict(), item)
            hint = parameter.hint
            if name == "betas" and classes.is_librarys(target):
                hint = list[float]  # torch takes a list too, which is easier to read and override
            node[name] = self.convert(item, hint, f"{key}.{name}")
        return node

    def convert(self, value: Any, hint: Any, key: str) -> Any:
        """Returns a value as Hydra must get it, to give an argument of the hinted type."""
        if value is None or value == "???" or is_interpolation(value):
            return value
        for option in _options(hint, value):
            with suppress(_DoesNotFit):
                return self._as(option, value, key)
        return self._untyped(value, key)

    def _untyped(self, value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [self._untyped(item, f"{key}.{number}") for number, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if "class_path" in value:
            return self.node(value, object, key)
        return {name: self._untyped(item, f"{key}.{name}") for name, item in value.items()}

    def _as(self, hint: Any, value: Any, key: str) -> Any:
        kind = typing.get_origin(hint) or hint
        inner = typing.get_args(hint)
        if kind is typing.Literal and value in inner or kind is type(value) and not inner:
            return value
        if kind in (int, float) and isinstance(value, str):
            number = verbatim.read_number(value)  # LightningCLI reads a quoted number as a number.
            if number is not None:
                return self._as(hint, number, key)
        if kind is float and type(value) is int:
            return float(value)
        if kind is str and type(value) in (int, float):
            return str(value)
        if kind is collections.abc.Callable:
            return self._as_callable(inner, value, key)
        if kind is type and isinstance(value, str):
            return _object_at(value)
        if not inspect.isclass(kind) or kind in (Any, EMPTY):
            raise _DoesNotFit
        if kind.__module__ in ("builtins", "collections", "collections.abc"):
            return self._as_collection(kind, inner, value, key)
        return self._as_instance(kind, value, key)

    def _as_collection(self, kind: type, inner: tuple[Any, ...], value: Any, key: str) -> Any:
        if issubclass(kind, collections.abc.Mapping) and isinstance(value, dict):
            if not inner or "class_path" in value:
                return value  # The code builds it itself, with Lightning's instantiate_class.
            return {name: self.convert(value[name], inner[1], f"{key}.{name}") for name in value}
        is_sequence = kind in (tuple, set, frozenset) or issubclass(list, kind)
        if not is_sequence or not isinstance(value, list):
            raise _DoesNotFit
        hints = [next(iter(inner), EMPTY)] * len(value)
        if kind is tuple and len(inner) == len(value) and ... not in inner:
            hints = list(inner)
        items = [self.convert(item, hints[n], f"{key}.{n}") for n, item in enumerate(value)]
        if kind in (tuple, set, frozenset):
            return {"_target_": f"builtins.{kind.__name__}", "_args_": [items]}
        return items

    def _as_instance(self, kind: type, value: Any, key: str) -> Any:
        if issubclass(kind, enum.Enum):
            if not isinstance(value, str) or value not in kind.__members__:
                raise _DoesNotFit
            return _object_at(f"{classes.path_of(kind)}.{value}")
        if issubclass(kind, PurePath | os.PathLike) and isinstance(value, str):
            return {"_target_": "pathlib.Path", "_args_": [value]}
        if classes.path_of(kind) == "torch.dtype" and isinstance(value, str):
            return _object_at(value)
        if classes.path_of(kind) == "datetime.timedelta" and isinstance(value, str):
            return _timedelta(value)
        value = self.merger.expand(value)
        if isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w.]*", value):
            with suppress(classes.DoesNotImport):
                if "." in value and isinstance(classes.load(value), kind):
                    return _object_at(value)
            return self.node(value, kind, key)
        if is_object(value) or isinstance(value, dict) and _takes_fields(kind, value):
            return self.node(value, kind, key)
        raise _DoesNotFit

    def _as_callable(self, inner: tuple[Any, ...], value: Any, key: str) -> Any:
        """A subclass of what the callable returns is left for the code to call: it is partial."""
        returned = (
            [each for each in _options(inner[-1], value) if _is_a_base(each)] if inner else []
        )
        value = self.merger.expand(value)
        if isinstance(value, str) and "." in value:
            return _object_at(value)
        if not isinstance(value, str) and not is_object(value):
            raise _DoesNotFit
        node = self.node(value, next(iter(returned), object), key)
        with suppress(classes.DoesNotImport):
            if classes.is_subclass(classes.load(node["_target_"]), tuple(returned)):
                return as_partial(node)
        return node

    def _full_path(self, name: str, base: Any, key: str) -> str:
        """Returns the path of a class that is given by its name alone, as a subclass of `base`."""
        if name.startswith("__main__.") and self._script:
            return self._script.path_of(name.removeprefix("__main__."))
        if "." in name:
            return name
        for path in self._paths_of_classes_named(name):
            with suppress(classes.DoesNotImport):
                if classes.is_subclass(classes.product(classes.load(path)), base):
                    return path
        self._import_what_the_script_does()
        known = _subclasses(base)
        if name in known:
            return classes.path_of(known[name])
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {nearest[0]}? " if nearest else ""
        raise Refused(
            f"{key} names the class {name}, but no {base.__name__} of that name was found.\n"
            f"{hint}Give its whole path, as in my.module.{name}."
        )

    def _import_what_the_script_does(self) -> None:
        """LightningCLI knows a class by its name if the script has imported it in any way."""
        if not self._script:
            return
        for path in self._script.imported.values():
            with suppress(classes.DoesNotImport):
                classes.load(path.removesuffix(".*"))

    def _paths_of_classes_named(self, name: str) -> list[str]:
        defining = self._files.containing(rf"(?m)^class {re.escape(name)}\b")
        paths = []
        if self._script:
            seen = [self._script, *self._files.imported_by(self._script)]
            defining = [file for file in seen if file in defining] or defining
            paths += [self._script.imported.get(name, "")]
        if len(defining) > 1:
            raise Refused(
                f"{name} is defined in {' and '.join(map(str, defining))}.\n"
                "Give the whole path of the one that you mean."
            )
        paths += [file.path_of(name) for file in defining]
        for package in _LIBRARY_PACKAGES:
            if hasattr(sys.modules.get(package) or classes.load_module(package), name):
                paths.append(f"{package}.{name}")
        return list(filter(None, paths))


# In this order, because LightningCLI has a ReduceLROnPlateau of its own, which takes `monitor`.
_LIBRARY_PACKAGES = (
    "pytorch_lightning.callbacks",
    "pytorch_lightning.loggers",
    "pytorch_lightning.strategies",
    "pytorch_lightning.profilers",
    "pytorch_lightning.plugins",
    "pytorch_lightning.cli",
    "torch.optim",
    "torch.optim.lr_scheduler",
    "torch.nn",
)


def as_partial(node: dict[str, Any]) -> dict[str, Any]:
    """Returns a node that gives its class with these arguments bound, and not an instance."""
    return {"_target_": node["_target_"], "_partial_": True} | node


def _options(hint: Any, value: Any) -> list[Any]:
    """Returns the types of a union. One that takes the value as it is comes first."""
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return [hint]
    return sorted(typing.get_args(hint), key=lambda option: option is not type(value))


def _is_a_base(hint: Any) -> bool:
    return inspect.isclass(hint) and hint not in (Any, *_PLAIN_TYPES)


def _takes_fields(kind: type, value: dict[str, Any]) -> bool:
    """Returns whether a plain mapping holds the arguments of a class, such as a dataclass."""
    if typing.is_typeddict(kind) or issubclass(kind, collections.abc.Mapping):
        return False
    has_fields = dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields")
    return has_fields or bool(value) and set(value) <= set(classes.parameters(kind))


def _object_at(path: str) -> dict[str, Any]:
    return {"_target_": "hydra.utils.get_object", "path": path}


def _timedelta(text: str) -> dict[str, Any]:
    match = re.fullmatch(r"(?:(\d+) days?, )?(\d+):(\d+):([\d.]+)", text)
    if not match:
        raise _DoesNotFit
    days, hours, minutes, seconds = map(float, match.groups(default="0"))
    total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return {"_target_": "datetime.timedelta", "seconds": total}


def _subclasses(base: type) -> dict[str, type]:
    """Returns the subclasses that have been imported, by name."""
    found: dict[str, type] = {}
    if base is object:
        return found
    subclass: type
    for subclass in type.__subclasses__(base):
        found = _subclasses(subclass) | {subclass.__name__: subclass} | found
    return found
