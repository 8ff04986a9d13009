"""Lets classes that were built on `lightning.pytorch` run under `pytorch_lightning`.

`lightning_names` does that for what is imported later. The caller of `trainer_app.run` may have
imported the real package long before. Each of its modules, classes and functions has a twin in
`pytorch_lightning`, which takes its place for a while.
"""

import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

from trainer_app.compat.lightning_names import real_name

Twins = dict[int, tuple[Any, Any]]  # each original with its twin, by the original's id


@contextmanager
def twins_in_place(objects: Iterable[Any]) -> Iterator[None]:
    """Puts twins into the bases of the user's classes, and into the globals of all modules.

    Those of `objects` and of their attributes that are Lightning's own change their class.
    """
    twins = _find_twins()
    with ExitStack() as undo:
        if twins:
            _replace_bases(twins, undo)
            _replace_globals(twins, undo)
            for owner in objects:
                for value in [owner, *getattr(owner, "__dict__", {}).values()]:
                    _replace_class(value, twins, undo)
        yield


def _find_twins() -> Twins:
    twins: Twins = {}
    for name, module in list(sys.modules.items()):
        twin_name = real_name(name)
        if twin_name is None or module.__name__ != name:
            continue
        with suppress(ImportError):  # the two packages may be of different releases
            twin_module = importlib.import_module(twin_name)
            twins[id(module)] = (module, twin_module)
            for attribute, value in vars(module).items():
                is_defined_here = _is_code(value) and value.__module__ == name
                if is_defined_here and hasattr(twin_module, attribute):
                    twins[id(value)] = (value, getattr(twin_module, attribute))
    return twins


def _is_code(value: Any) -> bool:
    return issubclass(type(value), type | FunctionType)  # isinstance would wake lazy objects


def _replace_bases(twins: Twins, undo: ExitStack) -> None:
    subclasses: set[type] = set()
    for original, _ in twins.values():
        if isinstance(original, type):
            subclasses.update(type.__subclasses__(original))
    for cls in subclasses:
        if real_name(cls.__module__) is None:
            bases = cls.__bases__
            with suppress(TypeError):  # its layout forbids it, and so it stays as it is
                cls.__bases__ = tuple(twins.get(id(base), (base, base))[1] for base in bases)
                undo.callback(setattr, cls, "__bases__", bases)


def _replace_globals(twins: Twins, undo: ExitStack) -> None:
    for module_name, module in list(sys.modules.items()):
        if real_name(module_name) is not None or not issubclass(type(module), ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")
        for name, value in list(names.items()):
            if id(value) in twins:
                names[name] = twins[id(value)][1]
                undo.callback(names.__setitem__, name, value)


def _replace_class(value: Any, twins: Twins, undo: ExitStack) -> None:
    cls = type(value)
    if id(cls) in twins and not issubclass(cls, Enum):
        with suppress(TypeError):
            object.__setattr__(value, "__class__", twins[id(cls)][1])
            undo.callback(object.__setattr__, value, "__class__", cls)
