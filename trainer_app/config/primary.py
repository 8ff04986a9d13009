"""Chooses the folder of Hydra's primary config."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer_app.config import compose


@contextmanager
def folder(arguments: list[str]) -> Iterator[Path]:
    """Yields the folder whose config.yaml Hydra is to compose this command line from."""
    yield compose.CONF
