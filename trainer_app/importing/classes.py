"""Imports the classes that a config names, and reads their bases, signatures and code."""

import ast
import importlib
import inspect
import itertools
import sys
import textwrap
import typing
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

EMPTY = inspect.Parameter.empty
_LIGHTNING = ("pytorch_lightning", "lightning", "lightning_fabric")


class DoesNotImport(Exception):
    """A dotted path or a module cannot be imported. The text is the cause."""


@dataclass(frozen=True)
class Parameter:
    """One argument of a class or a function. What it lacks is `EMPTY`."""

    hint: Any
    default: Any


def load(path: str) -> Any:
    """Returns the object at a dotted path."""
    try:
        first, *names = path.split(".")
        found = importlib.import_module(first)
        for name in names:
            if hasattr(found, "__path__") and not hasattr(found, name):
                found = importlib.import_module(f"{found.__name__}.{name}")
            else:
                found = getattr(found, name)
        return found
    except (Exception, SystemExit) as error:
        raise DoesNotImport(_cause(error)) from None


def load_module(name: str) -> Any:
    """Imports a module."""
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise DoesNotImport(_cause(error)) from None


def modules_of(paths: list[str]) -> list[str]:
    """Returns the modules that dotted paths lead into, without Lightning's and torch's.

    Nothing is imported, so a module is told from a class by its first letter.
    """
    modules = []
    for path in paths:
        names = itertools.takewhile(lambda name: not name[:1].isupper(), path.split(".")[:-1])
        module = ".".join(names)
        top = module.partition(".")[0]
        if top.isidentifier() and top not in (*_LIGHTNING, "torch", *sys.stdlib_module_names):
            modules.append(module)
    return list(dict.fromkeys(modules))


def _cause(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def path_of(target: Any) -> str:
    """Returns the dotted path of a class or a function."""
    return f"{target.__module__}.{target.__qualname__}"


def product(target: Any) -> type | None:
    """Returns the class of what calling `target` gives, where that can be told without a call."""
    if inspect.isclass(target):
        return target
    with suppress(Exception):
        returned = typing.get_type_hints(target).get("return")
        if inspect.isclass(returned):
            return returned
    owner = getattr(target, "__self__", None)  # of a class method, such as load_from_checkpoint
    if inspect.isclass(owner):
        return owner
    return None


def is_subclass(cls: Any, base: Any) -> bool:
    """Like `issubclass`, but false for what is not a class."""
    try:
        return issubclass(cls, base)
    except TypeError:
        return False


def is_lightnings(target: Any) -> bool:
    """Returns whether Lightning defines a class."""
    return target.__module__.partition(".")[0] in _LIGHTNING


def is_librarys(target: Any) -> bool:
    """Returns whether Lightning or torch defines a class."""
    return is_lightnings(target) or target.__module__.partition(".")[0] == "torch"


def parameters(target: Any) -> dict[str, Parameter]:
    """Returns the named arguments of a target, with those that `**kwargs` hands to its bases."""
    functions = [target]
    if inspect.isclass(target):
        functions = [vars(base)["__init__"] for base in target.__mro__ if "__init__" in vars(base)]
    found: dict[str, Parameter] = {}
    for function in functions:
        declared = _declared(function)
        for parameter in declared:
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.name != "self":
                hint = _evaluate_hint(parameter.annotation, function)
                found.setdefault(parameter.name, Parameter(hint, parameter.default))
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in declared):
            break
    return found


def accepts(target: Any, name: str) -> bool:
    """Returns whether a target can be called with an argument of this name."""
    declared = _declared(target)
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in declared)
    return takes_any or any(parameter.name == name for parameter in declared)


def required(target: Any) -> list[str]:
    """Returns the names of the arguments that have no default, in order."""
    return [
        parameter.name
        for parameter in _declared(target)
        if parameter.default is EMPTY
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


def _declared(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # A built-in may have no signature.
        return [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]


def _evaluate_hint(annotation: Any, function: Any) -> Any:
    """Evaluates one annotation, so that a name that only type checkers import spoils no other."""
    if annotation is EMPTY:
        return EMPTY
    module = sys.modules.get(getattr(function, "__module__", ""))
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, getattr(module, "__dict__", {}))["value"]
    except Exception:
        return EMPTY


def methods(cls: type | None) -> dict[str, list[ast.FunctionDef]]:
    """Returns the code of the methods that a class and its bases outside Lightning define."""
    found: dict[str, list[ast.FunctionDef]] = {}
    for base in getattr(cls, "__mro__", ()):
        if base is object or is_librarys(base):
            continue
        with suppress(OSError, TypeError, SyntaxError):  # There may be no source code.
            definition = ast.parse(textwrap.dedent(inspect.getsource(base)))
            for node in ast.walk(definition):
                if isinstance(node, ast.FunctionDef):
                    found.setdefault(node.name, []).append(node)
    return found


def code(cls: type | None) -> str:
    """Returns the code of `methods` as one text, without comments."""
    return "\n".join(ast.unparse(method) for same in methods(cls).values() for method in same)
