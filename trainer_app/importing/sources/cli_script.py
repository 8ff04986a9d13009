"""Reads what a project's `LightningCLI(...)` call and its subclass add to the YAML file."""

import ast
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trainer_app.importing import classes
from trainer_app.importing.sources import expressions
from trainer_app.importing.sources.expressions import NotConstant
from trainer_app.importing.sources.python_files import (
    ProjectFiles,
    PythonFile,
    arguments_of,
    called_name,
    calls,
)

_READ_METHODS = ("__init__", "add_arguments_to_parser")


@dataclass(frozen=True)
class Link:
    """One `link_arguments`. `function` is its `compute_fn`, in `file`."""

    sources: list[str]
    target: str
    on_instantiate: bool
    function: ast.expr | None
    file: PythonFile


@dataclass
class CliScript:
    """What a script tells LightningCLI.

    Attributes:
        classes: The class of each section, such as `model`, or its base where the file chooses.
        defaults: Values by dotted key, which the YAML file overrides.
        callback_keys: The sections that are callbacks.
        optimizer_links: Where `link_to` sends an optimizer's or a scheduler's section.
        seed: What `seed_everything` is given before LightningCLI is called.
        interpolates: Whether `${...}` in the YAML file is an interpolation.
        warnings: What could not be read.
    """

    file: PythonFile | None = None
    classes: dict[str, str] = field(default_factory=dict)
    defaults: list[tuple[str, Any]] = field(default_factory=list)
    default_files: list[str] = field(default_factory=list)
    extra_callbacks: list[Any] = field(default_factory=list)
    callback_keys: list[str] = field(default_factory=list)
    optimizer_keys: dict[str, str] = field(default_factory=dict)
    optimizer_links: dict[str, str] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)
    seed: Any = None
    interpolates: bool = True
    warnings: list[str] = field(default_factory=list)


def find_all(files: ProjectFiles) -> list[PythonFile]:
    """Returns the files that call LightningCLI or a subclass, nearest to the source first."""
    subclasses = _subclasses(files)
    names = ["LightningCLI", *subclasses]
    return [file for file in files.containing("|".join(names)) if calls(file.syntax, *names)]


def read(file: PythonFile, files: ProjectFiles) -> CliScript:
    """Reads the first call to LightningCLI or a subclass in a file."""
    script = CliScript(file, interpolates=False)
    subclasses = _subclasses(files, first=file)
    for call in calls(file.syntax, "LightningCLI", *subclasses)[:1]:
        for seeding in calls(file.syntax, "seed_everything"):
            if seeding.lineno < call.lineno:
                _Reader(script, file).seeding(seeding)
        definitions = _with_bases(called_name(call), subclasses)
        for home, definition in definitions:
            for inner in calls(definition, "__init__"):
                _Reader(script, home).constructor(inner, is_forwarding=True)
        _Reader(script, file).constructor(call, is_forwarding=False)
        for home, definition in definitions:
            _Reader(script, home).subclass(definition)
    return script


Subclasses = dict[str, tuple[PythonFile, ast.ClassDef]]


def _subclasses(files: ProjectFiles, first: PythonFile | None = None) -> Subclasses:
    """Returns the project's subclasses of LightningCLI. Those that `first` can see win a name."""
    candidates = files.containing(r"(?i)class \w+\(.*cli")
    if first:
        candidates = [first, *files.imported_by(first), *candidates]
    found: Subclasses = {}
    count = -1
    while len(found) > count:
        count = len(found)
        for file in candidates:
            for node in ast.walk(file.syntax):
                if isinstance(node, ast.ClassDef) and _base_names(node) & {"LightningCLI", *found}:
                    found.setdefault(node.name, (file, node))
    return found


def _base_names(definition: ast.ClassDef) -> set[str]:
    return {ast.unparse(base).rpartition(".")[2] for base in definition.bases}


def _with_bases(name: str, subclasses: Subclasses) -> list[tuple[PythonFile, ast.ClassDef]]:
    """Returns a class's definition after those of its bases."""
    if name not in subclasses:
        return []
    others = {other: each for other, each in subclasses.items() if other != name}
    bases = sorted(_base_names(subclasses[name][1]))
    return [each for base in bases for each in _with_bases(base, others)] + [subclasses[name]]


class _Reader:
    """Adds what one file says to a `CliScript`."""

    def __init__(self, script: CliScript, file: PythonFile) -> None:
        self._script = script
        self._file = file

    def constructor(self, call: ast.Call, is_forwarding: bool) -> None:
        """Reads LightningCLI's arguments. A forwarding `super().__init__` may name its own."""
        for name, value in arguments_of(call, "model_class", "datamodule_class").items():
            try:
                self._constructor_argument(name, value)
            except (NotConstant, classes.DoesNotImport):
                if not (is_forwarding and isinstance(value, ast.Name | ast.Starred)):
                    self._cannot_read(f"{name}={ast.unparse(value)}")

    def seeding(self, call: ast.Call) -> None:
        """Reads a call to `seed_everything`."""
        try:
            self._script.seed = self._value(arguments_of(call, "seed")["seed"])
        except (NotConstant, KeyError):
            self._cannot_read(ast.unparse(call))

    def _constructor_argument(self, name: str, value: ast.expr) -> None:
        if isinstance(value, ast.Constant) and value.value is None:
            return
        if name == "model_class":
            self._script.classes["model"] = expressions.dotted_path(value, self._file)
        elif name == "datamodule_class":
            self._script.classes["data"] = expressions.dotted_path(value, self._file)
        elif name == "seed_everything_default":
            self._default("seed_everything", value)
        elif name == "trainer_defaults":
            for key, item in expressions.entries_of(value, self._file).items():
                self._trainer_default(key, item)
        elif name == "parser_kwargs":
            self._parser_options(value)
        elif name == "trainer_class" and ast.unparse(value).rpartition(".")[2] != "Trainer":
            raise NotConstant

    def _trainer_default(self, key: str, value: ast.expr) -> None:
        if key != "callbacks":
            self._default(f"trainer.{key}", value)
            return
        for item in getattr(value, "elts", [value]):
            try:
                callbacks = self._value(item)
            except NotConstant:
                self._cannot_read(f"the callback {ast.unparse(item)}")
                continue
            self._script.extra_callbacks += callbacks if type(callbacks) is list else [callbacks]

    def _parser_options(self, options: ast.expr) -> None:
        for name, value in expressions.entries_of(options, self._file).items():
            if name == "fit":
                self._parser_options(value)
            elif name == "parser_mode":
                self._script.interpolates = "omegaconf" in self._value(value)
            elif name == "default_config_files":
                self._script.default_files += self._value(value)

    def subclass(self, definition: ast.ClassDef) -> None:
        """Reads the calls on the parser, and notes the other methods, which will not run."""
        for method in definition.body:
            if not isinstance(method, ast.FunctionDef):
                continue
            if method.name not in _READ_METHODS and self._runs_in_fit(method.name):
                self._script.warnings.append(
                    f"{definition.name}.{method.name} in {self._file} will not run.\n"
                    "If it matters to training, move it into the module or a callback."
                )
        readers = {
            "link_arguments": self._link,
            "set_defaults": self._set_defaults,
            "add_argument": self._add_argument,
            "add_lightning_class_args": self._add_callback,
            "add_class_arguments": self._add_class,
            "add_optimizer_args": self._add_optimizer,
            "add_lr_scheduler_args": self._add_optimizer,
        }
        for call in calls(definition, *readers):
            try:
                readers[called_name(call)](call)
            except (NotConstant, KeyError, classes.DoesNotImport):
                self._cannot_read(ast.unparse(call))

    @staticmethod
    def _runs_in_fit(name: str) -> bool:
        return name == "fit" or any(word in name for word in ("_fit", "instantiate", "optimizers"))

    def _link(self, call: ast.Call) -> None:
        given = arguments_of(call, "source", "target", "compute_fn", "apply_on")
        sources = self._value(given["source"])
        if isinstance(sources, str):
            sources = [sources]
        on_instantiate = "apply_on" in given and self._value(given["apply_on"]) == "instantiate"
        function = given.get("compute_fn")
        if isinstance(function, ast.Constant):
            function = None
        target = self._value(given["target"])
        self._script.links.append(Link(sources, target, on_instantiate, function, self._file))

    def _set_defaults(self, call: ast.Call) -> None:
        entries = arguments_of(call)
        for argument in call.args:
            entries |= expressions.entries_of(argument, self._file)
        for key, value in entries.items():
            self._default(key, value)

    def _add_argument(self, call: ast.Call) -> None:
        default = arguments_of(call).get("default")
        if default and call.args:
            self._default(self._value(call.args[-1]).lstrip("-"), default)

    def _add_callback(self, call: ast.Call) -> None:
        self._script.callback_keys.append(self._add_class(call))

    def _add_class(self, call: ast.Call) -> str:
        given = arguments_of(call, "lightning_class", "nested_key")
        key = self._value(given["nested_key"])
        self._script.classes[key] = expressions.dotted_path(given["lightning_class"], self._file)
        return key

    def _add_optimizer(self, call: ast.Call) -> None:
        role = called_name(call).removeprefix("add_").removesuffix("_args")
        given = arguments_of(call, f"{role}_class", "nested_key", "link_to")
        key = self._value(given["nested_key"]) if "nested_key" in given else role
        with suppress(KeyError, NotConstant):  # With none or several, the YAML file chooses.
            self._script.classes[key] = expressions.dotted_path(given[f"{role}_class"], self._file)
        if "link_to" in given and self._value(given["link_to"]) != "AUTOMATIC":
            self._script.optimizer_links[key] = self._value(given["link_to"])
        else:
            self._script.optimizer_keys[role] = key

    def _default(self, key: str, value: ast.expr) -> None:
        try:
            self._script.defaults.append((key, self._value(value)))
        except NotConstant:
            self._cannot_read(f"the default {key}={ast.unparse(value)}")

    def _value(self, expression: ast.expr) -> Any:
        return _with_class_paths(expressions.value_of(expression, self._file))

    def _cannot_read(self, code: str) -> None:
        self._script.warnings.append(
            f"only running {self._file} would tell what {code} does, so the experiment lacks it.\n"
            "If it matters to training, set it in the file."
        )


def _with_class_paths(value: Any) -> Any:
    """Spells `_target_` nodes as LightningCLI does."""
    if isinstance(value, list):
        return [_with_class_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    entries = {name: _with_class_paths(item) for name, item in value.items()}
    if "_target_" in entries:
        return {"class_path": entries.pop("_target_"), "init_args": entries}
    return entries
