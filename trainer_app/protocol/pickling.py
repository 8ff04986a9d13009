"""Pickles the user's objects for a spawned process, with the classes that it could not import."""

import importlib
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """A cloudpickle whose loading also defines, in `__main__`, what came from `__main__`.

    So the other process finds those classes by name, as plain pickle and a `_target_` need to.
    """

    def dump(self, value: Any) -> None:
        """Writes a pickle that `pickle.load` reads."""
        self._from_main: list[Any] = []
        self._checked_modules = cloudpickle.list_registry_pickle_by_value()
        self._modules_by_value: list[ModuleType] = []
        try:
            # The list is pickled after the value, and is complete by then.
            super().dump(Call(_define_in_main, value, self._from_main))
        finally:
            for module in self._modules_by_value:
                cloudpickle.unregister_pickle_by_value(module)

    def reducer_override(self, value: Any) -> Any:
        """Notes where each class and function comes from, and leaves the rest to cloudpickle."""
        if isinstance(value, ModuleType) and value.__name__ == "lightning":
            return importlib.import_module, ("lightning",)  # a rank hides it from sys.modules
        if isinstance(value, type | FunctionType):
            if value.__module__ != "__main__":
                self._copy_unless_importable(value.__module__)
            elif getattr(sys.modules["__main__"], value.__qualname__, None) is value:
                self._from_main.append(value)
        return super().reducer_override(value)

    def _copy_unless_importable(self, name: str) -> None:
        """Has a module's code travel too, if it was loaded from a file outside the import path."""
        if name in self._checked_modules:
            return
        self._checked_modules.add(name)
        module = sys.modules.get(name)
        if module is None or not (vars(module).get("__file__") or "").endswith(".py"):
            return
        package = name.partition(".")[0]
        if not any(finder.find_spec(package, None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(module)
            self._modules_by_value.append(module)


class Call:
    """Is unpickled as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _define_in_main(value: Any, definitions: list[Any]) -> Any:
    for definition in definitions:
        setattr(sys.modules["__main__"], definition.__name__, definition)
    return value
