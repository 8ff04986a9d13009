"""Turns an expression in a project's script into a config value, without running it."""

import ast
from collections.abc import Callable
from typing import Any

from trainer_app.config import resolving
from trainer_app.importing import classes
from trainer_app.importing.sources.python_files import PythonFile, called_name
from trainer_app.importing.tree import ABSENT


class NotConstant(Exception):
    """Only running the script would give the expression's value."""


def dotted_path(expression: ast.expr, file: PythonFile) -> str:
    """Returns the import path of what a name such as `pl.Trainer` stands for in a file."""
    if isinstance(expression, ast.Attribute):
        return f"{dotted_path(expression.value, file)}.{expression.attr}"
    if not isinstance(expression, ast.Name):
        raise NotConstant
    name = expression.id
    if name in file.definitions:
        return file.path_of(name)
    if name in file.imported:
        return file.imported[name]
    for path in file.imported.values():
        if path.endswith(".*") and hasattr(classes.load_module(path[:-2]), name):
            return f"{path[:-2]}.{name}"
    if name in ("len", "int", "float", "str", "sum", "min", "max"):
        return f"builtins.{name}"
    raise NotConstant


def value_of(
    expression: ast.expr, file: PythonFile, special: Callable[[ast.expr], Any] = lambda _: ABSENT
) -> Any:
    """Returns a literal as it is, and a call to a class as a `_target_` node.

    `special` may give the value of any part first, and returns `ABSENT` to pass.
    """

    def evaluate(node: ast.expr | None, variables: tuple[str, ...]) -> Any:
        if node is None:
            raise NotConstant
        if (value := special(node)) is not ABSENT:
            return value
        if isinstance(node, ast.Name) and node.id not in variables:
            return evaluate(file.assigned(node.id), (*variables, node.id))
        if isinstance(node, ast.List | ast.Tuple):
            return [evaluate(item, variables) for item in node.elts]
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return {evaluate(key, variables): evaluate(item, variables) for key, item in pairs}
        if isinstance(node, ast.Call):
            return _call_as_node(node, file, lambda part: evaluate(part, variables))
        try:
            return resolving.escape(ast.literal_eval(node))
        except ValueError:
            raise NotConstant from None

    return evaluate(expression, ())


def entries_of(expression: ast.expr, file: PythonFile) -> dict[str, ast.expr]:
    """Returns the entries of a dict with constant keys, so that each can be evaluated alone."""
    if isinstance(expression, ast.Name) and (assigned := file.assigned(expression.id)):
        expression = assigned
    if isinstance(expression, ast.Constant) and expression.value is None:
        return {}
    if isinstance(expression, ast.Dict) and None not in expression.keys:
        pairs = zip(expression.keys, expression.values, strict=True)
        return {value_of(key, file): value for key, value in pairs if key}
    if isinstance(expression, ast.Call) and called_name(expression) == "dict":
        return _keywords(expression)
    raise NotConstant


def _keywords(call: ast.Call) -> dict[str, ast.expr]:
    if any(keyword.arg is None for keyword in call.keywords):
        raise NotConstant
    return {str(keyword.arg): keyword.value for keyword in call.keywords}


def _call_as_node(call: ast.Call, file: PythonFile, evaluate: Callable[[ast.expr], Any]) -> Any:
    named = {name: evaluate(value) for name, value in _keywords(call).items()}
    function, positional = call.func, call.args
    if called_name(call) == "dict" and not positional:
        return named
    if called_name(call) == "lazy_instance" and positional:
        function, *positional = positional
    try:
        path = dotted_path(function, file)
        target = classes.load(path)
    except classes.DoesNotImport:
        raise NotConstant from None
    names = list(classes.parameters(target))
    if not isinstance(target, type) or len(positional) > len(names):
        raise NotConstant
    return {"_target_": path} | dict(zip(names, map(evaluate, positional), strict=False)) | named
