"""Finds the modules that register a config's resolvers and set its environment variables."""

import ast
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from omegaconf import OmegaConf

from trainer_app.errors import Refused
from trainer_app.importing import classes
from trainer_app.importing.sources.python_files import ProjectFiles, PythonFile, calls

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

    Attributes:
        script_only: Resolvers that the project registers only once its script runs.
    """

    def __init__(self, files: ProjectFiles, typed: list[str]) -> None:
        self._files = files
        self._typed = typed
        self._by_resolver: dict[str, str] = {}
        self._by_variable: dict[str, str] = {}
        self._failures: list[str] = []
        self._script: PythonFile | None = None
        self.script_only: dict[str, PythonFile] = {}
        for name in typed:
            try:
                classes.load_module(name)
            except classes.DoesNotImport as error:
                raise Refused(
                    f"imports names {name}, which does not import: {error}.\n"
                    "Check the spelling; the current directory is importable."
                ) from None

    def provide(self, config: Any, script: PythonFile | None) -> None:
        """Imports what the interpolations of a config need, as far as it can be found."""
        self._script = script
        for name in variables_in(config):
            self._provide_variable(name)
        for name in resolvers_in(config):
            self._provide_resolver(name)

    def modules_for(self, config: Any) -> list[str]:
        """Returns the `imports` of a config."""
        found = [self._by_variable.get(name) for name in variables_in(config)]
        found += [self._by_resolver.get(name) for name in resolvers_in(config)]
        found += [name for name in self._imported_for_effect() if f"'{name}." not in str(config)]
        return list(dict.fromkeys([*self._typed, *filter(None, found)]))

    def _imported_for_effect(self) -> list[str]:
        """Returns the project's modules that the script imports only so that they run."""
        if not self._script:
            return []
        own = [file.module for file in self._files.imported_by(self._script)]
        return [name for name in self._script.imported_for_effect if name in own]

    def failures(self) -> str:
        """Returns lines on the modules that looked like providers, but did not import."""
        return "".join(f"\n{failure}" for failure in dict.fromkeys(self._failures))

    def _provide_variable(self, name: str) -> None:
        patterns = [
            rf"""environ\[['"]{name}['"]\]\s*=[^=]""",
            rf"""setdefault\(\s*['"]{name}['"]""",
        ]
        if name == "PROJECT_ROOT":
            patterns.append(_SETS_ROOT)
        dotenv = self._files.root / ".env"
        if dotenv.is_file() and name in dotenv.read_text(errors="replace"):
            patterns.append(_LOADS_DOTENV)
        candidates = self._in_order(self._files.containing("|".join(patterns)))
        if module := self._import_until(candidates, lambda: name in os.environ):
            self._by_variable[name] = module

    def _provide_resolver(self, name: str) -> None:
        registering = self._in_order(self._files.containing("|".join(_REGISTERING)))
        naming = [file for file in registering if re.search(rf"""['"]{name}['"]""", file.text)]
        if self._typed and OmegaConf.has_resolver(name) and not naming:
            return
        candidates = naming or registering
        if self._script:
            candidates = [*candidates, self._script]  # It may import a library that registers it.
        if module := self._import_until(candidates, lambda: OmegaConf.has_resolver(name)):
            self._by_resolver[name] = module
            return
        for file in naming:
            self._register_as_in(file, name)
            if OmegaConf.has_resolver(name):
                self.script_only[name] = file
                return

    def _in_order(self, files: list[PythonFile]) -> list[PythonFile]:
        """Puts first the files that the script imports, then the script, then the rest."""
        if not self._script:
            return files
        used = [*self._files.imported_by(self._script), self._script]
        return [file for file in used if file in files] + [f for f in files if f not in used]

    def _import_until(self, files: list[PythonFile], is_done: Callable[[], bool]) -> str | None:
        for file in files:
            if not file.module or not file.is_safe_to_import:
                continue
            try:
                classes.load_module(file.module)
            except classes.DoesNotImport as error:
                self._failures.append(f"{file} may provide it, but does not import: {error}.")
                continue
            if is_done():
                return file.module
        return None

    def _register_as_in(self, file: PythonFile, name: str) -> None:
        """Runs just the call that registers a resolver, which importing the file does not reach."""
        namespace: dict[str, Any] = {"OmegaConf": OmegaConf}
        if file.module and file.is_safe_to_import:
            with suppress(classes.DoesNotImport):
                namespace |= vars(classes.load_module(file.module))
        for call in calls(file.syntax, *_REGISTERING):
            if call.args and getattr(call.args[0], "value", None) == name:
                with suppress(Exception):  # It may need a local variable.
                    eval(compile(ast.Expression(call), file.path, "eval"), namespace)
