"""Finds the modules that register a config's resolvers and set its environment variables."""

import ast
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from omegaconf import OmegaConf

from trainer_app.config.kinds import is_node
from trainer_app.errors import Refused
from trainer_app.importing import classes
from trainer_app.importing.sources.python_files import ProjectFiles, PythonFile, calls
from trainer_app.importing.tree import walk

_RESOLVER = re.compile(r"(?<!\\)\$\{\s*([\w.-]+)\s*:")
_VARIABLE = re.compile(r"(?<!\\)\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
_REGISTERING = ("register_new_resolver", "register_resolver", "legacy_register_resolver")
_LOADS_DOTENV = r"\b(load_dotenv|load_envs|setup_root|autosetup)\("
_SETS_ROOT = r"\b(setup_root|set_root|autosetup)\("  # rootutils, which sets PROJECT_ROOT


def resolvers_in(value: Any) -> list[str]:
    """Returns the names of the resolvers that a value calls, without Hydra's and ours."""
    names = dict.fromkeys(_RESOLVER.findall(str(value)))
    known = ("hydra", "now", "python_version", "datamodule")
    return [name for name in names if name not in known and not name.startswith("oc.")]


def variables_in(value: Any) -> list[str]:
    """Returns the names of the environment variables that a value reads."""
    return list(dict.fromkeys(_VARIABLE.findall(str(value))))


class Providers:
    """Imports those modules, and remembers which provides what.

    A file is tried if its text says that it provides a name. Failing that, the script is, and then
    the modules of the config's classes, since any of them may import a library that does.

    Attributes:
        script_only: Resolvers that the project registers only once its script runs.
    """

    def __init__(self, files: ProjectFiles, typed: list[str]) -> None:
        self._files = files
        self._typed = typed
        self._by_resolver: dict[str, list[str]] = {}
        self._by_variable: dict[str, list[str]] = {}
        self._failures: list[str] = []
        self._script: PythonFile | None = None
        self._last_resorts: list[str] = []
        self.script_only: dict[str, PythonFile] = {}
        for name in typed:
            try:
                classes.load_module(name)
            except classes.DoesNotImport as error:
                raise Refused(
                    f"imports names {name}, which does not import: {error}.\n"
                    "Check the spelling; the current directory is importable."
                ) from None
        self._given_variables = set(os.environ)

    def provide(self, config: Any, script: PythonFile | None) -> None:
        """Imports what the interpolations of a config need, as far as it can be found."""
        self._script = script
        targets = [node["_target_"] for _, node in walk(config) if is_node(node)]
        self._files.add_packages_of(targets)
        self._last_resorts = self._importable([script] if script else [])
        self._last_resorts += classes.modules_of(targets)
        for name in variables_in(config):
            self._provide_variable(name, config)
        for name in resolvers_in(config):
            self._provide_resolver(name)

    def modules_for(self, config: Any) -> list[str]:
        """Returns the `imports` of a config."""
        modules = list(self._typed)
        for name in variables_in(config):
            modules += self._by_variable.get(name, [])
        for name in resolvers_in(config):
            modules += self._by_resolver.get(name, [])
        modules += [name for name in self._imported_for_effect() if f"'{name}." not in str(config)]
        return list(dict.fromkeys(modules))

    def failures(self) -> str:
        """Returns lines on the modules that looked like providers, but did not import."""
        return "".join(f"\n{failure}" for failure in dict.fromkeys(self._failures))

    def _imported_for_effect(self) -> list[str]:
        """Returns the project's modules that the script imports only so that they run."""
        if not self._script:
            return []
        own = [file.module for file in self._files.imported_by(self._script)]
        return [name for name in self._script.imported_for_effect if name in own]

    def _provide_variable(self, name: str, config: Any) -> None:
        quoted = rf"""['"]{name}['"]"""
        patterns = [
            rf"environ\[{quoted}\]\s*=[^=]",
            rf"environ\.(setdefault|update)\([^)]*\b{name}\b",
        ]
        if name == "PROJECT_ROOT":
            patterns.append(_SETS_ROOT)
        dotenv = self._files.root / ".env"
        if dotenv.is_file() and name in dotenv.read_text(errors="replace"):
            patterns.append(_LOADS_DOTENV)
        naming = self._in_order(self._files.containing("|".join(patterns)))
        is_set = partial(os.environ.__contains__, name)
        found = self._import_until(self._importable(naming), is_set)
        is_required = re.search(rf"oc\.env\s*:\s*{name}\s*\}}", str(config))
        if not found and is_required and name not in self._given_variables:
            found = self._try_last_resorts(is_set)
        self._by_variable[name] = found

    def _provide_resolver(self, name: str) -> None:
        registering = self._in_order(self._files.containing("|".join(_REGISTERING)))
        naming = [file for file in registering if re.search(rf"""['"]{name}['"]""", file.text)]
        is_registered = partial(OmegaConf.has_resolver, name)
        if self._typed and is_registered() and not naming:
            return
        found = self._import_until(self._importable(naming), is_registered)
        self._by_resolver[name] = found or self._try_last_resorts(is_registered)
        for file in naming:
            if not is_registered():
                self._register_as_in(file, name)
                self.script_only[name] = file

    def _try_last_resorts(self, is_done: Callable[[], bool]) -> list[str]:
        if is_done():  # An earlier import has done it, and which one can no longer be told.
            return [name for name in self._last_resorts if name in sys.modules] + self._used()
        return self._import_until(self._last_resorts, is_done)

    def _used(self) -> list[str]:
        lists = [*self._by_variable.values(), *self._by_resolver.values()]
        return [name for names in lists for name in names]

    def _in_order(self, files: list[PythonFile]) -> list[PythonFile]:
        """Puts first the files that the script imports, then the script, then the rest."""
        if not self._script:
            return files
        used = [*self._files.imported_by(self._script), self._script]
        return [file for file in used if file in files] + [f for f in files if f not in used]

    @staticmethod
    def _importable(files: list[PythonFile]) -> list[str]:
        return [file.module for file in files if file.module and file.is_safe_to_import]

    def _import_until(self, modules: list[str], is_done: Callable[[], bool]) -> list[str]:
        """Returns the first module after whose import `is_done` holds, in a list."""
        for module in modules:
            try:
                classes.load_module(module)
            except classes.DoesNotImport as error:
                self._failures.append(f"{module} may provide it, but does not import: {error}.")
                continue
            if is_done():
                return [module]
        return []

    def _register_as_in(self, file: PythonFile, name: str) -> None:
        """Runs just the call that registers a resolver, which importing the file does not reach."""
        namespace: dict[str, Any] = {"OmegaConf": OmegaConf}
        for module in self._importable([file]):
            with suppress(classes.DoesNotImport):
                namespace |= vars(classes.load_module(module))
        for call in calls(file.syntax, *_REGISTERING):
            if call.args and getattr(call.args[0], "value", None) == name:
                with suppress(Exception):  # It may need a local variable.
                    eval(compile(ast.Expression(call), file.path, "eval"), namespace)
