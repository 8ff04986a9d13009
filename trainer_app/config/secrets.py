"""Keeps keys and tokens from the environment out of everything that is stored."""

import os
import re
from collections.abc import Callable
from typing import Any

_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)($|_)", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_SHORTEST = 8  # a shorter value, such as TOKEN_LIMIT=512, would match ordinary text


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
    secrets = {text: name for name, text in os.environ.items() if looks_secret(name) and len(text) >= _SHORTEST}
    if not secrets:
        return value
    pattern = re.compile("|".join(map(re.escape, sorted(secrets, key=len, reverse=True))))
    return each_text(value, lambda text: pattern.sub(lambda match: f"${{oc.env:{secrets[match[0]]}}}", text))


def masked_names(value: Any) -> list[str]:
    return [name for name in _REFERENCE.findall(str(value)) if looks_secret(name)]


def reveal(value: Any) -> Any:
    def one(match: re.Match[str]) -> str:
        return os.environ.get(match[1], match[0]) if looks_secret(match[1]) else match[0]

    return each_text(value, lambda text: _REFERENCE.sub(one, text))
