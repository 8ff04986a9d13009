"""Sets Hydra's global state aside, for a caller that may itself be a Hydra application."""

import logging.config
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf.basecontainer import BaseContainer

from trainer_app.compat.patching import replaced

_PER_APPLICATION: tuple[type, ...] = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)
_HYDRAS_RESOLVERS = ("now", "hydra", "python_version")
_HYDRAS_CONFIGS = ("hydra", "_dummy_empty_config_.yaml")


@contextmanager
def hydra_set_aside() -> Iterator[None]:
    """Lets `hydra.main` run during the block as in a new process, and leaves no trace of it.

    The caller's stored configs are hidden, since Hydra would take one that is named "config" as
    the schema of ours. Resolvers that the user's modules register meanwhile stay, since those
    modules are not imported again.
    """
    Plugins.instance()  # it stores the plugins' configs, once in a process
    instances = Singleton._instances
    callers = {cls: instances.pop(cls) for cls in _PER_APPLICATION if cls in instances}
    resolvers = dict(BaseContainer._resolvers)
    store = ConfigStore.instance()
    stored = {name: store.repo[name] for name in _HYDRAS_CONFIGS if name in store.repo}
    try:
        with replaced(store, "repo", stored), _logging_left_alone():
            yield
    finally:
        for cls in _PER_APPLICATION:
            instances.pop(cls, None)
        instances.update(callers)
        for name in _HYDRAS_RESOLVERS:
            BaseContainer._resolvers.pop(name, None)
        BaseContainer._resolvers.update(resolvers)


@contextmanager
def _logging_left_alone() -> Iterator[None]:
    """Drops Hydra's empty logging config, which would still close all of the caller's handlers."""
    configure = logging.config.dictConfig

    def configure_unless_empty(config: dict[str, Any]) -> None:
        if any(config.get(part) for part in ("root", "loggers", "handlers")):
            configure(config)

    with replaced(logging.config, "dictConfig", configure_unless_empty):
        yield
