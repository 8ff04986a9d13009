"""Converts dataclasses to JSON and back. Nothing that arrives from elsewhere is unpickled.

The standard library writes and parses the text, because metrics may be NaN or infinite, which
msgspec's own JSON would turn into null. msgspec checks what was parsed against the annotations.
"""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_TYPE_KEY = "__type__"


def dumps(value: Any) -> str:
    """Returns one line of JSON, in which every dataclass carries the name of its class."""
    return json.dumps(value, default=_to_builtin)


def convert(parsed: Any, expected: type[T]) -> T:
    """Returns parsed JSON as the expected type. Raises ValueError if it does not fit."""
    import msgspec  # late, since `command=plan` and a refusal never need it

    try:
        return msgspec.convert(parsed, expected, dec_hook=_convert_to_subclass)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def convert_to_one_of(parsed: Any, classes: Iterable[type]) -> Any:
    """Returns parsed JSON as the dataclass that it names, which must be one of `classes`."""
    if isinstance(parsed, dict):
        for candidate in classes:
            if candidate.__name__ == parsed.get(_TYPE_KEY):
                return convert(parsed, candidate)
    raise ValueError("the value is not of an expected type")


def _to_builtin(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return str(value)
    content = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {_TYPE_KEY: type(value).__name__, **content}


def _convert_to_subclass(base: type, parsed: Any) -> Any:
    """Handles a field that is annotated with a plain base class, such as `Outcome.result`."""
    return convert_to_one_of(parsed, base.__subclasses__())
