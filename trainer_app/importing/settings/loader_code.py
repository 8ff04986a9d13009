"""Reads from a class's code how its `train_dataloader` gets its batch size."""

import ast
import re
from collections.abc import Iterator

from trainer_app.importing import classes
from trainer_app.importing.sources.python_files import arguments_of, called_name

# The words by which code reads the layout, and the counts that each stands for.
_LAYOUT_WORDS = {
    r"world_size|num_replicas": {"devices", "num_nodes"},
    r"num_devices|device_count|num_gpus|n_gpus|trainer\.devices": {"devices"},
    r"num_nodes": {"num_nodes"},
    r"accumulate_grad_batches": {"accumulate_grad_batches"},
}
_SETTING = re.compile(r"(?:self\.)?(?:hparams\.)?_?([\w.]+)")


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
        self.makes_own_batches = False
        self.constant_size: int | None = None
        self.size_names: set[str] = set()
        self.divides_by: set[str] = set()
        self.changes_size = False

        reached = self._reached_from("train_dataloader")
        sizes = [size for method in reached for size in self._read_loaders(method)]
        for method in self._methods.get("train_dataloader", [])[:1]:
            self.makes_own_batches |= _returns_several(method)
        constants = [size.value for size in sizes if isinstance(size, ast.Constant)]
        if len(sizes) == 1 and constants and isinstance(constants[0], int):
            self.constant_size = constants[0]
        self.makes_own_batches |= constants == [None] * len(sizes) and bool(sizes)
        for size in sizes:
            self._trace(size, seen=set())

    def _reached_from(self, name: str) -> list[ast.FunctionDef]:
        """Returns a method, and those of the class that it calls."""
        reached = self._methods.get(name, [])[:1]
        for method in reached:
            for node in ast.walk(method):
                if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                    called = self._methods.get(node.func.attr, [])
                    reached += [each for each in called if each not in reached]
        return reached

    def _read_loaders(self, method: ast.FunctionDef) -> Iterator[ast.expr]:
        """Yields each expression that a method passes on as a batch size."""
        for call in ast.walk(method):
            if not isinstance(call, ast.Call):
                continue
            given = arguments_of(call)
            if called_name(call).endswith("DataLoader"):
                given = arguments_of(call, "dataset", "batch_size")
            sampler = given.get("batch_sampler")
            if sampler and not isinstance(sampler, ast.Constant):
                self.makes_own_batches = True
            if "batch_size" in given:
                yield given["batch_size"]

    def _trace(self, size: ast.expr, seen: set[str]) -> None:
        """Follows a batch size back through assignments and divisions."""
        if isinstance(size, ast.BinOp):
            counts = self._layout_counts(size.right, set())
            if isinstance(size.op, ast.Div | ast.FloorDiv) and counts:
                self.divides_by |= counts
                self._trace(size.left, seen)
            else:
                self.changes_size = True
        elif isinstance(size, ast.IfExp):
            self._trace(size.body, seen)
            self._trace(size.orelse, seen)
        elif isinstance(size, ast.Call) and called_name(size) in ("int", "max", "ceil", "round"):
            for argument in size.args:
                self._trace(argument, seen)
        elif (text := _as_attributes(size)) not in seen:
            seen.add(text)
            values = list(self._values_of(text))
            for value in values:
                self._trace(value, seen)
            is_handed_on = any(_as_attributes(value) not in (text, "None") for value in values)
            if not is_handed_on and (match := _SETTING.fullmatch(text)):
                self.size_names.add(match[1])

    def _layout_counts(self, divisor: ast.expr, seen: set[str]) -> set[str]:
        """Returns the counts of the layout that an expression reads, also through variables."""
        text = ast.unparse(divisor)
        found = set()
        for pattern, counts in _LAYOUT_WORDS.items():
            if re.search(pattern, text):
                found |= counts
        for name in set(re.findall(r"[A-Za-z_][\w.]*", text)) - seen:
            seen.add(name)
            for value in self._values_of(name):
                found |= self._layout_counts(value, seen)
        return found

    def _values_of(self, variable: str) -> Iterator[ast.expr]:
        """Yields what the class assigns to a variable, or returns from a method of that name."""
        name = variable.removeprefix("self.").removesuffix("()")
        for method in (each for same in self._methods.values() for each in same):
            if re.match(r"(val|test|predict)_dataloader", method.name):
                continue
            for node in ast.walk(method):
                if isinstance(node, ast.Return) and method.name == name and node.value:
                    yield node.value
                elif isinstance(node, ast.AugAssign) and _as_attributes(node.target) == variable:
                    yield ast.BinOp(node.target, node.op, node.value)
                elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                    targets = getattr(node, "targets", None) or [node.target]  # type: ignore[union-attr]
                    if variable in map(_as_attributes, targets):
                        yield node.value


def _as_attributes(expression: ast.expr) -> str:
    """Returns an expression's code, with `a["b"]` written as `a.b`."""
    return re.sub(r"\['(\w+)'\]", r".\1", ast.unparse(expression))


def _returns_several(method: ast.FunctionDef) -> bool:
    for node in ast.walk(method):
        if not isinstance(node, ast.Return):
            continue
        if isinstance(node.value, ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.DictComp):
            return True
        if isinstance(node.value, ast.Call) and called_name(node.value) == "CombinedLoader":
            return True
    return False
