"""Copies into a Hydra project's config what its script does by hand.

Examples are `Net(**cfg.model)`, `instantiate(cfg.model, _recursive_=False)` and
`Trainer(max_epochs=cfg.epochs)`. What only running the script would tell gets a warning.
"""

import ast
from collections.abc import Iterator

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger

from trainer_app.config.kinds import is_node
from trainer_app.errors import Refused
from trainer_app.importing import classes, parts
from trainer_app.importing.notes import Notes
from trainer_app.importing.parts import Parts
from trainer_app.importing.sources import expressions
from trainer_app.importing.sources.expressions import NotConstant
from trainer_app.importing.sources.python_files import (
    ProjectFiles,
    PythonFile,
    arguments_of,
    called_name,
    calls,
)
from trainer_app.importing.sources.script_values import ScriptValues
from trainer_app.importing.sources.source import Source
from trainer_app.importing.tree import Key, children, dotted, reference_to, walk

_TRAINER_IN_SCRIPT = ("trainer_in_script",)
_BRANCHING = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.ListComp, ast.Match)


def find_parts(source: Source, files: ProjectFiles, notes: Notes) -> Parts:
    """Returns the parts, after reading the script or the nearest file it imports that fits."""
    if not source.script:
        return parts.find(source, notes)
    candidates = [source.script, *files.imported_by(source.script)]
    file = next((each for each in candidates if _builds_and_fits(each)), source.script)
    reader = _Reader(file, source, notes)
    reader.add_part("data", pl.LightningDataModule)
    reader.add_part("module", pl.LightningModule)
    found = parts.find(source, notes)
    reader.read_instantiations(found)
    reader.read_trainer(found)
    reader.read_seed(found)
    for each in dict.fromkeys([source.script, file]):
        _warn_of_changes(each, source, notes)
    return found


def _builds_and_fits(file: PythonFile) -> bool:
    return bool(calls(file.syntax, "fit") and calls(file.syntax, "instantiate", "Trainer"))


def _warn_of_changes(file: PythonFile, source: Source, notes: Notes) -> None:
    """Warns of each line that changes the config, such as `cfg.data.batch_size //= devices`."""
    values = ScriptValues(file, source.tree)
    for node in ast.walk(file.syntax):
        if isinstance(node, ast.Assign):
            changes = any(map(values.is_in_config, node.targets))
        elif isinstance(node, ast.AugAssign):
            changes = values.is_in_config(node.target)
        else:
            changes = isinstance(node, ast.Call) and ast.unparse(node.func) == "OmegaConf.update"
        if changes:
            notes.warn(
                f"{file} changes the config, and the experiment does not: {ast.unparse(node)}\n"
                "If it matters to training, import again with that value as an override."
            )


class _Reader:
    def __init__(self, file: PythonFile, source: Source, notes: Notes) -> None:
        self._file = file
        self._tree = source.tree
        self._notes = notes
        self._values = ScriptValues(file, source.tree)
        self._calls = [node for node in ast.walk(file.syntax) if isinstance(node, ast.Call)]

    def add_part(self, role: str, base: type) -> None:
        """Makes a node of a call such as `Net(**cfg.model)`, unless the config has that part."""
        key: Key = (f"{role}_in_script",)
        chosen = parts.class_of(self._tree, key)  # by the override that the refusal below names
        if not chosen and parts.has_class_for(self._tree, role):
            return
        found = self._calls_to_subclasses(base)
        if chosen:
            found = [call for call in found if self._values.class_called(call) is chosen][:1]
        if not found:
            return
        call = found[0]
        if any(ast.unparse(other) != ast.unparse(call) for other in found):
            names = " and ".join(called_name(each) for each in found)
            path = expressions.dotted_path(call.func, self._file)
            raise Refused(
                f"{self._file} builds {len(found)} {base.__name__}s: {names}.\n"
                f"Name the one that trains, as in +{dotted(key)}._target_={path}."
            )
        if not chosen:
            key = self._own_section(call) or key
        self._tree.set((*key, "_target_"), expressions.dotted_path(call.func, self._file))
        self._copy_arguments(call, call.args, key)

        if any(map(self._passes_nodes, _all_arguments(call))):
            self._tree.set((*key, "_recursive_"), False)  # The class gets them as mappings.
            self._warn_of_unbuilt_arguments(call, call.args, key)

    def _own_section(self, call: ast.Call) -> Key | None:
        """Returns the section that a call unpacks, if nothing else reads it as a whole."""
        given = [each for other in self._calls for each in _all_arguments(other)]
        unpacked = self._unpacked_sections(call)
        building = self._calls_to_subclasses(pl.LightningModule)
        building += self._calls_to_subclasses(pl.LightningDataModule)
        for_parts = [each for other in building for each in _all_arguments(other)]
        if len(unpacked) != 1 or any(map(self._values.is_whole_config, for_parts)):
            return None
        is_shared = sum(self._values.key(each) == unpacked[0] for each in given) > 1
        if is_shared or reference_to(unpacked[0]) in str(self._tree.root):
            return None
        return unpacked[0]

    def _passes_nodes(self, expression: ast.expr) -> bool:
        if self._values.is_whole_config(expression):
            return True
        key = self._values.key(expression)
        if not key:
            return False
        inside = [self._tree.origin(each) for each, _ in walk(self._tree.get(key), key)]
        return any(
            is_node(self._tree.get(each)) and parts.role_of(self._tree, each) is None
            for each in inside
        )

    def read_instantiations(self, found: Parts) -> None:
        """Adds the arguments that `instantiate` is given beside a part's node."""
        for call in calls(self._file.syntax, "instantiate"):
            key = self._values.instantiated(call)
            if key and key == found.trainer:
                self._copy_trainer_arguments(call, found)
            elif key and key in (found.module, found.data):
                self._copy_arguments(call, call.args[1:], key)
                if self._tree.get((*key, "_recursive_")) is False:
                    self._warn_of_unbuilt_arguments(call, call.args[1:], key)

    def read_trainer(self, found: Parts) -> None:
        """Reads the first call to `Trainer`, unless the config's own Trainer is instantiated."""
        if found.trainer and found.trainer in map(self._values.instantiated, self._calls):
            return
        for call in calls(self._file.syntax, "Trainer")[:1]:
            if unpacked := self._unpacked_sections(call):
                found.trainer = unpacked[0]
            elif not found.trainer or not self._may_pass_all_of(found.trainer, call):
                found.trainer = _TRAINER_IN_SCRIPT
            self._copy_trainer_arguments(call, found)

    def _may_pass_all_of(self, section: Key, call: ast.Call) -> bool:
        """False if a section has a setting, such as `precision`, that the Trainer is not given."""
        given, unknown = self._named_arguments(call, section)
        if unknown:
            return True
        settings = [name for name, _ in children(self._tree.get(section)) if name != "devices"]
        settings = [name for name in settings if name in classes.parameters(pl.Trainer)]
        passed = [self._values.key(given[name]) for name in settings if name in given]
        return passed == [(*section, name) for name in settings]

    def _copy_trainer_arguments(self, call: ast.Call, found: Parts) -> None:
        assert found.trainer is not None
        given, unknown = self._named_arguments(call, found.trainer)
        for expression in unknown:
            self._warn_of_computed(f"**{ast.unparse(expression)}", found.trainer)
        for name, expression in given.items():
            key = (*found.trainer, name)
            is_typed = found.trainer == _TRAINER_IN_SCRIPT and self._tree.has(key)
            if name == "callbacks":
                found.callbacks += self._objects(pl.Callback, name, expression)
            elif name == "logger":
                found.loggers += self._objects(Logger, name, expression)
            elif not is_typed and not self._store(expression, key):
                self._warn_of_computed(f"{name}={ast.unparse(expression)}", found.trainer)

    def read_seed(self, found: Parts) -> None:
        """Takes the seed that `seed_everything` is given."""
        for call in calls(self._file.syntax, "seed_everything")[:1]:
            seed = arguments_of(call, "seed").get("seed")
            if seed is None:
                continue
            if key := self._values.key(seed) or self._store(seed, ("seed_in_script",)):
                found.seed = key
            elif not found.seed or not isinstance(seed, ast.Name):
                self._warn_of_computed(f"seed={ast.unparse(seed)}", ("seed_everything",))

    def _copy_arguments(self, call: ast.Call, positional: list[ast.expr], key: Key) -> None:
        """Sets a call's arguments in the node at `key`."""
        given, unknown = self._arguments(call, positional, key)
        for expression in unknown:
            self._warn_of_computed(ast.unparse(expression), key)
        for name, expression in given.items():
            if self._values.is_whole_config(expression) and key[0].endswith("_in_script"):
                self._tree.set((*key, name), self._values.whole_config())
            elif not self._store(expression, (*key, name)):
                self._warn_of_computed(f"{name}={ast.unparse(expression)}", key)

    def _arguments(
        self, call: ast.Call, positional: list[ast.expr], key: Key
    ) -> tuple[dict[str, ast.expr], list[ast.expr]]:
        """Returns all arguments for the node at `key` by name, and those that cannot be named."""
        given, unknown = self._named_arguments(call, key)
        cls = parts.class_of(self._tree, key)
        names = list(classes.parameters(cls)) if cls else []
        if len(positional) > len(names) or any(isinstance(a, ast.Starred) for a in positional):
            return given, [*positional, *unknown]
        return dict(zip(names, positional, strict=False)) | given, unknown

    def _named_arguments(
        self, call: ast.Call, key: Key
    ) -> tuple[dict[str, ast.expr], list[ast.expr]]:
        """Returns the keyword arguments that `key` lacks, and each `**` that cannot be read."""
        given: dict[str, ast.expr] = {}
        unknown = []
        for keyword in call.keywords:
            section = self._values.key(keyword.value)
            if keyword.arg:
                given[keyword.arg] = keyword.value
            elif section and self._tree.origin(section) == key:
                continue
            elif section:
                for name, _ in children(self._tree.get(self._tree.origin(section))):
                    given[name] = ast.Subscript(keyword.value, ast.Constant(name))
            else:
                try:
                    given |= expressions.entries_of(keyword.value, self._file)
                except NotConstant:
                    unknown.append(keyword.value)
            if not keyword.arg and self._is_changed(keyword.value):
                unknown.append(keyword.value)
        return given, unknown

    def _is_changed(self, mapping: ast.expr) -> bool:
        """Returns whether the file sets entries of a variable after it has made it."""
        for node in ast.walk(self._file.syntax):
            is_set = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
            is_updated = isinstance(node, ast.Attribute) and node.attr in ("update", "setdefault")
            if (is_set or is_updated) and ast.unparse(node.value) == ast.unparse(mapping):  # type: ignore[attr-defined]
                return True
        return False

    def _unpacked_sections(self, call: ast.Call) -> list[Key]:
        keys = [self._values.key(keyword.value) for keyword in call.keywords if not keyword.arg]
        return [self._tree.origin(key) for key in keys if key]

    def _store(self, expression: ast.expr, key: Key) -> Key | None:
        """Sets `key` to an expression's value and returns it, unless that cannot be told."""
        if self._values.key(expression) == key:
            return key
        try:
            self._tree.set(key, self._values.value(expression))
        except NotConstant:
            return None
        return key

    def _warn_of_computed(self, code: str, key: Key) -> None:
        self._notes.warn(
            f"{self._file} computes {code} for {dotted(key).removesuffix('_in_script')}, which "
            "the experiment lacks.\nSet it in the file."
        )

    def _warn_of_unbuilt_arguments(
        self, call: ast.Call, positional: list[ast.expr], key: Key
    ) -> None:
        """With `_recursive_: false`, an object that the script builds would arrive as a mapping."""
        for name, expression in self._arguments(call, positional, key)[0].items():
            value = self._tree.get(self._tree.origin((*key, name)))
            if is_node(value) and not self._values.key(expression):
                self._notes.warn(
                    f"{self._file} builds {name} for {called_name(call)}, which in the experiment "
                    "gets it as a mapping.\nHave the class instantiate it."
                )

    def _objects(self, base: type, argument: str, expression: ast.expr) -> Iterator[Key]:
        """Adds the callbacks or loggers that the script makes itself, and yields their keys."""
        made = self._calls_to_subclasses(base)
        if isinstance(expression, ast.Name):
            expression = self._file.assigned(expression.id) or expression
        for item in getattr(expression, "elts", [expression]):
            is_built = isinstance(item, ast.Call) and called_name(item)[:1].isupper()
            if is_built and item not in made:  # Its class does not import.
                made.append(item)
        for number, call in enumerate(made):
            key = (f"{argument}_in_script", str(number))
            if self._is_conditional(call):
                problem = "only under a condition"
            elif self._store(call, key) and is_node(self._tree.get(key)):
                yield key
                continue
            else:
                problem = "from values that it computes"
            self._notes.warn(
                f"{self._file} makes a {called_name(call)} {problem}, so the experiment lacks "
                f"it.\nAdd it to the file, under {argument}."
            )

    def _calls_to_subclasses(self, base: type) -> list[ast.Call]:
        """Returns the calls that build a `base`, but for those whose variable is never read."""
        nodes = list(ast.walk(self._file.syntax))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
        unused = [self._file.assigned(name.id) for name in names if name.id not in read]
        found = [
            call
            for call in self._calls
            if call not in unused and classes.is_subclass(self._values.class_called(call), base)
        ]
        return sorted(found, key=lambda call: (call.lineno, call.col_offset))

    def _is_conditional(self, call: ast.Call) -> bool:
        """Returns whether a call lies in a branch or a loop that the training itself does not."""
        return any(
            isinstance(node, _BRANCHING) and call in ast.walk(node) and not calls(node, "fit")
            for node in ast.walk(self._file.syntax)
        )


def _all_arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]
