"""Makes `lightning.pytorch` another name for `pytorch_lightning`.

The two packages are one code base published twice, with distinct classes, and a Trainer refuses
the other's. With one set of classes, a module, a data module and callbacks may each come from
either package.
"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ALIASES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def real_name(name: str) -> str | None:
    """Returns the module that `name` is an alias of, if it is one."""
    package = ".".join(name.split(".")[:2])
    if package not in _ALIASES:
        return None
    return _ALIASES[package] + name.removeprefix(package)


class _AliasImporter(MetaPathFinder, Loader):
    """Answers the import of an alias with the real module."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if real_name(fullname) is None:
            return None
        return ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        target = real_name(module.__name__)
        assert target is not None
        sys.modules[module.__name__] = importlib.import_module(target)


def _unload_lightning() -> dict[str, ModuleType]:
    """Takes the `lightning` package out of `sys.modules`, and returns what was there."""
    names = [name for name in sys.modules if name.partition(".")[0] == "lightning"]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def one_lightning() -> Iterator[None]:
    """Makes imports from `lightning.pytorch` give the classes of `pytorch_lightning`."""
    imported_before = _unload_lightning()
    importer = _AliasImporter()
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        _unload_lightning()
        sys.modules.update(imported_before)
