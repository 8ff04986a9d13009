"""Copies into a Hydra project's config the arguments that its script passes by hand.

Two examples are `instantiate(cfg.model, _recursive_=False)` and `Trainer(max_epochs=cfg.epochs)`.
"""

import ast
from typing import Any

from trainer_app.importing.notes import Notes
from trainer_app.importing.parts import Parts
from trainer_app.importing.sources import expressions
from trainer_app.importing.sources.python_files import ProjectFiles, PythonFile, called_name, calls
from trainer_app.importing.sources.source import Source
from trainer_app.importing.tree import ABSENT, Key, dotted, is_node, reference_to

_TRAINER_IN_SCRIPT = ("trainer_in_script",)


def apply(source: Source, parts: Parts, files: ProjectFiles, notes: Notes) -> None:
    """Reads the script, or the nearest file that it imports and that calls `fit`."""
    if not source.script:
        return
    candidates = [source.script, *files.imported_by(source.script)]
    file = next((each for each in candidates if _builds_and_fits(each)), source.script)
    reader = _Reader(file, source, parts, notes)
    for call in calls(file.syntax, "instantiate"):
        key = reader.config_key(call.args[0]) if call.args else None
        if key and key in (parts.module, parts.data, parts.trainer):
            reader.copy_arguments(call, key)
    for call in calls(file.syntax, "Trainer")[:1]:
        unpacked = [reader.config_key(each.value) for each in call.keywords if each.arg is None]
        parts.trainer = next(filter(None, unpacked), parts.trainer or _TRAINER_IN_SCRIPT)
        reader.copy_arguments(call, parts.trainer)
    for call in calls(file.syntax, "seed_everything")[:1]:
        if call.args and not parts.seed:
            parts.seed = reader.config_key(call.args[0]) or reader.store(call.args[0], ("seed",))


def _builds_and_fits(file: PythonFile) -> bool:
    return bool(calls(file.syntax, "fit") and calls(file.syntax, "instantiate", "Trainer"))


class _Reader:
    def __init__(self, file: PythonFile, source: Source, parts: Parts, notes: Notes) -> None:
        self._file = file
        self._tree = source.tree
        self._parts = parts
        self._notes = notes

    def copy_arguments(self, call: ast.Call, key: Key) -> None:
        """Sets a call's keyword arguments under `key`."""
        for keyword in call.keywords:
            if keyword.arg is None:
                continue
            if key == self._parts.trainer and keyword.arg in ("callbacks", "logger"):
                self._add_objects(keyword.value, keyword.arg)
            elif not self.store(keyword.value, (*key, keyword.arg)):
                self._notes.warn(
                    f"{self._file} computes {keyword.arg}={ast.unparse(keyword.value)} for "
                    f"{dotted(key)}, which the experiment lacks.\nSet it in the file."
                )

    def store(self, expression: ast.expr, key: Key) -> Key | None:
        """Sets `key` to an expression's value and returns it, unless that cannot be told."""
        if self.config_key(expression) == key:
            return key
        try:
            value = expressions.value_of(expression, self._file, self._interpolation)
        except expressions.NotConstant:
            return None
        self._tree.set(key, value)
        return key

    def _add_objects(self, expression: ast.expr, argument: str) -> None:
        """Adds the callbacks or loggers that the script makes itself, not from the config."""
        if isinstance(expression, ast.Name):
            expression = self._file.assigned(expression.id) or expression
        keys = self._parts.callbacks if argument == "callbacks" else self._parts.loggers
        for number, item in enumerate(getattr(expression, "elts", [expression])):
            if isinstance(item, ast.Name):
                item = self._file.assigned(item.id) or item
            if not isinstance(item, ast.Call) or not called_name(item)[:1].isupper():
                continue
            key = (f"{argument}_in_script", str(number))
            if self.store(item, key) and is_node(self._tree.get(key)):
                keys.append(key)
            else:
                self._notes.warn(
                    f"{self._file} makes a {called_name(item)} from values that it computes, so "
                    f"the experiment lacks it.\nAdd it to the file, under {argument}."
                )

    def config_key(self, expression: ast.expr) -> Key | None:
        """Returns the key that `cfg.a.b`, `cfg["a"]` or `cfg.get("a")` reads, if it is there."""
        variable, key = _access_path(expression)
        is_config = variable and variable not in self._file.imported and not self._is_data(variable)
        if is_config and key and self._tree.has(key):
            return key
        return None

    def _interpolation(self, expression: ast.expr) -> Any:
        if key := self.config_key(expression):
            return reference_to(key)
        variable, key = _access_path(expression)
        if variable and self._is_data(variable):
            return "${datamodule:" + dotted(key) + "}"
        return ABSENT

    def _is_data(self, variable: str) -> bool:
        """Returns whether a variable holds the built data module."""
        value = self._file.assigned(variable)
        if not isinstance(value, ast.Call) or called_name(value) != "instantiate" or not value.args:
            return False
        return _access_path(value.args[0])[1] == self._parts.data


def _access_path(expression: ast.expr) -> tuple[str | None, Key]:
    """Returns the variable that an expression starts from, and the names that it reads in turn."""
    if isinstance(expression, ast.Name):
        return expression.id, ()
    if isinstance(expression, ast.Attribute):
        owner, name = expression.value, expression.attr
    elif isinstance(expression, ast.Subscript) and isinstance(expression.slice, ast.Constant):
        owner, name = expression.value, str(expression.slice.value)
    elif _is_get(expression):
        owner, name = expression.func.value, expression.args[0].value  # type: ignore[attr-defined]
    else:
        return None, ()
    variable, key = _access_path(owner)
    return variable, (*key, name)


def _is_get(expression: ast.expr) -> bool:
    if not isinstance(expression, ast.Call) or getattr(expression.func, "attr", "") != "get":
        return False
    return bool(expression.args) and isinstance(expression.args[0], ast.Constant)
