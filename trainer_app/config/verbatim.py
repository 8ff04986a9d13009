"""Keeps a text as it was typed where Hydra would read a number.

`run_dir=1.10` must not become the folder `1.1`. Hydra's parser does not keep the spelling of a
number, so such values get quotes before it sees them.
"""

import functools
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from trainer_app.config.composed import as_written, was_typed
from trainer_app.config.schema import kinds_by_key

_HYDRA_TEXT_KEYS = (
    "hydra.run.dir",
    "hydra.sweep.dir",
    "hydra.job.name",
    "hydra.launcher.additional_parameters.*",
    "hydra.launcher.name",
    "hydra.launcher.partition",
    "hydra.launcher.account",
    "hydra.launcher.qos",
    "hydra.launcher.comment",
    "hydra.launcher.constraint",
    "hydra.launcher.exclude",
    "hydra.launcher.setup",
)
# The functions of Hydra's grammar whose arguments are numbers.
_NUMERIC_FUNCTIONS = {"range", "interval", "int", "float", "bool"}

# Hydra's grammar for numbers.
_DIGITS = r"[0-9](?:_?[0-9])*"
_UNSIGNED = r"(?:0|[1-9](?:_?[0-9])*)"
_WITH_POINT = rf"(?:{_UNSIGNED}\.|{_UNSIGNED}?\.{_DIGITS})"
_WITH_EXPONENT = rf"(?:{_UNSIGNED}|{_WITH_POINT})e[+-]?{_DIGITS}"
_INT = re.compile(rf"[+-]?{_UNSIGNED}")
_FLOAT = re.compile(rf"[+-]?(?:{_WITH_POINT}|{_WITH_EXPONENT}|inf|nan)", re.IGNORECASE)

_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2})(?P<key>[\w.-]+)=(?P<value>.*)", re.DOTALL)
# A value is made of quoted strings, bare words, and single brackets and commas.
_QUOTED = r"""\s*(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
_BARE = r"(?:\\.|\$\{[^}]*\}|[^\[\]{}(),])+"
_TOKEN = re.compile(f"{_QUOTED}|{_BARE}|.", re.DOTALL)


def quote(argument: str) -> str:
    """Returns an argument with quotes around each value of a text key that Hydra would alter.

    That includes the values inside sweeps, lists and mappings.
    """
    match = _OVERRIDE.fullmatch(argument)
    if not match:
        return argument
    value = _quote_value(match["key"], match["value"])
    return f"{match['prefix']}{match['key']}={value}"


def without_added_quotes(value: str, typed: str) -> str:
    """Returns a sweep's value without the quotes that `quote` added to the command line `typed`."""

    def restore(match: re.Match[str]) -> str:
        if match[0] in typed:
            return match[0]
        return match[1]

    return re.sub(r'"([\w.+-]+)"', restore, value)


def read_number(text: str) -> int | float | None:
    """Returns the number that Hydra reads in a bare value, if it reads one."""
    with suppress(ValueError):  # The text may have more digits than Python converts.
        if _INT.fullmatch(text):
            return int(text)
        if _FLOAT.fullmatch(text):
            return float(text)
    return None


def yaml_warnings(composed: DictConfig, hydra: Any) -> list[str]:
    """Returns a warning if a YAML file gave run_dir as a number, whose spelling is lost by now."""
    run_dir = as_written(composed).get("run_dir")
    if type(run_dir) not in (int, float) or was_typed("run_dir", hydra):
        return []
    warning = (
        f"a config file gives run_dir as a number, so the folder is {run_dir}.\n"
        'Quote it to keep it as written: run_dir: "1.10".'
    )
    return [warning]


@dataclass
class _Scope:
    """What is inside one pair of brackets, braces or parentheses, and the key that it sets."""

    key: str
    is_mapping: bool = False


def _quote_value(key: str, value: str) -> str:
    """Goes through a value token by token, while `key` follows the key that each token sets."""
    scopes = [_Scope(key)]
    tokens: list[str] = []
    for token in _TOKEN.findall(value):
        if token in ("[", "{"):
            scopes.append(_Scope(key, is_mapping=token == "{"))
        elif token == "(":
            if tokens and tokens[-1].strip() in _NUMERIC_FUNCTIONS:
                key = ""  # The arguments set no key, and so stay numbers.
            scopes.append(_Scope(key))
        elif token in ("]", "}", ")") and len(scopes) > 1:
            scopes.pop()
        elif token == ",":
            key = scopes[-1].key
        elif scopes[-1].is_mapping and tokens[-1] in ("{", ","):
            name, colon, entry_value = token.partition(":")
            key = f"{scopes[-1].key}.{name.strip()}"
            token = name + colon + _quote_word(key, entry_value)
        else:
            token = _quote_word(key, token)
        tokens.append(token)
    return "".join(tokens)


def _quote_word(key: str, word: str) -> str:
    if _takes_text(key) and _hydra_would_alter(key, word.strip()):
        return f'"{word.strip()}"'
    return word


def _hydra_would_alter(key: str, text: str) -> bool:
    """Returns whether Hydra's reading of a bare value would print as something else."""
    if key.startswith("launcher.env.") and text.lower() in ("true", "false"):
        return text != text.lower()
    number = read_number(text)
    return number is not None and str(number) != text


def _takes_text(key: str) -> bool:
    parent, _, leaf = key.rpartition(".")
    if leaf.isdecimal() and f"{parent}.#" in _text_keys():
        return True
    return key in _text_keys() or f"{parent}.*" in _text_keys()


@functools.cache
def _text_keys() -> set[str]:
    """Returns the keys that take any text.

    `KEY.*` stands for the entries of a mapping, and `KEY.#` for the items of a list.
    """
    keys = set(_HYDRA_TEXT_KEYS)
    for key, kind in kinds_by_key():
        if kind.accepts("anything"):
            keys.add(key)
            keys.add(f"{key}.#")
        elif kind.accepts({"name": "anything"}):
            keys.add(f"{key}.*")
    return keys
