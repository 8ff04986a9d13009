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
    text: str
    read: Callable[[Any], Any]

    def __or__(self, other: "Kind") -> "Kind":
        def read(value: Any) -> Any:
            with suppress(ValueError):
                return self.read(value)
            return other.read(value)

        return Kind(f"{self.text}, or {other.text}", read)


def where(
    text: str, test: Callable[[Any], object], convert: Callable[[Any], Any] = lambda value: value
) -> Kind:
    def read(value: Any) -> Any:
        if not test(value):
            raise ValueError(value)
        return convert(value)

    return Kind(text, read)


def number(
    text: str, test: Callable[[float], bool], convert: Callable[[Any], Any] = lambda value: value
) -> Kind:
    """Also one in quotes, or from `${oc.env:NAME}`, which gives a text."""
    checked = where(
        text,
        lambda v: (type(v) is int or (type(v) is float and math.isfinite(v))) and test(v),
        convert,
    )

    def read(value: Any) -> Any:
        if isinstance(value, str):
            value = int(value) if value.lstrip("-").isdecimal() else float(value)
        return checked.read(value)

    return Kind(text, read)


def whole(least: int, most: int = LARGEST) -> Kind:
    text = f"a whole number from {least}" + (f" to {most:,}" if most != LARGEST else " up")
    return number(text, lambda value: value == int(value) and least <= value <= most, int)


def word(*words: str) -> Kind:
    text = words[0] if len(words) == 1 else "one of " + ", ".join(words)
    return where(text, lambda value: isinstance(value, str) and value.lower() in words, str.lower)


def listing(item: Kind, text: str) -> Kind:
    """A list, or one item on its own."""
    return Kind(
        text,
        lambda value: [item.read(each) for each in (value if isinstance(value, list) else [value])],
    )


def mapping(item: Kind, text: str) -> Kind:
    return where(
        text,
        lambda value: isinstance(value, dict),
        lambda v: {str(k): item.read(x) for k, x in v.items()},
    )


NULL = where("null", lambda value: value is None)
AUTO = word("auto")
FLAG = where("true or false", lambda value: isinstance(value, bool))
COUNT = whole(1)
POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number from 0 up", lambda value: value >= 0)
FRACTION = number("a fraction up to 1.0", lambda value: type(value) is float and 0 < value <= 1)
TEXT = where(
    "a text",
    lambda value: type(value) in (str, int, float) and value != "" and "\0" not in str(value),
    str,
)
LINE = where("one line of text", lambda value: TEXT.read(value).isprintable(), str)
NODE = where(
    "a node with a _target_",
    lambda value: isinstance(value, dict) and isinstance(value.get("_target_"), str),
)
NODES = NODE | mapping(NODE | NULL, "a mapping of names to such nodes")
ANYTHING = Kind("anything", lambda value: value)


def _devices(value: Any) -> int | list[int] | str:
    if isinstance(value, str) and "," in value:
        value = [int(part) for part in value.split(",") if part.strip()]
    elif isinstance(value, str) and value.lower() != "auto":
        value = int(value)
    if not isinstance(value, list):
        return "auto" if value == -1 else (whole(1, 1024) | AUTO).read(value)
    indices = [whole(0, 1023).read(index) for index in value]
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(value)
    return indices


DEVICES = Kind(
    "a count per node from 1 to 1,024, a list of distinct GPU indices, -1 or auto", _devices
)

_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_PRECISION = word(*_PRECISIONS.values(), "bf16-true", "16-true")
PRECISION = Kind(
    _PRECISION.text, lambda value: _PRECISION.read(_PRECISIONS.get(str(value).lower(), value))
)


def _duration(value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(r"\d+(:\d+){3}", value):
        value = dict(
            zip(("days", "hours", "minutes", "seconds"), map(int, value.split(":")), strict=True)
        )
    try:
        return POSITIVE.read(timedelta(**value).total_seconds())
    except (TypeError, OverflowError) as error:
        raise ValueError(value) from error


def slurm_seconds(value: Any) -> int:
    """Reads MM:SS, HH:MM:SS, D-HH:MM and D-HH:MM:SS."""
    match = (
        re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+)(?::(\d+))?", value)
        if isinstance(value, str)
        else None
    )
    if not match:
        raise ValueError(value)
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] is None and match[4] is None:
        return COUNT.read(first * 60 + second)
    return COUNT.read(((days * 24 + first) * 60 + second) * 60 + third)


_QUOTE = " (in a YAML file, quote it: YAML reads 12:00:00 as the number 43200)"
DURATION = Kind("a time such as {hours: 12} or DD:HH:MM:SS" + _QUOTE, _duration)
SLURM_TIME = Kind("a time with colons, HH:MM:SS or D-HH:MM:SS" + _QUOTE, slurm_seconds)

_WORKERS = whole(0, 1024) | AUTO


def _workers(value: Any) -> dict[str, int | str]:
    given = value if isinstance(value, dict) else dict.fromkeys(SPLITS, value)
    if not set(given) <= set(SPLITS):
        raise ValueError(value)
    return {split: _WORKERS.read(given.get(split, "auto")) for split in SPLITS}


WORKERS = Kind(f"{_WORKERS.text}, or those by split as {{train: 4, val: 2, test: 2}}", _workers)
