"""Keeps keys and tokens from the environment out of everything that is stored or shown.

A secret is the value of a variable with a name such as HF_TOKEN. Its mask is the interpolation
that reads it again: `${oc.env:HF_TOKEN}`.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

_SECRET_NAME = re.compile(
    r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)($|_)", re.IGNORECASE
)
_MASK = re.compile(r"\$\{oc\.env:(\w+)\}")
# A mask, an escaped quote or backslash, or a quote.
_SHELL_TOKEN = re.compile(_MASK.pattern + r"""|\\['"\\]|['"]""")
_MIN_LENGTH = 8  # A shorter value, such as that of TOKEN_LIMIT=512, would match ordinary text.


@functools.cache
def looks_secret(name: str) -> bool:
    """Returns whether the name of an environment variable says that it holds a secret."""
    holds_a_path = name.upper().endswith(("_FILE", "_PATH", "_DIR"))
    return bool(_SECRET_NAME.search(name)) and not holds_a_path


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of nested dicts, lists and tuples with `change` applied to every string."""
    if type(value) is dict:
        return {key: map_strings(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_strings(item, change) for item in value)
    if isinstance(value, str):
        return change(value)
    return value


def mask(value: Any) -> Any:
    """Returns `value` with each secret replaced by its mask."""
    masks = {}
    for name in filter(looks_secret, os.environ):
        secret = os.environ[name]
        if len(secret) >= _MIN_LENGTH:
            masks[secret] = _mask_of(name)
    if not masks:
        return value

    # The pattern matches masks too, and first, so that nothing inside one is masked again.
    longest_first = sorted(masks, key=len, reverse=True)
    pattern = re.compile("|".join([_MASK.pattern, *map(re.escape, longest_first)]))

    def replace(match: re.Match[str]) -> str:
        return masks.get(match[0], match[0])

    return map_strings(value, lambda text: pattern.sub(replace, text))


def masked_names(value: Any) -> list[str]:
    """Returns the names of the variables whose masks occur in `value`."""
    return [name for name in _MASK.findall(str(value)) if looks_secret(name)]


def reveal(value: Any) -> Any:
    """Undoes `mask`, for the variables that are set in this process."""

    def replace(match: re.Match[str]) -> str:
        name = match[1]
        if looks_secret(name) and name in os.environ:
            return os.environ[name]
        return match[0]

    return map_strings(value, lambda text: _MASK.sub(replace, text))


def same(first: Any, second: Any) -> bool:
    """Returns whether two values are equal but for masks.

    A mask whose variable is not set in this process stands for any secret.
    """
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, str) and isinstance(second, str):
        first = reveal(first)
        second = reveal(second)
        return _may_stand_for(first, second) or _may_stand_for(second, first)
    return bool(first == second)


def for_shell(line: str) -> str:
    """Returns a shell line rewritten so that it reads each secret from its variable."""
    open_quote = ""

    def rewrite(match: re.Match[str]) -> str:
        nonlocal open_quote
        name = match[1]
        if not (name and looks_secret(name)):
            open_quote = _open_quote_after(match[0], open_quote)
            return match[0]
        expansion = "${" + name + "}"
        if open_quote == "'":
            # Nothing is expanded between single quotes, so they are closed and opened again.
            return f"'\"{expansion}\"'"
        return expansion

    return _SHELL_TOKEN.sub(rewrite, mask(line))


def _open_quote_after(token: str, open_quote: str) -> str:
    """Returns the quote that is open after a token of a shell line, or "" if none is."""
    if not open_quote and token in ("'", '"'):
        return token
    if token == open_quote:
        return ""
    if open_quote == "'" and token == "\\'":  # A backslash escapes nothing in single quotes.
        return ""
    return open_quote


def _mask_of(name: str) -> str:
    return "${oc.env:" + name + "}"


def _may_stand_for(masked: str, plain: str) -> bool:
    """Returns whether any secrets in place of the masks would turn `masked` into `plain`."""
    any_secret = f".{{{_MIN_LENGTH},}}"
    pattern = re.escape(masked)
    for name in masked_names(masked):
        pattern = pattern.replace(re.escape(_mask_of(name)), any_secret)
    return re.fullmatch(pattern, plain, re.DOTALL) is not None
