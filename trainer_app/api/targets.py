"""Lists the code that a config names."""

from collections.abc import Iterator
from typing import Any

from trainer_app.config.schema import Config


def targets_in(config: Config) -> list[str]:
    """Returns the dotted path of every `_target_`, and of the collate function."""
    paths = list(_targets(config.raw))
    if isinstance(config.data.collate_fn, str):
        paths.append(config.data.collate_fn)
    return paths


def _targets(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(node.get("_target_"), str):
            yield node["_target_"]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _targets(child)
