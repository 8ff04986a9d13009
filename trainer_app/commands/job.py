"""One job: a config, and what is known of the command line that gave it."""

import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from trainer_app.config import late, saved, secrets
from trainer_app.config.parse import parse
from trainer_app.config.schema import Config
from trainer_app.plan.lost_nodes import LostNode

PROGRAM = "python -m trainer_app"
_CONFIG_FLAGS = ("--config-", "-cd", "-cn", "-cp")
_NEEDS_NO_QUOTES = re.compile(r"[A-Za-z0-9/:+._-]*")


@dataclass(frozen=True)
class Job:
    """What one start of the command line runs, or one job of a sweep."""

    config: Config
    arguments: list[str] = field(default_factory=list)  # that would run this job alone
    sweep: str | None = None  # its sweep's name
    lost_nodes: tuple[LostNode, ...] = ()  # that it goes on without, numbered as at its start
    identity: str | None = None  # names it across the starts of its agents, if it has several
    requeue_signal: int = 0  # that an earlier start got, and could not answer for a lost node

    def to_json(self) -> dict[str, Any]:
        """Returns the job as plain data. A job in Slurm's queue holds it, so keep the keys."""
        return {
            "config": self.config.raw,
            "arguments": secrets.mask(self.arguments),
            "sweep": self.sweep,
            "references": self.config.references,
            "lost_nodes": [node.as_json() for node in self.lost_nodes],
            "identity": self.identity,
            "requeue_signal": self.requeue_signal,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Job":
        """Returns the job that `to_json` was called on."""
        config = parse(content["config"], references=content.get("references"))
        return cls(
            config,
            content["arguments"],
            content["sweep"],
            lost_nodes=tuple(map(LostNode.from_json, content.get("lost_nodes", []))),
            identity=content.get("identity"),
            requeue_signal=content.get("requeue_signal", 0),
        )

    def with_config(self, **changes: Any) -> "Job":
        """Returns the job with other values for some top-level keys of its config."""
        config = parse(self.config.raw | changes, references=self.config.references)
        return replace(self, config=config)

    def in_folder(self, folder: Path) -> "Job":
        """Returns the job with its folder filled in wherever its config says `${run_dir}`."""
        if not late.names_folder(self.config.raw):
            return self
        return replace(self, config=parse(self.config.raw, folder, self.config.references))

    def adopt(self, saved_config: dict[str, Any]) -> dict[str, Any]:
        """Returns the config with the model and the data of a run, as `saved.adopt` does."""
        return saved.adopt(saved_config, self.config.raw, self.arguments)

    @property
    def as_typed(self) -> str:
        """The job's command line as the run folder records it, with secrets masked."""
        command = shlex.join(secrets.mask(self.arguments))
        return f"{PROGRAM} {command}".strip()

    @property
    def overridden(self) -> list[str]:
        """The keys that the command line overrides."""
        _, overrides = split(self.arguments)
        return [key_of(override) for override in overrides]

    def command(self, *without: str, **changes: object) -> str:
        """Returns the job's command line, without some keys and with new values for others.

        Write a dot in a changed key as two underscores, as in `launcher__node_rank=1`.
        """
        values = {name.replace("__", "."): str(value) for name, value in changes.items()}
        dropped = {*without, *values}
        flags, overrides = split(self.arguments)
        kept = [override for override in overrides if key_of(override) not in dropped]
        added = [f"{key}={quoted(value)}" for key, value in values.items()]
        # The flags go first, because Hydra takes none between two overrides.
        return f"{PROGRAM} {shlex.join(secrets.mask(flags + kept) + added)}"


def split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns the flags that say where the config is, with their values, and the overrides."""
    flags = []
    overrides = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument.startswith(_CONFIG_FLAGS):
            flags.append(argument)
            if "=" not in argument:
                flags.append(next(remaining, ""))
        elif not argument.startswith("-"):
            overrides.append(argument)
    return flags, overrides


def key_of(override: str) -> str:
    """Returns the key that an override sets, adds or deletes."""
    return override.partition("=")[0].lstrip("+~")


def quoted(value: str) -> str:
    """Returns a text as the value of an override. Hydra takes few characters without quotes."""
    if _NEEDS_NO_QUOTES.fullmatch(value) and value.lower() not in ("null", "true", "false"):
        return value
    return QuotedString(value.replace("${", "\\${"), Quote.single).with_quotes()
