"""One job: a config, and what is known of the command line that gave it."""

import shlex
from dataclasses import dataclass, field, replace
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from trainer_app.config import secrets
from trainer_app.config.parse import parse
from trainer_app.config.schema import Config

PROGRAM = "python -m trainer_app"


@dataclass(frozen=True)
class Job:
    config: Config
    arguments: list[str] = field(default_factory=list)  # that would run this job alone
    sweep: str | None = None  # its sweep's name

    def to_json(self) -> dict[str, Any]:
        return {
            "config": self.config.raw,
            "arguments": secrets.mask(self.arguments),
            "sweep": self.sweep,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Job":
        return cls(parse(content["config"]), content["arguments"], content["sweep"])

    def with_config(self, **changes: Any) -> "Job":
        return replace(self, config=parse(self.config.raw | changes))

    @property
    def overridden(self) -> list[str]:
        return [key_of(override) for override in split(self.arguments)[1]]

    def command(self, *without: str, **more: object) -> str:
        """The command line, less some keys and with others, whose dots are written as two underscores."""
        added = {name.replace("__", "."): value for name, value in more.items()}
        flags, overrides = split(self.arguments)  # Hydra takes no flag between two overrides
        kept = flags + [
            override for override in overrides if key_of(override) not in (*without, *added)
        ]
        return f"{PROGRAM} {shlex.join(secrets.mask(kept) + [f'{key}={quoted(str(v))}' for key, v in added.items()])}"


def split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The flags that say where the config is, with their values, and the overrides."""
    flags, overrides, rest = [], [], iter(arguments)
    for argument in rest:
        if argument.startswith(("--config-", "-cd", "-cn", "-cp")):
            flags += [argument] if "=" in argument else [argument, next(rest, "")]
        elif not argument.startswith("-"):
            overrides.append(argument)
    return flags, overrides


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(value: str) -> str:
    """For Hydra's parser, which takes few characters bare."""
    plain = all(
        character.isascii() and (character.isalnum() or character in "/:-+._")
        for character in value
    )
    if plain and value.lower() not in ("null", "true", "false"):
        return value
    return QuotedString(value.replace("${", "\\${"), Quote.single).with_quotes()
