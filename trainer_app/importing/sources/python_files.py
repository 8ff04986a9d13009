"""Finds a project's Python files, and reads them without running them."""

import ast
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from trainer_app.errors import Refused
from trainer_app.importing import classes

_ROOT_MARKS = (".git", ".project-root", "pyproject.toml", "setup.py")
_SKIPPED_FOLDERS = ("__pycache__", "site-packages", "node_modules", "outputs", "wandb", "build")
_MAX_DEPTH = 6
_MAX_SUBFOLDERS = 200  # A folder with more holds data or logs.


def called_name(call: ast.Call) -> str:
    """Returns the last name of what is called: `fit` for `trainer.fit()`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def calls(node: ast.AST, *names: str) -> list[ast.Call]:
    """Returns the calls to any of these names inside a piece of code, in order."""
    found = [each for each in ast.walk(node) if isinstance(each, ast.Call)]
    found.sort(key=lambda call: (call.lineno, call.col_offset))
    return [call for call in found if called_name(call) in names]


def arguments_of(call: ast.Call, *positional: str) -> dict[str, ast.expr]:
    """Returns a call's arguments by name, given the names of the positional ones."""
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    return dict(zip(positional, call.args, strict=False)) | named


class PythonFile:
    """One file of the project. `module` is its import name, or None if it has none."""

    def __init__(self, path: Path, module: str | None) -> None:
        self.path = path
        self.module = module

    def __str__(self) -> str:
        return os.path.relpath(self.path)

    @cached_property
    def text(self) -> str:
        """The file's text, for a quick search before it is parsed."""
        return self.path.read_text(encoding="utf-8", errors="replace")

    @cached_property
    def syntax(self) -> ast.Module:
        """The parsed file. It is empty if the file is not valid Python."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self.path.read_bytes())
        except (SyntaxError, ValueError):
            return ast.Module([], [])

    @property
    def is_test(self) -> bool:
        """Whether the file belongs to the project's tests."""
        names = (self.module or self.path.stem).split(".")
        return any(re.fullmatch(r"tests|test_.*|conftest", name) for name in names)

    @cached_property
    def imported(self) -> dict[str, str]:
        """The dotted path behind each name that the file imports."""
        paths = {}
        for node in ast.walk(self.syntax):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    paths[alias.asname or top] = alias.name if alias.asname else top
                    paths.setdefault(alias.name, alias.name)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    name = alias.asname or alias.name
                    if name == "*":
                        name = f"*{node.module}"
                    paths[name] = f"{self._module_named_by(node)}.{alias.name}"
        return paths

    @property
    def imported_for_effect(self) -> list[str]:
        """The modules of each `import a.b` that the file makes no use of by name."""
        used = {ast.unparse(node) for node in ast.walk(self.syntax) if _is_a_name(node)}
        statements = [node for node in self.syntax.body if isinstance(node, ast.Import)]
        aliases = [alias for statement in statements for alias in statement.names]
        return [alias.name for alias in aliases if (alias.asname or alias.name) not in used]

    def _module_named_by(self, node: ast.ImportFrom) -> str:
        if not node.level:
            return node.module or ""
        names = (self.module or "").split(".")
        if self.path.name == "__init__.py":
            names.append("__init__")
        return ".".join(filter(None, [*names[: -node.level], node.module]))

    @cached_property
    def definitions(self) -> dict[str, ast.ClassDef | ast.FunctionDef]:
        """The classes and functions at the file's top level."""
        kinds = (ast.ClassDef, ast.FunctionDef)
        return {node.name: node for node in self.syntax.body if isinstance(node, kinds)}

    def assigned(self, name: str) -> ast.expr | None:
        """Returns what a variable is set to, if that happens exactly once in the file."""
        values = []
        for node in ast.walk(self.syntax):
            if isinstance(node, ast.Assign):
                targets = node.targets
            elif isinstance(node, ast.AnnAssign | ast.AugAssign):
                targets = [node.target]
            else:
                continue
            if any(getattr(target, "id", None) == name for target in targets):
                values.append(node.value)
        if len(values) == 1:
            return values[0]
        return None

    @cached_property
    def is_safe_to_import(self) -> bool:
        """False for a script that starts to train when it is imported, or that has no name."""
        return self.module is not None and not any(map(self._trains, self._run_on_import()))

    def path_of(self, name: str) -> str:
        """Returns the import path of something that the file defines."""
        if self.module is None:
            raise Refused(
                f"{name} is defined in {self}, which has no import name.\n"
                "Name that file and its folders with letters, digits and _."
            )
        if not self.is_safe_to_import:
            raise Refused(
                f"{name} is defined in {self}, which would start to train when it is imported.\n"
                'Put the lines that train under `if __name__ == "__main__":`.'
            )
        return f"{self.module}.{name}"

    def _run_on_import(self) -> Iterator[ast.stmt]:
        for statement in self.syntax.body:
            is_guarded = isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
            if not is_guarded and not isinstance(statement, ast.FunctionDef | ast.ClassDef):
                yield statement

    def _trains(self, code: ast.AST, seen: tuple[str, ...] = ()) -> bool:
        for call in ast.walk(code):
            if not isinstance(call, ast.Call):
                continue
            name = called_name(call)
            if name in ("fit", "main", "Trainer") or name.lower().endswith("cli"):
                return True
            definition = self.definitions.get(name)
            if isinstance(definition, ast.ClassDef):
                if "CLI" in "".join(map(ast.unparse, definition.bases)):
                    return True
            elif definition and name not in seen and self._trains(definition, (*seen, name)):
                return True
        return False


class ProjectFiles:
    """The Python files around a source config."""

    def __init__(self, source: Path) -> None:
        self._source = Path(os.path.abspath(source))
        self.root = _find_root(self._source)
        self._paths = list(_python_paths(self.root))
        self._files: dict[Path, PythonFile] = {}
        self.import_roots: list[Path] = []
        self._added: list[Path] = []  # the import roots that sys.path lacked
        for folder in (Path.cwd(), self.root, self.root / "src"):
            self.add_import_root(folder)

    def add_import_root(self, folder: Path) -> None:
        """Makes the modules in a folder importable, as Python does for a script's own folder."""
        if folder.is_dir() and folder not in self.import_roots:
            self.import_roots.append(folder)
            if str(folder) not in sys.path:
                sys.path.append(str(folder))
                self._added.append(folder)

    def add_packages_of(self, paths: list[str]) -> None:
        """Adds the files of the project's packages that lie elsewhere, such as on PYTHONPATH."""
        for top in dict.fromkeys(name.partition(".")[0] for name in classes.modules_of(paths)):
            spec = None if top == "__main__" else importlib.util.find_spec(top)
            if spec is None:
                continue
            location = Path(next(iter(spec.submodule_search_locations or []), spec.origin or ""))
            is_installed = any(name.endswith("-packages") for name in location.parts)
            if is_installed or not location.is_absolute() or location.is_relative_to(self.root):
                continue
            if location.parent not in self.import_roots:
                self.import_roots.append(location.parent)
            found = _python_paths(location) if location.is_dir() else location.parent.glob("*.py")
            self._paths += [path for path in found if path not in self._paths]

    def file(self, path: Path) -> PythonFile:
        """Returns the file at a path."""
        if path not in self._files:
            self._files[path] = PythonFile(path, self._module_name(path))
        return self._files[path]

    def named_script(self, typed: str) -> PythonFile:
        """Returns the file that `script=` names."""
        path = Path(os.path.abspath(os.path.expanduser(typed)))
        if not path.is_file():
            raise Refused(f"script={typed} does not exist.\nName the Python file that trains.")
        if not path.is_relative_to(self.root):
            self.add_import_root(path.parent)
        return self.file(path)

    def containing(self, pattern: str) -> list[PythonFile]:
        """Returns the files that match a pattern, without tests, nearest to the source first."""
        files = [self.file(path) for path in self._paths]
        found = [file for file in files if not file.is_test and re.search(pattern, file.text)]
        return sorted(found, key=self.distance)

    def distance(self, file: PythonFile) -> int:
        """Returns how many folders one must go up from the source to have the file below."""
        common = Path(os.path.commonpath([self._source, file.path]))
        return len(self._source.parts) - len(common.parts)

    def imported_by(self, file: PythonFile) -> list[PythonFile]:
        """Returns the project's files that a file imports, directly or not, nearest first."""
        found = [file]
        for importer in found:
            for path in importer.imported.values():
                found += [each for each in self._files_along(path) if each not in found]
        return found[1:]

    def _files_along(self, dotted_path: str) -> Iterator[PythonFile]:
        """Yields the packages and the module that importing a dotted path runs."""
        for root in self.import_roots:
            folder = root
            for name in dotted_path.split("."):
                for path in (folder / name / "__init__.py", folder / f"{name}.py"):
                    if path.is_file():
                        yield self.file(path)
                folder /= name

    def _module_name(self, path: Path) -> str | None:
        roots = [root for root in self.import_roots if path.is_relative_to(root)]
        source_folder = self.root / "src"
        if source_folder in roots and not (source_folder / "__init__.py").exists():
            roots.insert(0, source_folder)  # The project imports from inside src/.
        for root in roots:
            names = list(path.relative_to(root).with_suffix("").parts)
            if names[-1] == "__init__":
                names.pop()
            if names and all(name.isidentifier() for name in names):
                return ".".join(names)
        return None

    def folders_to_add_to_path(self) -> list[str]:
        """Returns the import roots that were used, and that Python would not search by itself."""
        used = []
        for root in self.import_roots[1:]:
            for name, module in list(sys.modules.items()):
                origin = getattr(module, "__dict__", {}).get("__file__") or ""
                top = root / name.partition(".")[0]
                if origin == f"{top}.py" or origin.startswith(f"{top}{os.sep}"):
                    used.append(root)
                    break
        return [os.path.relpath(root) for root in used if root in self._added]


def _is_a_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute)


def _find_root(source: Path) -> Path:
    if source.is_relative_to(Path.cwd()):
        return Path.cwd()
    for folder in source.parents:
        if any((folder / mark).exists() for mark in _ROOT_MARKS):
            return folder
    if source.parent.name.startswith(("conf", "cfg")):
        return source.parent.parent
    return source.parent


def _python_paths(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        if "pyvenv.cfg" in names or "conda-meta" in subfolders:
            subfolders.clear()
            continue
        depth = len(Path(folder).relative_to(root).parts)
        if depth == _MAX_DEPTH or len(subfolders) > _MAX_SUBFOLDERS:
            subfolders.clear()
        subfolders[:] = sorted(
            name for name in subfolders if not name.startswith(".") and name not in _SKIPPED_FOLDERS
        )
        paths = [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
        yield from (path for path in paths if os.access(path, os.R_OK))
