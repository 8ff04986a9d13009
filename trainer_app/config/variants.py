"""The configs of a sweep's jobs, with one composition for each choice of config groups.

Composing reads the YAML files, and takes far longer than setting a value. So jobs that differ
only in plain values share one composed config, in which each job sets its values in turn. The
files are read once, when the jobs are checked.
"""

import functools
import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, flag_override

from trainer_app.config import compose, verbatim
from trainer_app.config.parse import parse
from trainer_app.config.resolver_process import ResolverProcess
from trainer_app.config.schema import Config
from trainer_app.errors import Refused

_HYDRA_KEY_OR_GROUP = re.compile(r"^hydra\.|[@/]")
_INTERPOLATION_OR_MISSING = re.compile(r"\$\{|\?\?\?")


class Variants:
    """Gives the config of each job of one sweep. A job is its overrides and its number.

    Args:
        loader: Hydra's config loader.
        master: The config that Hydra composed for the sweep as a whole.
    """

    def __init__(self, loader: Any, master: DictConfig) -> None:
        self._loader = loader
        self._master = master
        self._compositions: dict[Hashable, _Composition] = {}
        self._config_groups: set[str] = set()
        self._resolver = ResolverProcess()

    def load(self, overrides: list[str], number: int) -> Config:
        """Returns the config that Hydra would compose for a job."""
        return self._composition_for(overrides, number).load(overrides, number)

    def check(self, overrides: list[str], number: int) -> Config:
        """Refuses what `load` would refuse, in less time, and returns the job's config."""
        return self._composition_for(overrides, number).check(overrides, number)

    def warnings(self, overrides: list[str]) -> list[str]:
        """Returns the warnings about the YAML files that a job is composed from."""
        composition = self._composition_for(overrides, 0)
        return verbatim.yaml_warnings(composition.composed, composition.hydra)

    def _composition_for(self, overrides: list[str], number: int) -> "_Composition":
        """Returns the composition that a job shares with others, and makes it if it is new."""
        if composition := self._compositions.get(self._sharing_key(overrides)):
            return composition
        composed = self._loader.load_sweep_config(self._master, overrides)
        composition = _Composition(composed, overrides, number, self._resolver)
        for group in composition.hydra.runtime.choices:
            self._config_groups.add(group.partition("@")[0])
        # The key is computed again, because it depends on the config groups.
        self._compositions[self._sharing_key(overrides)] = composition
        return composition

    def _sharing_key(self, overrides: list[str]) -> Hashable:
        """Returns what jobs that share a composition have in common: all but their plain values."""
        parsed = [_parse(line) for line in overrides]
        overridden_again = _keys_overridden_again(tuple(override.key for override in parsed))
        parts: list[Hashable] = []
        for line, override in zip(overrides, parsed, strict=True):
            chooses_a_file = override.key in self._config_groups
            if override.is_plain and not chooses_a_file and override.key not in overridden_again:
                parts.append((override.prefix, override.key, isinstance(override.value, list)))
            else:
                parts.append(line)
        return tuple(parts)


class _Composition:
    """One composed config, which takes on the values of one job after another."""

    def __init__(
        self, composed: DictConfig, overrides: list[str], number: int, resolver: ResolverProcess
    ) -> None:
        with flag_override(composed, ["readonly", "struct"], False):
            composed.hydra.job.num = number
            composed.hydra.job.id = number
            HydraConfig.instance().set_config(composed)
            del composed["hydra"]
        self.composed = composed
        self.hydra: Any = HydraConfig.get()
        self._hydra_config = HydraConfig.instance().cfg
        self._first_overrides = overrides
        self._current_overrides = overrides
        self._resolver = resolver
        self._first_raw = compose.load(composed, self.hydra, resolver).raw

        interpolations = _interpolations_in(composed)
        self._reads_job_details = "hydra:" in interpolations
        self._referenced_paths = [
            name.strip(".").split(".") for name in re.findall(r"[\w.-]+", interpolations)
        ]

    def load(self, overrides: list[str], number: int) -> Config:
        """Sets a job's values in the composed config, and resolves and checks it."""
        for override in _changed(overrides, self._current_overrides):
            OmegaConf.update(self.composed, override.key, override.value, merge=False)
        self._current_overrides = overrides
        self._set_job_details(overrides, number)
        return compose.resolve(self.composed, self.hydra, self._resolver)

    def check(self, overrides: list[str], number: int) -> Config:
        """Checks a job on plain dicts, unless an interpolation reads a value that differs.

        A job that fails there goes through `load`, which confirms the refusal.
        """
        changed = _changed(overrides, self._first_overrides)
        if self._reads_job_details or any(map(self._is_referenced, changed)):
            return self.load(overrides, number)
        with suppress(Refused, LookupError):
            raw = self._first_raw
            for override in changed:
                raw = _with_value(raw, override.key.split("."), override.value)
            return parse(raw)
        return self.load(overrides, number)

    def _set_job_details(self, overrides: list[str], number: int) -> None:
        """Sets what `${hydra:...}` tells of a job, as Hydra does when it composes one."""
        HydraConfig.instance().cfg = self._hydra_config
        job = self.hydra.job
        task_overrides = [
            line for line in overrides if not _parse(line).key.startswith(("hydra.", "hydra/"))
        ]
        dirname = _override_dirname(task_overrides, job.config.override_dirname)
        with flag_override(self.hydra, "readonly", False):
            job.num = number
            job.id = number
            job.override_dirname = dirname
            self.hydra.overrides.task = task_overrides

    def _is_referenced(self, override: "_Override") -> bool:
        """Returns whether an interpolation may read an override's key. It errs towards yes."""
        path = override.key.split(".")
        return any(
            path[-1] in referenced or referenced[-1] in path
            for referenced in self._referenced_paths
        )


@dataclass(frozen=True)
class _Override:
    """One override of one job."""

    key: str
    prefix: str  # "", "+", "++" or "~".
    value: Any
    is_plain: bool  # Whether it replaces one value, whatever was there.


@functools.cache
def _parse(line: str) -> _Override:
    prefixed_key, _, text = line.partition("=")
    key = prefixed_key.lstrip("+~")
    prefix = prefixed_key.removesuffix(key)
    # Hydra's parser would be slow over the numbers of a long range.
    value: Any = verbatim.read_number(text)
    if value is None:
        value = OverridesParser.create().parse_override(line).value()
    needs_hydra = (
        prefix == "~"
        or isinstance(value, dict)
        or _HYDRA_KEY_OR_GROUP.search(key)
        or _INTERPOLATION_OR_MISSING.search(str(value))
    )
    return _Override(key, prefix, value, is_plain=not needs_hydra)


def _changed(overrides: list[str], earlier_overrides: list[str]) -> list[_Override]:
    """Returns the overrides in which a job differs from an earlier one of its composition."""
    pairs = zip(overrides, earlier_overrides, strict=True)
    return [_parse(line) for line, earlier_line in pairs if line != earlier_line]


@functools.cache
def _keys_overridden_again(keys: tuple[str, ...]) -> set[str]:
    """Returns the keys that a later override touches again, so that their order matters."""
    overridden_again = set()
    for position, key in enumerate(keys):
        for later_key in keys[position + 1 :]:
            if f"{key}.".startswith(f"{later_key}.") or later_key.startswith(f"{key}."):
                overridden_again.add(key)
    return overridden_again


def _interpolations_in(composed: DictConfig) -> str:
    """Returns a config's interpolations as one string.

    Those of `hydra.runtime` are left out, since they are the same for all jobs of a composition.
    """
    text = str(OmegaConf.to_container(composed))
    text = re.sub(r"\$\{hydra:runtime\.[\w.]+\}", "", text)
    return " ".join(re.findall(r"\$\{[^}]*", text))


def _override_dirname(task_overrides: list[str], settings: Any) -> str:
    """Returns `hydra.job.override_dirname`, given `hydra.job.config.override_dirname`."""
    excluded_keys = set(settings.exclude_keys)
    lines = [
        line for line in task_overrides if _parse(line).key.partition("@")[0] not in excluded_keys
    ]
    return settings.item_sep.join(sorted(lines)).replace("=", settings.kv_sep)


def _with_value(node: Any, path: list[str], value: Any) -> Any:
    """Returns a copy of nested dicts with one value replaced.

    Raises LookupError where the path leads through anything but a dict.
    """
    if not path:
        return value
    name = path[0]
    if not isinstance(node, dict):
        raise LookupError(name)
    return node | {name: _with_value(node[name], path[1:], value)}
