"""The kinds of value that a key takes. Each reads what a user may type, or raises ValueError."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

LARGEST = 10**15
SPLITS = ("train", "val", "test", "predict")


@dataclass(frozen=True)
class Kind:
    """A kind of value. `first | second` takes either, and tries `first` first.

    Attributes:
        description: Completes the sentence "It must be ..." in a refusal.
        read: Returns a value in its normal form, or raises ValueError.
    """

    description: str
    read: Callable[[Any], Any]

    def __or__(self, other: "Kind") -> "Kind":
        def read(value: Any) -> Any:
            with suppress(ValueError):
                return self.read(value)
            return other.read(value)

        return Kind(f"{self.description}, or {other.description}", read)

    def accepts(self, value: Any) -> bool:
        """Returns whether a value is of this kind."""
        try:
            self.read(value)
        except ValueError:
            return False
        return True


def _unchanged(value: Any) -> Any:
    return value


def satisfying(
    description: str, test: Callable[[Any], object], convert: Callable[[Any], Any] = _unchanged
) -> Kind:
    """Returns the kind of the values that pass `test`, which are read with `convert`."""

    def read(value: Any) -> Any:
        if not test(value):
            raise ValueError(value)
        return convert(value)

    return Kind(description, read)


def number(
    description: str, test: Callable[[float], bool], convert: Callable[[Any], Any] = _unchanged
) -> Kind:
    """Returns the kind of the finite numbers that pass `test`.

    A number may come as a string, because it was quoted or because `${oc.env:NAME}` gave it.
    """

    def read(value: Any) -> Any:
        if isinstance(value, str):
            value = _parse_number(value)
        if not (_is_finite_number(value) and test(value)):
            raise ValueError(value)
        return convert(value)

    return Kind(description, read)


def _parse_number(text: str) -> int | float:
    if text.lstrip("-").isdecimal():
        return int(text)
    return float(text)


def _is_finite_number(value: Any) -> bool:
    """Compares types exactly, because a bool is an int to `isinstance`."""
    return type(value) is int or (type(value) is float and math.isfinite(value))


def integer(minimum: int, maximum: int = LARGEST) -> Kind:
    """Returns the kind of the whole numbers in a range, both ends included. `1e3` is one."""
    if maximum == LARGEST:
        description = f"a whole number from {minimum} up"
    else:
        description = f"a whole number from {minimum} to {maximum:,}"

    def is_in_range(value: float) -> bool:
        return value == int(value) and minimum <= value <= maximum

    return number(description, is_in_range, convert=int)


def one_of(*words: str) -> Kind:
    """Returns the kind of these lower-case words, which may be typed in any case."""
    description = ", ".join(words)
    if len(words) > 1:
        description = f"one of {description}"

    def is_listed(value: Any) -> bool:
        return isinstance(value, str) and value.lower() in words

    return satisfying(description, is_listed, convert=str.lower)


def list_of(item_kind: Kind, description: str) -> Kind:
    """Returns the kind of the lists of such items. One item alone is read as a list of one."""

    def read(value: Any) -> list[Any]:
        if not isinstance(value, list):
            value = [value]
        return [item_kind.read(item) for item in value]

    return Kind(description, read)


def mapping_of(item_kind: Kind, description: str) -> Kind:
    """Returns the kind of the mappings from names to such items."""

    def read(value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError(value)
        return {str(name): item_kind.read(item) for name, item in value.items()}

    return Kind(description, read)


def _is_text(value: Any) -> bool:
    return type(value) in (str, int, float) and value != "" and "\0" not in str(value)


def _is_scalar(value: Any) -> bool:
    return type(value) in (str, int, float, bool) and "\0" not in str(value)


def _is_dotted_path(value: Any) -> bool:
    return isinstance(value, str) and all(name.isidentifier() for name in value.split("."))


def is_node(value: Any) -> bool:
    """Returns whether a value is a mapping with a `_target_`."""
    return isinstance(value, dict) and isinstance(value.get("_target_"), str)


NULL = satisfying("null", lambda value: value is None)
AUTO = one_of("auto")
FLAG = satisfying("true or false", lambda value: isinstance(value, bool))
COUNT = integer(1)
POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number from 0 up", lambda value: value >= 0)
FRACTION = number("a fraction up to 1.0", lambda value: type(value) is float and 0 < value <= 1)
TEXT = satisfying("a text", _is_text, convert=str)
LINE = satisfying("one line of text", lambda value: TEXT.read(value).isprintable(), convert=str)
SCALAR = satisfying("a text", _is_scalar)
MODULE = satisfying("a module", _is_dotted_path)
NODE = satisfying("a node with a _target_", is_node)
NODES = NODE | mapping_of(NODE | NULL, "a mapping of names to such nodes")

_DEVICE_COUNT = integer(1, 1024) | AUTO
_DEVICE_INDEX = integer(0, 1023)


def _read_devices(value: Any) -> int | list[int] | str:
    """Reads `devices` in all of Lightning's spellings: 2, "2", [0, 2], "0,2", -1 and auto."""
    if isinstance(value, str) and "," in value:
        value = [int(part) for part in value.split(",") if part.strip()]
    elif isinstance(value, str) and value.lower() != "auto":
        value = int(value)

    if value == -1:
        return "auto"
    if not isinstance(value, list):
        return _DEVICE_COUNT.read(value)
    indices = [_DEVICE_INDEX.read(index) for index in value]
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(value)
    return indices


DEVICES = Kind(
    "a count per node from 1 to 1,024, a list of distinct GPU indices, -1 or auto", _read_devices
)

_PRECISION_ALIASES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_PRECISION_NAME = one_of(*_PRECISION_ALIASES.values(), "bf16-true", "16-true")


def _read_precision(value: Any) -> str:
    name = _PRECISION_ALIASES.get(str(value).lower(), value)
    return _PRECISION_NAME.read(name)


PRECISION = Kind(_PRECISION_NAME.description, _read_precision)


def _read_duration(value: Any) -> float:
    """Returns the seconds in DD:HH:MM:SS, or in a mapping of `timedelta`'s arguments."""
    if isinstance(value, str) and re.fullmatch(r"\d+(:\d+){3}", value):
        days, hours, minutes, seconds = map(int, value.split(":"))
        value = {"days": days, "hours": hours, "minutes": minutes, "seconds": seconds}
    try:
        return POSITIVE.read(timedelta(**value).total_seconds())
    except (TypeError, OverflowError) as error:
        raise ValueError(value) from error


def slurm_seconds(value: Any) -> int:
    """Returns the seconds in one of Slurm's times: MM:SS, HH:MM:SS, D-HH:MM or D-HH:MM:SS."""
    if not isinstance(value, str):
        raise ValueError(value)
    if re.fullmatch(r"\d+:\d+", value):
        value = f"0:{value}"  # With no days, two numbers are minutes and seconds.
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+)(?::(\d+))?", value)
    if not match:
        raise ValueError(value)
    days, hours, minutes, seconds = map(int, match.groups(default="0"))
    return COUNT.read(((days * 24 + hours) * 60 + minutes) * 60 + seconds)


_QUOTE_HINT = " (in a YAML file, quote it: YAML reads 12:00:00 as the number 43200)"
DURATION = Kind("a time such as {hours: 12} or DD:HH:MM:SS" + _QUOTE_HINT, _read_duration)
SLURM_TIME = Kind("a time with colons, HH:MM:SS or D-HH:MM:SS" + _QUOTE_HINT, slurm_seconds)

_WORKER_COUNT = integer(0, 1024) | AUTO


def _read_workers(value: Any) -> dict[str, int | str]:
    """Returns `num_workers` for every split, from one value for all or a mapping by split."""
    if not isinstance(value, dict):
        value = dict.fromkeys(SPLITS, value)
    if not set(value) <= set(SPLITS):
        raise ValueError(value)
    return {split: _WORKER_COUNT.read(value.get(split, "auto")) for split in SPLITS}


WORKERS = Kind(
    _WORKER_COUNT.description + ", or those by split as {train: 4, val: 2, test: 2}", _read_workers
)
