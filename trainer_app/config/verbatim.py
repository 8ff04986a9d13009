"""Keeps a text as it was typed where Hydra would read a number: `run_dir=1.10` is not the folder `1.1`."""

import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from trainer_app.config.kinds import Kind
from trainer_app.config.schema import Config

_SUBMITIT_TEXTS = (
    "name",
    "partition",
    "account",
    "qos",
    "comment",
    "constraint",
    "exclude",
    "setup",
)
_HYDRA_TEXTS = (
    "hydra.run.dir",
    "hydra.sweep.dir",
    "hydra.job.name",
    "hydra.launcher.additional_parameters.*",
    *(f"hydra.launcher.{name}" for name in _SUBMITIT_TEXTS),
)
_TAKE_NUMBERS = {"range", "interval", "int", "float", "bool"}  # of Hydra's functions

# Hydra's grammar for numbers.
_DIGITS = r"[0-9](?:_?[0-9])*"
_UNSIGNED = r"(?:0|[1-9](?:_?[0-9])*)"
_POINT = rf"(?:{_UNSIGNED}\.|{_UNSIGNED}?\.{_DIGITS})"
_INT = re.compile(rf"[+-]?{_UNSIGNED}")
_FLOAT = re.compile(
    rf"[+-]?(?:{_POINT}|(?:{_UNSIGNED}|{_POINT})e[+-]?{_DIGITS}|inf|nan)", re.IGNORECASE
)

_OVERRIDE = re.compile(r"(\+{0,2}([\w.-]+)=)(.*)", re.DOTALL)
_QUOTED = r"""\s*(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
_BARE = r"(?:\\.|\$\{[^}]*\}|[^\[\]{}(),])+"
_TOKEN = re.compile(f"{_QUOTED}|{_BARE}|.", re.DOTALL)


def read_number(text: str) -> int | float | None:
    """The number that Hydra reads in a bare value, if it reads one."""
    with suppress(ValueError):  # more digits than Python converts
        if _INT.fullmatch(text):
            return int(text)
        if _FLOAT.fullmatch(text):
            return float(text)
    return None


def _accepts(kind: Kind, value: Any) -> bool:
    try:
        kind.read(value)
    except ValueError:
        return False
    return True


def _schema_texts(cls: type, prefix: str) -> Iterator[str]:
    for field in fields(cls):
        name, meta = prefix + field.name, field.metadata
        if "section" in meta:
            yield from _schema_texts(meta["section"], f"{name}.")
        elif meta and _accepts(meta["kind"], "anything"):
            yield name
            yield f"{name}.#"
        elif meta and _accepts(meta["kind"], {"name": "anything"}):
            yield f"{name}.*"


@functools.cache
def _text_keys() -> set[str]:
    """`KEY.*` stands for the entries of a mapping, and `KEY.#` for the items of a list."""
    return {*_schema_texts(Config, ""), *_HYDRA_TEXTS}


def _takes_text(key: str) -> bool:
    parent, _, leaf = key.rpartition(".")
    if leaf.isdecimal() and f"{parent}.#" in _text_keys():
        return True
    return key in _text_keys() or f"{parent}.*" in _text_keys()


def _is_altered(key: str, text: str) -> bool:
    """Whether Hydra's reading of a bare value would print as something else."""
    if key.startswith("launcher.env.") and text.lower() in ("true", "false"):
        return text != text.lower()
    number = read_number(text)
    return number is not None and str(number) != text


@dataclass
class _Scope:
    """What is inside one pair of brackets, braces or parentheses."""

    key: str
    is_mapping: bool = False


def _quote_value(key: str, value: str) -> str:
    scopes = [_Scope(key)]
    tokens: list[str] = []
    for token in _TOKEN.findall(value):
        if token in ("[", "{"):
            scopes.append(_Scope(key, is_mapping=token == "{"))
        elif token == "(":
            takes_numbers = bool(tokens) and tokens[-1].strip() in _TAKE_NUMBERS
            if takes_numbers:
                key = ""
            scopes.append(_Scope(key))
        elif token in ("]", "}", ")") and len(scopes) > 1:
            scopes.pop()
        elif token == ",":
            key = scopes[-1].key
        else:
            entry = ""
            if scopes[-1].is_mapping and tokens[-1] in ("{", ","):
                name, colon, token = token.partition(":")
                entry, key = name + colon, f"{scopes[-1].key}.{name.strip()}"
            if _takes_text(key) and _is_altered(key, token.strip()):
                token = f'"{token.strip()}"'
            token = entry + token
        tokens.append(token)
    return "".join(tokens)


def quote(argument: str) -> str:
    """An argument, with quotes around each value of a text key that Hydra would alter, also in sweeps and lists."""
    match = _OVERRIDE.fullmatch(argument)
    if not match:
        return argument
    return match[1] + _quote_value(match[2], match[3])


def without_added_quotes(value: str, typed: str) -> str:
    """A value of a sweep, less the quotes that `quote` added to the command line `typed`."""

    def restore(match: re.Match[str]) -> str:
        if match[0] in typed:
            return match[0]
        return match[1]

    return re.sub(r'"([\w.+-]+)"', restore, value)


def yaml_warnings(composed: DictConfig, hydra: Any) -> list[str]:
    """A warning if a YAML file gave run_dir as a number, whose spelling is lost by now."""
    written = cast(dict[str, Any], OmegaConf.to_container(composed)).get("run_dir")
    if type(written) not in (int, float):
        return []
    overrides = cast(list[str], OmegaConf.to_container(hydra.overrides.task))
    if any(override.lstrip("+").startswith("run_dir=") for override in overrides):
        return []
    return [
        f"a config file gives run_dir as a number, so the folder is {written}.\n"
        'Quote it to keep it as written: run_dir: "1.10".'
    ]
