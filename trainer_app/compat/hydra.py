"""Hydra's private parts: its reader of a config file's header, and its built-in plugins."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.plugins.config_source import ConfigSource

from trainer_app.compat.patching import replaced

# The `_target_` of hydra/launcher=basic and of hydra/sweeper=basic.
BASIC_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"
BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"


@contextmanager
def headers_read_after_a_bom() -> Iterator[None]:
    """Makes Hydra find `# @package _global_` after a byte order mark or YAML's `---`.

    Notepad saves such a mark, and Hydra then misses the header.
    """
    read_header = ConfigSource._get_header_dict

    def tolerant(config_text: str) -> Any:
        return read_header(config_text.removeprefix("\ufeff").removeprefix("---"))

    with replaced(ConfigSource, "_get_header_dict", staticmethod(tolerant)):
        yield
