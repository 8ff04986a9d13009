"""Reads from a class's code how its `train_dataloader` gets its batch size."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from trainer_app.importing import classes
from trainer_app.importing.sources.python_files import arguments_of, called_name, calls

# The words by which code reads the layout, and the counts that each stands for.
_LAYOUT_WORDS = {
    r"world_size|num_replicas": {"devices", "num_nodes"},
    r"num_devices|device_count|num_gpus|n_gpus|trainer\.devices": {"devices"},
    r"num_nodes": {"num_nodes"},
    r"accumulate_grad_batches": {"accumulate_grad_batches"},
}
_SETTING = re.compile(r"(?:self\.)?(?:hparams\.)?_?([\w.]+)")
_ROUNDING = ("int", "max", "ceil", "floor", "round")


@dataclass(frozen=True)
class _Expression:
    """An expression, and the method whose local variables it reads."""

    node: ast.expr
    method: ast.FunctionDef

    def part(self, node: ast.expr) -> "_Expression":
        return _Expression(node, self.method)


class LoaderCode:
    """What the code of a data module, or of a module with its own loaders, gives away.

    Attributes:
        makes_own_batches: It has a batch sampler, no batch size, or several loaders.
        constant_size: The batch size, where it is written in the code.
        size_names: The settings that the batch size is read from, as far as they can be traced.
        divides_by: The counts of the layout by which the code divides the batch size.
        changes_size: The code computes with the batch size in some other way.
    """

    def __init__(self, cls: type | None) -> None:
        self._methods = classes.methods(cls)
        self._reached = self._reached_from("train_dataloader")
        self._traced: set[ast.expr] = set()
        self.makes_own_batches = any(map(_returns_several, self._reached[:1]))
        self.constant_size: int | None = None
        self.size_names: set[str] = set()
        self.divides_by: set[str] = set()
        self.changes_size = False

        sizes = [size for method in self._reached for size in self._read_loaders(method)]
        if len(sizes) == 1 and isinstance(sizes[0].node, ast.Constant):
            constant = sizes[0].node.value
            self.makes_own_batches |= constant is None
            self.constant_size = constant if isinstance(constant, int) else None
        for size in sizes or self._divisions_of_a_batch():
            self._trace(size)

    def _reached_from(self, name: str) -> list[ast.FunctionDef]:
        """Returns a method, and those of the class that it calls."""
        reached = self._methods.get(name, [])[:1]
        for method in reached:
            for call in calls(method, *self._methods):
                reached += [
                    each for each in self._methods[called_name(call)] if each not in reached
                ]
        return reached

    def _read_loaders(self, method: ast.FunctionDef) -> Iterator[_Expression]:
        """Yields each expression that a method passes on as a batch size."""
        for call in ast.walk(method):
            if not isinstance(call, ast.Call) or called_name(call) in self._methods:
                continue
            given = arguments_of(call)
            if called_name(call).endswith("DataLoader"):
                given = arguments_of(call, "dataset", "batch_size")
            sampler = given.get("batch_sampler")
            if sampler and not isinstance(sampler, ast.Constant):
                self.makes_own_batches = True
            if "batch_size" in given:
                yield _Expression(given["batch_size"], method)

    def _divisions_of_a_batch(self) -> Iterator[_Expression]:
        """Stands in where the batch size reaches the loader unseen, as through `**options`."""
        for method in self._training_methods():
            for node in ast.walk(method):
                if isinstance(node, ast.AugAssign):
                    node = ast.BinOp(node.target, node.op, node.value)
                if not isinstance(node, ast.BinOp) or "batch" not in ast.unparse(node.left):
                    continue
                if self._layout_counts(_Expression(node.right, method), set()):
                    yield _Expression(node, method)

    def _trace(self, size: _Expression) -> None:
        """Follows a batch size back through assignments and divisions."""
        node = size.node
        if node in self._traced or isinstance(node, ast.Constant):
            return
        self._traced.add(node)
        if isinstance(node, ast.BinOp):
            counts = self._layout_counts(size.part(node.right), set())
            if isinstance(node.op, ast.Div | ast.FloorDiv) and counts:
                self.divides_by |= counts
                self._trace(size.part(node.left))
            else:
                self.changes_size = True
        elif isinstance(node, ast.IfExp):
            self._trace(size.part(node.body))
            self._trace(size.part(node.orelse))
        elif isinstance(node, ast.BoolOp):
            for value in node.values:
                self._trace(size.part(value))
        elif isinstance(node, ast.Call) and called_name(node) in _ROUNDING:
            for argument in node.args:
                self._trace(size.part(argument))
        else:
            self._trace_name(size)

    def _trace_name(self, size: _Expression) -> None:
        values = list(self._values_of(size))
        for value in values:
            self._trace(value)
        if values and not isinstance(size.node, ast.Name):
            return
        if not values and (match := _SETTING.fullmatch(_as_attributes(size.node))):
            self.size_names.add(match[1])
        elif not values and isinstance(size.node, ast.Call):
            self.changes_size = True  # It is some function's result.

    def _layout_counts(self, divisor: _Expression, seen: set[ast.expr]) -> set[str]:
        """Returns the counts of the layout that an expression reads, also through variables."""
        found = set()
        for pattern, counts in _LAYOUT_WORDS.items():
            if re.search(pattern, ast.unparse(divisor.node)):
                found |= counts
        for node in ast.walk(divisor.node):
            if isinstance(node, ast.Name | ast.Attribute) and node not in seen:
                seen.add(node)
                for value in self._values_of(divisor.part(node)):
                    found |= self._layout_counts(value, seen)
        return found

    def _values_of(self, variable: _Expression) -> Iterator[_Expression]:
        """Yields what a variable or an attribute is set to, or what a method returns."""
        node = variable.node
        if isinstance(node, ast.Call):
            node = node.func
        text = _as_attributes(node)
        if isinstance(node, ast.Name):
            yield from _assignments(variable.method, text)
            yield from self._passed_for(text, variable.method)
            return
        for method in self._training_methods():
            yield from _assignments(method, text)
        for method in self._methods.get(text.removeprefix("self."), []):
            for statement in ast.walk(method):
                if isinstance(statement, ast.Return) and statement.value:
                    yield _Expression(statement.value, method)

    def _passed_for(self, parameter: str, method: ast.FunctionDef) -> Iterator[_Expression]:
        """Yields what the way from `train_dataloader` passes for a parameter of a method."""
        names = [argument.arg for argument in method.args.args if argument.arg != "self"]
        for caller in self._reached:
            for call in calls(caller, method.name):
                if passed := arguments_of(call, *names).get(parameter):
                    yield _Expression(passed, caller)

    def _training_methods(self) -> list[ast.FunctionDef]:
        methods = [method for same in self._methods.values() for method in same]
        return [each for each in methods if not re.match(r"(val|test|predict)_data", each.name)]


def _assignments(method: ast.FunctionDef, variable: str) -> Iterator[_Expression]:
    for node in ast.walk(method):
        if isinstance(node, ast.AugAssign) and _as_attributes(node.target) == variable:
            yield _Expression(ast.BinOp(node.target, node.op, node.value), method)
        elif isinstance(node, ast.Assign) and variable in map(_as_attributes, node.targets):
            yield _Expression(node.value, method)
        elif isinstance(node, ast.AnnAssign) and _as_attributes(node.target) == variable:
            yield _Expression(node.value or ast.Constant(None), method)


def _as_attributes(expression: ast.expr) -> str:
    """Returns an expression's code, with `a["b"]` and `a.get("b", 1)` written as `a.b`."""
    return re.sub(r"\['(\w+)'\]|\.get\('(\w+)'[^()]*\)", r".\1\2", ast.unparse(expression))


def _returns_several(method: ast.FunctionDef) -> bool:
    for node in ast.walk(method):
        if not isinstance(node, ast.Return):
            continue
        if isinstance(node.value, ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.DictComp):
            return True
        if isinstance(node.value, ast.Call) and called_name(node.value) == "CombinedLoader":
            return True
    return False
