"""Reads what Hydra has composed as plain values, and resolves nothing."""

from typing import Any, cast

from omegaconf import DictConfig, OmegaConf


def as_written(config: Any) -> dict[str, Any]:
    """Returns a `DictConfig` as dicts and lists, in which interpolations are still text."""
    return cast(dict[str, Any], OmegaConf.to_container(config))


def was_typed(key: str, hydra: DictConfig) -> bool:
    """Returns whether the command line sets a key. `hydra` is the job's `hydra` node."""
    overrides = as_written(hydra.overrides)["task"]
    return any(override.lstrip("+").startswith(f"{key}=") for override in overrides)
