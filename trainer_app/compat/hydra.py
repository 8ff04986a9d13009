"""The private parts of Hydra and OmegaConf: a header reader, two plugins and a type check."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.plugins.config_source import ConfigSource
from omegaconf import _utils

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


@contextmanager
def accepted_by_omegaconf(dict_class: type) -> Iterator[None]:
    """Makes `OmegaConf.create` and its like take a subclass of dict as they take a dict."""
    type_of = _utils.get_type_of

    def type_or_dict(value: Any) -> Any:
        if type(value) is dict_class:
            return dict
        return type_of(value)

    with replaced(_utils, "get_type_of", type_or_dict):
        yield
