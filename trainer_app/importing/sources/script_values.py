"""Tells what an expression in a Hydra project's script reads from the config, or builds from it."""

import ast
import copy
from typing import Any

import pytorch_lightning as pl

from trainer_app.config.kinds import is_node
from trainer_app.importing import classes
from trainer_app.importing.parts import role_of
from trainer_app.importing.sources import expressions
from trainer_app.importing.sources.expressions import NotConstant
from trainer_app.importing.sources.python_files import PythonFile, called_name
from trainer_app.importing.tree import ABSENT, Key, Tree, dotted, reference_to

_COPYING = ("to_container", "to_object", "dict", "deepcopy")  # Each gives its argument's content.
_LIGHTNING_BASES = ("Module", "Callback", "Logger")


class ScriptValues:
    """Reads the expressions of one file."""

    def __init__(self, file: PythonFile, tree: Tree) -> None:
        self._file = file
        self._tree = tree
        self._sections = [name for name in tree.root if name != "hydra_env_set"]
        self._config_names = {"cfg", "config"}
        for function in file.definitions.values():
            is_main = any("main(" in ast.unparse(each) for each in function.decorator_list)
            if is_main and isinstance(function, ast.FunctionDef):
                self._config_names |= {argument.arg for argument in function.args.args[:1]}

    def value(self, expression: ast.expr) -> Any:
        """Returns an expression as a config value, or raises `NotConstant`."""
        return expressions.value_of(expression, self._file, self._special)

    def key(self, expression: ast.expr) -> Key | None:
        """Returns the key that `cfg.a.b`, `cfg["a"]` or `cfg.get("a")` reads, if it is there."""
        variable, key = self._path(expression)
        if not variable or variable in self._file.imported or self._builder(variable):
            return None
        return key if key and self._tree.has(key) else None

    def is_whole_config(self, expression: ast.expr) -> bool:
        """Returns whether an expression is the config itself."""
        variable, key = self._path(expression)
        return variable in self._config_names and not key

    def is_in_config(self, expression: ast.expr) -> bool:
        """Returns whether an expression names a key of the config, which may be a new one."""
        variable, key = self._path(expression)
        is_access = isinstance(expression, ast.Attribute | ast.Subscript)
        return is_access and variable in self._config_names and bool(key)

    def whole_config(self) -> dict[str, str]:
        """Returns a mapping that refers to each top-level key."""
        return {name: reference_to((name,)) for name in self._sections}

    def instantiated(self, call: ast.Call) -> Key | None:
        """Returns the key of the node that a call to `instantiate` builds."""
        if called_name(call) != "instantiate" or not call.args:
            return None
        key = self.key(call.args[0])
        return self._tree.origin(key) if key else None

    def class_called(self, call: ast.Call) -> type | None:
        """Returns the class that a call builds, where it may be one of Lightning's kinds."""
        name = called_name(call)
        if not name[:1].isupper():
            return None
        definition = self._file.definitions.get(name)
        if definition and not self._file.is_safe_to_import:
            bases = [ast.unparse(base) for base in getattr(definition, "bases", [])]
            if not any(base.endswith(_LIGHTNING_BASES) for base in bases):
                return None
        try:
            found = classes.load(expressions.dotted_path(call.func, self._file))
        except (NotConstant, classes.DoesNotImport):
            return None
        return found if isinstance(found, type) else None

    def _special(self, expression: ast.expr) -> Any:
        if key := self.key(expression):
            return reference_to(key)
        variable, key = self._path(expression)
        if variable and self._is_data(variable):
            return "${datamodule:" + dotted(key) + "}"
        if isinstance(expression, ast.Call) and (built := self.instantiated(expression)):
            return self._built(expression, built)
        return ABSENT

    def _built(self, call: ast.Call, key: Key) -> Any:
        """Returns what stands for `instantiate(cfg.net, width=8)` as another object's argument."""
        node = self._tree.get(key)
        if not is_node(node) or len(call.args) > 1 or not all(each.arg for each in call.keywords):
            raise NotConstant
        if not call.keywords:
            return reference_to(key)
        entries = {name: reference_to((*key, name)) for name in node}
        entries |= {name: copy.deepcopy(node[name]) for name in node if str(name).startswith("_")}
        return entries | {each.arg: self.value(each.value) for each in call.keywords}

    def _builder(self, variable: str) -> ast.Call | None:
        """Returns the call that builds the object in a variable."""
        value = self._file.assigned(variable)
        if not isinstance(value, ast.Call) or variable in self._config_names:
            return None
        name = called_name(value)
        return value if name == "instantiate" or name[:1].isupper() else None

    def _is_data(self, variable: str) -> bool:
        call = self._builder(variable)
        if not call:
            return False
        if called_name(call) != "instantiate":
            return classes.is_subclass(self.class_called(call), pl.LightningDataModule)
        key = self.instantiated(call)
        return key is not None and role_of(self._tree, key) == "data"

    def _path(self, expression: ast.expr, seen: tuple[str, ...] = ()) -> tuple[str | None, Key]:
        """Returns the variable that an expression starts from, and the names that it reads."""
        if isinstance(expression, ast.Name):
            assigned = self._file.assigned(expression.id)
            if assigned and expression.id not in seen:  # as after `options = cfg.train`
                variable, key = self._path(assigned, (*seen, expression.id))
                if variable in self._config_names:
                    return variable, key
            return expression.id, ()
        if isinstance(expression, ast.Attribute):
            owner, name = expression.value, expression.attr
        elif isinstance(expression, ast.Subscript) and isinstance(expression.slice, ast.Constant):
            owner, name = expression.value, str(expression.slice.value)
        elif not isinstance(expression, ast.Call) or not expression.args:
            return None, ()
        elif called_name(expression) in _COPYING and not _adds_entries(expression):
            return self._path(expression.args[0], seen)
        elif _is_get(expression):
            owner, name = expression.func.value, expression.args[0].value  # type: ignore[attr-defined]
        else:
            return None, ()
        variable, key = self._path(owner, seen)
        return variable, (*key, name)


def _adds_entries(call: ast.Call) -> bool:
    return called_name(call) == "dict" and bool(call.keywords)


def _is_get(call: ast.Call) -> bool:
    return getattr(call.func, "attr", "") == "get" and isinstance(call.args[0], ast.Constant)
