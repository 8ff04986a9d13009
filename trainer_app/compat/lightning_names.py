"""Makes `lightning.pytorch` another name for `pytorch_lightning`, in a rank's process.

The two packages are one code base published twice, with distinct classes, and a Trainer refuses the other's. With one
set of classes, a module, a data module and callbacks may each come from either.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_SAME = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def _real_name(name: str) -> str | None:
    package = ".".join(name.split(".")[:2])
    return _SAME[package] + name[len(package) :] if package in _SAME else None


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(fullname, self) if _real_name(fullname) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_real_name(module.__name__) or "")


def unify() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "lightning"]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Alias())
