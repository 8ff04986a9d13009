"""The configs of a sweep's jobs, with one composition for each choice of config groups.

Composing reads the YAML files, and takes far longer than setting a value. So jobs that differ only in plain values
share one composed config, in which each sets its own. The files are read once, when the jobs are checked.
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
from trainer_app.config.schema import Config
from trainer_app.errors import Refused


@dataclass(frozen=True)
class _Override:
    key: str
    prefix: str  # "", "+", "++" or "~"
    value: Any
    is_plain: bool  # it replaces one value, whatever was there


@functools.cache
def _read(line: str) -> _Override:
    left, _, text = line.partition("=")
    key = left.lstrip("+~")
    prefix = left.removesuffix(key)
    value: Any = verbatim.read_number(text)  # Hydra's parser is slow over a long range
    if value is None:
        value = OverridesParser.create().parse_override(line).value()
    special = (
        prefix == "~" or re.search(r"^hydra\.|[@/]", key) or re.search(r"\$\{|\?\?\?", str(value))
    )
    return _Override(key, prefix, value, is_plain=not special and not isinstance(value, dict))


@functools.cache
def _overwritten(keys: tuple[str, ...]) -> set[str]:
    """The keys that a later override touches again, so that their order matters."""
    return {
        key
        for position, key in enumerate(keys)
        for later in keys[position + 1 :]
        if f"{key}.".startswith(f"{later}.") or later.startswith(f"{key}.")
    }


def _with_value(node: Any, path: list[str], value: Any) -> Any:
    """A copy of nested dicts with one value replaced. Raises LookupError where the path leads through anything else."""
    if not path:
        return value
    if not isinstance(node, dict):
        raise LookupError(path[0])
    return node | {path[0]: _with_value(node[path[0]], path[1:], value)}


class _Composed:
    """One composition, which takes on the values of one job after another."""

    def __init__(self, composed: DictConfig, overrides: list[str], number: int) -> None:
        with flag_override(composed, ["readonly", "struct"], False):
            composed.hydra.job.num = composed.hydra.job.id = number
            HydraConfig.instance().set_config(composed)
            del composed["hydra"]
        self.composed = composed
        self._hydra_config = HydraConfig.instance().cfg
        self.hydra: Any = HydraConfig.get()
        self._first = self._current = overrides
        self._raw = compose.load(composed, self.hydra).raw
        written = re.sub(r"\$\{hydra:runtime\.[\w.]+\}", "", str(OmegaConf.to_container(composed)))
        interpolations = " ".join(re.findall(r"\$\{[^}]*", written))
        self._references = [
            name.strip(".").split(".") for name in re.findall(r"[\w.-]+", interpolations)
        ]
        self._reads_job = "hydra:" in interpolations

    def load(self, overrides: list[str], number: int) -> Config:
        for line, current in zip(overrides, self._current, strict=True):
            if line != current:
                OmegaConf.update(self.composed, _read(line).key, _read(line).value, merge=False)
        self._current = overrides
        self._describe_job(overrides, number)
        return parse(compose.resolve(self.composed, self.hydra))

    def _describe_job(self, overrides: list[str], number: int) -> None:
        """Sets what `${hydra:...}` tells of a job, as Hydra does when it composes one."""
        HydraConfig.instance().cfg = self._hydra_config
        job = self.hydra.job
        style = job.config.override_dirname
        excluded = set(style.exclude_keys)
        task = [line for line in overrides if not _read(line).key.startswith(("hydra.", "hydra/"))]
        named = sorted(line for line in task if _read(line).key.partition("@")[0] not in excluded)
        with flag_override(self.hydra, "readonly", False):
            job.num = job.id = number
            job.override_dirname = style.item_sep.join(named).replace("=", style.kv_sep)
            self.hydra.overrides.task = task

    def _is_referenced(self, path: list[str]) -> bool:
        """Whether an interpolation may read a key. It errs towards yes."""
        return any(path[-1] in reference or reference[-1] in path for reference in self._references)

    def check(self, overrides: list[str], number: int) -> Config:
        """Checks the job on plain dicts, unless an interpolation reads what differs. `load` confirms a refusal."""
        changed = [
            _read(line) for line, first in zip(overrides, self._first, strict=True) if line != first
        ]
        if not self._reads_job and not any(
            self._is_referenced(each.key.split(".")) for each in changed
        ):
            with suppress(Refused, LookupError):
                raw = self._raw
                for each in changed:
                    raw = _with_value(raw, each.key.split("."), each.value)
                return parse(raw)
        return self.load(overrides, number)


class Variants:
    def __init__(self, loader: Any, master: DictConfig) -> None:
        self._loader, self._master = loader, master
        self._composed: dict[Hashable, _Composed] = {}
        self._groups: set[str] = set()

    def load(self, overrides: list[str], number: int) -> Config:
        """The config that Hydra would compose for a job."""
        return self._find(overrides, number).load(overrides, number)

    def check(self, overrides: list[str], number: int) -> Config:
        """Refuses what `load` would, in less time."""
        return self._find(overrides, number).check(overrides, number)

    def warnings(self, overrides: list[str]) -> list[str]:
        found = self._find(overrides, 0)
        return verbatim.yaml_warnings(found.composed, found.hydra)

    def _find(self, overrides: list[str], number: int) -> _Composed:
        if found := self._composed.get(self._shape(overrides)):
            return found
        found = _Composed(
            self._loader.load_sweep_config(self._master, overrides), overrides, number
        )
        self._groups |= {group.partition("@")[0] for group in found.hydra.runtime.choices}
        self._composed[self._shape(overrides)] = found
        return found

    def _shape(self, overrides: list[str]) -> Hashable:
        """What jobs must have in common to share a composition: all but their plain values."""
        read = [_read(line) for line in overrides]
        ordered = _overwritten(tuple(each.key for each in read))
        shape: list[Hashable] = []
        for line, each in zip(overrides, read, strict=True):
            if each.is_plain and each.key not in self._groups and each.key not in ordered:
                shape.append((each.prefix, each.key, isinstance(each.value, list)))
            else:
                shape.append(line)
        return tuple(shape)
