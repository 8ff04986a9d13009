"""Resolves configs in another process, which has imported the modules of `imports`.

This process must not import the user's code: that may start threads or CUDA, after which ranks
cannot be forked, and it would import Lightning before a rank has prepared it.
"""

import importlib
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
import traceback
import weakref
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from trainer_app.config import resolving, secrets
from trainer_app.errors import Failed, Refused

# Any resolver but those that an import can neither add nor affect.
_RESOLVER = re.compile(r"\$\{\s*(?!(?:hydra|now|datamodule|oc\.select)\s*:)[\w.-]+\s*:")
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from {} import serve; serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class _Request:
    modules: list[str]
    composed: DictConfig
    hydra: Any  # what `${hydra:...}` reads
    is_in_sweep: bool


@dataclass(frozen=True)
class _Reply:
    raw: dict[str, Any] = field(default_factory=dict)
    times: dict[Any, str] = field(default_factory=dict)  # OmegaConf's cache of `${now:...}`
    secret_variables: dict[str, str] = field(default_factory=dict)
    error: Failed | None = None


def import_module(name: str) -> None:
    """Imports one module of `imports`. An error inside it keeps its traceback."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise Refused(
                f"imports names {name}, but there is no module {error.name}.\n"
                "Check the spelling; the current directory is importable."
            ) from None
        raise Refused(
            f"imports names {name}, which needs {error.name}.\nInstall that package."
        ) from None


class ResolverProcess:
    """Resolves configs. It starts a process only when one needs it, and keeps it for the next."""

    def __init__(self) -> None:
        self._modules: list[str] = []
        self._connection: Connection | None = None
        self._end_child: Any = lambda: None

    def resolve(self, composed: DictConfig, modules: list[str], is_in_sweep: bool) -> Any:
        """Returns the config as plain values, as resolved after importing the modules."""
        are_imported = all(name in sys.modules for name in modules)
        if are_imported or not _RESOLVER.search(str(OmegaConf.to_container(composed))):
            return resolving.resolve(composed, is_in_sweep)

        if self._connection is None or modules != self._modules:
            self._start(modules, _extra_paths(composed))
        reply = self._ask(_Request(modules, composed, HydraConfig.instance().cfg, is_in_sweep))
        if reply.error:
            raise reply.error
        OmegaConf.get_cache(composed)["now"].update(reply.times)
        # A module may have loaded a token from a file. It is masked only if this process has it.
        os.environ.update(reply.secret_variables)
        return reply.raw

    def close(self) -> None:
        """Ends the process, if there is one."""
        self._end_child()
        self._connection = None

    def _start(self, modules: list[str], extra_paths: list[str]) -> None:
        self.close()
        connection, child_end = multiprocessing.Pipe()
        with child_end:
            descriptor = child_end.fileno()
            program = _CHILD.format(__name__)
            child = subprocess.Popen(
                [sys.executable, "-c", program, str(descriptor), *extra_paths, *sys.path],
                pass_fds=[descriptor],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # rank 0 shows what the modules print
                stderr=subprocess.DEVNULL,
            )
        self._modules = modules
        self._connection = connection
        self._end_child = weakref.finalize(self, _end, child, connection, os.getpid())

    def _ask(self, request: _Request) -> _Reply:
        assert self._connection is not None
        try:
            self._connection.send_bytes(pickle.dumps(request))
            return pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            names = ", ".join(request.modules)
            raise Failed(
                f"the process that imported {names} has died.\n"
                f'See why with: python -c "import {names}"'
            ) from None


def _extra_paths(composed: DictConfig) -> list[str]:
    """Returns the folders that launcher.env adds to the ranks' import path."""
    paths = OmegaConf.select(composed, "launcher.env.PYTHONPATH", throw_on_resolution_failure=False)
    return [path for path in str(paths or "").split(os.pathsep) if path]


def _end(child: "subprocess.Popen[bytes]", connection: Connection, parent: int) -> None:
    connection.close()
    if os.getpid() == parent:  # and not a fork of it
        child.kill()
        child.wait()


def serve(descriptor: int) -> None:
    """Answers requests until the connection closes. This is the other process."""
    connection = Connection(descriptor)
    while True:
        try:
            request = pickle.loads(connection.recv_bytes())
        except EOFError:
            os._exit(0)  # a normal exit would wait for threads that the modules have started
        connection.send_bytes(pickle.dumps(_answer(request)))


def _answer(request: _Request) -> _Reply:
    try:
        for name in request.modules:
            import_module(name)
    except Failed as error:
        return _Reply(error=error)
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        summary = "".join(traceback.format_exception_only(error)).strip()
        text = f"importing {name} raised {summary}\nat {frames[-1].filename}:{frames[-1].lineno}."
        return _Reply(error=Failed(secrets.mask(text)))

    setup_globals()
    HydraConfig.instance().cfg = request.hydra
    try:
        raw = resolving.resolve(request.composed, request.is_in_sweep)
    except Failed as error:
        return _Reply(error=error)
    names = filter(secrets.looks_secret, os.environ)
    secret_variables = {name: os.environ[name] for name in names}
    return _Reply(raw, OmegaConf.get_cache(request.composed)["now"], secret_variables)
