"""Chooses the units: the modules whose weights are gathered together, just while they run.

A unit is known by its path in the model. Parameters that belong to no unit belong to the root,
whose path is "", and which stays gathered for a whole forward and backward pass.
"""

import fnmatch
from collections import Counter
from collections.abc import Iterator

from torch import nn

from trainer_app.errors import Refused
from trainer_app.phrases import listed

ROOT = ""

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_MOST_IN_ONE_UNIT = 0.5  # of the model's parameters
_LEAST_IN_A_SINGLE_LAYER = 0.05
_MOST_NAMES = 8


def find_repeated(model: nn.Module) -> list[str]:
    """Returns the model's repeated blocks, and its large layers if the blocks are not the most."""
    total = _size(model)
    paths = list(_repeated_blocks(model, ROOT, total))
    in_root = [name for name, unit in owners(model, paths).items() if unit == ROOT]
    if sum(model.get_parameter(name).numel() for name in in_root) > _MOST_IN_ONE_UNIT * total:
        paths += _large_layers(model, ROOT, set(paths), _LEAST_IN_A_SINGLE_LAYER * total)
    return _in_model_order(model, paths)


def find_named(model: nn.Module, patterns: list[str]) -> list[str]:
    """Returns the modules that `trainer.shard_units` names. A list stands for its members."""
    paths: list[str] = []
    for pattern in patterns:
        matches = [
            path
            for path, module in model.named_modules(remove_duplicate=False)
            if path != ROOT and _size(module) > 0 and _matches(path, module, pattern)
        ]
        if not matches:
            raise _matches_nothing(model, pattern)
        for path in matches:
            paths += _callable_parts(model.get_submodule(path), path)
    return _in_model_order(model, paths)


def owners(model: nn.Module, unit_paths: list[str]) -> dict[str, str]:
    """Returns each parameter's unit, by the parameter's first name.

    That is the innermost unit around it. A parameter that is tied across units goes to the root.
    """
    paths_by_module = {id(model.get_submodule(path)): path for path in unit_paths}
    units_by_path = {}
    found: dict[int, set[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        units_by_path[ROOT] = ROOT
        around = units_by_path[path.rpartition(".")[0]]
        units_by_path[path] = paths_by_module.get(id(module), around)
        for parameter in module.parameters(recurse=False):
            found.setdefault(id(parameter), set()).add(units_by_path[path])

    result = {}
    for name, parameter in model.named_parameters():
        units = found[id(parameter)]
        result[name] = units.pop() if len(units) == 1 else ROOT
    return result


def _repeated_blocks(parent: nn.Module, path: str, total: int) -> Iterator[str]:
    children = {
        _join(path, name): child for name, child in parent.named_children() if _has_matrix(child)
    }
    classes = Counter(type(child) for child in children.values())
    for child_path, child in children.items():
        inner = list(_repeated_blocks(child, child_path, total))
        is_repeated = classes[type(child)] > 1 and _is_callable(child)
        if is_repeated and isinstance(parent, _LISTS):
            is_block = not inner or _size(child) <= _MOST_IN_ONE_UNIT * total
        else:  # such as self.down1 and self.down2, which may hold lists of blocks
            has_list = any(isinstance(each, _LISTS) for each in child.modules())
            has_layers = any(map(_has_matrix, child.children()))
            is_block = is_repeated and has_layers and not (inner and has_list)
        if is_block:
            yield child_path
        else:
            yield from inner


def _large_layers(parent: nn.Module, path: str, units: set[str], least: float) -> Iterator[str]:
    for name, child in parent.named_children():
        child_path = _join(path, name)
        if child_path in units or _size(child) < least:
            continue
        has_own_matrix = any(each.dim() > 1 for each in child.parameters(recurse=False))
        if has_own_matrix and _is_callable(child):
            yield child_path
        else:
            yield from _large_layers(child, child_path, units, least)


def _callable_parts(module: nn.Module, path: str) -> Iterator[str]:
    if _is_callable(module):
        yield path
        return
    for name, child in module.named_children():
        yield from _callable_parts(child, _join(path, name))


def _in_model_order(model: nn.Module, paths: list[str]) -> list[str]:
    """Returns one path for each of those modules."""
    chosen = {id(model.get_submodule(path)) for path in paths}
    return [path for path, module in model.named_modules() if id(module) in chosen]


def _matches(path: str, module: nn.Module, pattern: str) -> bool:
    """Returns whether the pattern fits the class, or the path. There, `*` stops at a dot."""
    cls = type(module)
    if pattern == f"{cls.__module__}.{cls.__qualname__}":
        return True
    if fnmatch.fnmatchcase(cls.__name__, pattern):
        return True
    return _fits(path.split("."), pattern.split("."))


def _fits(names: list[str], globs: list[str]) -> bool:
    """Compares name by name. A first `*` stands for any number of names, as in `*.layers.*`."""
    if globs[0] == "*" and len(globs) > 1:
        globs = globs[1:]
        names = names[-len(globs) :]
    return len(names) == len(globs) and all(map(fnmatch.fnmatchcase, names, globs))


def _matches_nothing(model: nn.Module, pattern: str) -> Refused:
    modules = {path: each for path, each in model.named_modules() if path and _size(each) > 0}
    by_depth = sorted(modules, key=lambda path: path.count("."))
    classes = dict.fromkeys(type(modules[path]).__name__ for path in by_depth)
    return Refused(
        f"trainer.shard_units holds {pattern}, which matches no module that has parameters.\n"
        f"The model has the modules {listed(by_depth, _MOST_NAMES)}, and the classes "
        f"{listed(list(classes), _MOST_NAMES)}. Name some of those, or leave it at auto."
    )


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.dim() > 1 for parameter in module.parameters())


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")
