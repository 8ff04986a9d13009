"""Keeps keys and tokens from the environment out of everything that is stored or shown."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

_NAME = re.compile(
    r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)($|_)", re.IGNORECASE
)
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_SHORTEST = 8  # a shorter value, such as TOKEN_LIMIT=512, would match ordinary text


@functools.cache
def looks_secret(name: str) -> bool:
    return bool(_NAME.search(name)) and not name.upper().endswith(("_FILE", "_PATH", "_DIR"))


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    if type(value) is dict:
        return {key: each_text(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(each_text(item, change) for item in value)
    return change(value) if isinstance(value, str) else value


def mask(value: Any) -> Any:
    """Replaces each secret's value with the interpolation that reads it from the environment."""
    names = [
        name for name in os.environ if looks_secret(name) and len(os.environ[name]) >= _SHORTEST
    ]
    masks = {os.environ[name]: f"${{oc.env:{name}}}" for name in names}
    if not masks:
        return value
    longest_first = sorted(masks, key=len, reverse=True)
    pattern = re.compile(
        "|".join([_REFERENCE.pattern, *map(re.escape, longest_first)])
    )  # a mask is not masked again
    return each_text(
        value, lambda text: pattern.sub(lambda match: masks.get(match[0], match[0]), text)
    )


def masked_names(value: Any) -> list[str]:
    return [name for name in _REFERENCE.findall(str(value)) if looks_secret(name)]


def reveal(value: Any) -> Any:
    """Undoes `mask`, for the variables that are set."""

    def one(match: re.Match[str]) -> str:
        return os.environ.get(match[1], match[0]) if looks_secret(match[1]) else match[0]

    return each_text(value, lambda text: _REFERENCE.sub(one, text))


def same(first: Any, second: Any) -> bool:
    """Whether two values are equal but for masks. One whose variable is not set here stands for any secret."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, str) and isinstance(second, str):
        first, second = reveal(first), reveal(second)
        return _may_stand_for(first, second) or _may_stand_for(second, first)
    return bool(first == second)


def _may_stand_for(masked: str, plain: str) -> bool:
    pattern = re.escape(masked)
    for name in masked_names(masked):
        pattern = pattern.replace(re.escape(f"${{oc.env:{name}}}"), f".{{{_SHORTEST},}}")
    return re.fullmatch(pattern, plain, re.DOTALL) is not None


def for_shell(line: str) -> str:
    """Rewrites a shell line so that it reads each secret from its variable."""
    quote = ""

    def rewrite(match: re.Match[str]) -> str:
        nonlocal quote
        token, name = match[0], match[1]
        if name and looks_secret(name):
            if quote == "'":  # nothing is expanded between single quotes
                return f"'\"${{{name}}}\"'"
            return f"${{{name}}}"
        if quote == "'" and token.endswith("'") or token == quote:
            quote = ""
        elif not quote and token in ("'", '"'):
            quote = token
        return token

    return re.sub(_REFERENCE.pattern + r"""|\\['"\\]|['"]""", rewrite, mask(line))
