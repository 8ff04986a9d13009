"""Has Hydra apply command-line overrides to a config that is already resolved, such as a run's."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import OverrideParseException
from omegaconf import DictConfig, OmegaConf

from trainer_app.config import compose, resolving, unknown
from trainer_app.config.compare import flatten
from trainer_app.config.composed import as_written

_STORED_NAME = "trainer_app_resolved_config"


def parse_arguments(arguments: list[str]) -> list[Override]:
    """Returns the overrides of a command line, as Hydra's parser reads them.

    Flags are left out. So is a malformed override, which Hydra refuses when it composes.
    """
    parser = OverridesParser.create()
    overrides = []
    for argument in arguments:
        with suppress(OverrideParseException):
            overrides += parser.parse_overrides([argument])
    return overrides


def as_force_add(override: Override) -> str:
    """Returns an override with Hydra's `++`, which sets a key whether or not it exists."""
    return "++" + str(override.input_line).lstrip("+")


def apply(
    base: dict[str, Any], overrides: list[Override], typed_values: dict[str, Any]
) -> dict[str, Any]:
    """Returns the config that Hydra composes from `base` and `overrides`, or raises `Refused`.

    Args:
        base: A resolved config. A `${` in it is plain text, such as the mask of a secret.
        overrides: Overrides of values. Config groups cannot be chosen here.
        typed_values: The config as resolved where the command was typed. An override that holds
            an interpolation takes its value from there, because this process may run on another
            machine, where `${oc.env:...}` and `${hydra:...}` would give something else.
    """
    if not overrides:
        return base
    flat_base = flatten(base)
    lines = [line for override in overrides for line in _lines_for_hydra(override, flat_base)]
    try:
        escaped_base = resolving.escape(base)
        composed = _compose(escaped_base, lines)
        _fill_in_interpolations(composed, flatten(escaped_base), flatten(typed_values))
        return cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    except compose.ERRORS as error:
        key = compose.unknown_key(error)
        if key is not None:
            raise unknown.refusal(key, flat_base) from None
        raise compose.explain(error) from None


def _lines_for_hydra(override: Override, flat_base: dict[str, Any]) -> list[str]:
    """Returns the lines that make Hydra carry out one override on a resolved config.

    Hydra's rules suit YAML files that the user can edit. A saved config is the result of earlier
    overrides and cannot be edited, so Hydra alone would be wrong in four cases:

    - It refuses `+key=value` if the key exists, as it does when the run's command is typed again.
    - It refuses `~key` if the value is null.
    - It refuses a mapping that adds an entry to an existing one.
    - It keeps a node's old arguments when a mapping gives it another `_target_`.
    """
    key = override.key_or_group
    if override.is_delete():
        return [f"{key}=0", f"~{key}"]

    must_exist = not (override.is_add() or override.is_force_add())
    value = override.value()
    if must_exist and not isinstance(value, dict):
        return [str(override.input_line)]

    lines = []
    if must_exist:
        lines.append(f"{key}={{}}")  # This merges nothing, but fails if the key is unknown.
    if isinstance(value, dict):
        for leaf, target in flatten({key: value}).items():
            if leaf.endswith("._target_") and target != flat_base.get(leaf):
                lines.append(f"++{leaf.removesuffix('._target_')}=null")
    lines.append(as_force_add(override))
    return lines


def _compose(base: dict[str, Any], lines: list[str]) -> DictConfig:
    """Composes with `base` as Hydra's primary config."""
    ConfigStore.instance().store(name=_STORED_NAME, node=base)
    with _initialized_hydra():
        return hydra.compose(_STORED_NAME, lines)


def _initialized_hydra() -> AbstractContextManager[Any]:
    """Initializes Hydra in a process that ssh or Slurm started, which skips `hydra.main`."""
    if GlobalHydra.instance().is_initialized():
        return nullcontext()
    return hydra.initialize(config_path=None, version_base="1.3")


def _fill_in_interpolations(
    composed: DictConfig, flat_base: dict[str, Any], flat_typed_values: dict[str, Any]
) -> None:
    """Replaces each interpolation that an override brought in with its known value."""
    unresolved = as_written(composed)
    for key, value in flatten(unresolved).items():
        was_typed = "${" in str(value) and value != flat_base.get(key)
        if was_typed and key in flat_typed_values:
            known_value = resolving.escape(flat_typed_values[key])
            OmegaConf.update(composed, key, known_value, merge=False)
