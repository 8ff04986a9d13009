"""Turns a resolved config into a checked `Config`."""

import re
from dataclasses import fields
from typing import Any

from trainer_app.config import kinds, secrets
from trainer_app.config.compare import show
from trainer_app.config.schema import PASSED_ON, TAKEN_OVER, Config, TrainerConfig
from trainer_app.errors import Refused

# The models that ship check these too, but only once torch has loaded. A user's own gives the names its own meaning.
_SHIPPED_MODEL = {
    "lr": kinds.POSITIVE,
    "weight_decay": kinds.NOT_NEGATIVE,
    "warmup_steps": kinds.whole(0) | kinds.NULL,
}


def parse(raw: dict[str, Any]) -> Config:
    """Checks a config, masked or not. The typed fields hold the live values, and `Config.raw` the masked ones.

    Keys outside the schema are ignored here: `unknown.check_keys` refuses them while interpolations still show.
    """
    config: Config = _section(Config, secrets.reveal(raw), "", raw=secrets.mask(raw))
    _check_together(config)
    return config


def _read(kind: kinds.Kind, name: str, value: Any) -> Any:
    try:
        return kind.read(value)
    except ValueError:
        raise Refused(
            f"{name}={show(secrets.mask(value))} is not valid.\nIt must be {kind.text}."
        ) from None


def _section(cls: type, given: Any, prefix: str, **rest: Any) -> Any:
    if not isinstance(given, dict):
        name = prefix.rstrip(".")
        raise Refused(
            f"{name}={show(given)} is not valid.\nIt holds keys: set one as {name}.KEY=VALUE."
        )
    values = {}
    for field in fields(cls):
        name, meta = prefix + field.name, field.metadata
        if "section" in meta:
            values[field.name] = _section(meta["section"], given.get(field.name, {}), name + ".")
        elif meta:
            values[field.name] = _read(meta["kind"], name, given.get(field.name, meta["default"]))
    if cls is TrainerConfig:
        for name in TAKEN_OVER.keys() & given.keys():
            raise Refused(f"trainer.{name} cannot be set.\n{TAKEN_OVER[name]}")
        rest["extra"] = {
            n: _read(kind, prefix + n, given[n]) for n, kind in PASSED_ON.items() if n in given
        }
    return cls(**values, **rest)


def _check_together(config: Config) -> None:
    trainer, data, launcher = config.trainer, config.data, config.launcher
    if trainer.accelerator == "cpu" and isinstance(trainer.devices, list):
        raise Refused(
            f"trainer.devices={show(trainer.devices)} lists GPUs, but trainer.accelerator is cpu.\n"
            f"Give a count: trainer.devices={len(trainer.devices)}."
        )
    if data.module and data.datasets:
        raise Refused(
            f"data.module and data.{next(iter(data.datasets))}_dataset are both set.\n"
            "Start from data=custom, and give either the module or data sets."
        )
    if config.ckpt_path and config.init_from:
        raise Refused(
            "ckpt_path and init_from are both set.\nckpt_path continues a run; init_from takes only weights."
        )
    if config.model["_target_"].startswith("trainer_app.recipes."):
        model = {
            n: _read(kind, f"model.{n}", config.model[n])
            for n, kind in _SHIPPED_MODEL.items()
            if n in config.model
        }
        warmup, steps = model.get("warmup_steps"), config.length[0]
        if warmup and steps and warmup > steps and config.command in ("train", "plan"):
            raise Refused(
                f"model.warmup_steps={warmup} is longer than the run of {steps} steps.\n"
                "Lower it, set it to null for a share of the run, or raise trainer.max_steps."
            )
    for group, names, pattern in (
        ("env", launcher.env, r"[A-Za-z_]\w*"),
        ("sbatch", launcher.sbatch, r"[a-z][\w-]*"),
    ):
        for name in names:
            if not re.fullmatch(pattern, name, re.ASCII):
                raise Refused(
                    f"launcher.{group} holds {name!r}, which is not a valid name.\nUse letters, digits and _."
                )
    if launcher.kind == "ssh":
        _check_hosts(launcher.hosts, trainer.num_nodes)


def _check_hosts(hosts: list[str], num_nodes: int | None) -> None:
    if not hosts:
        raise Refused(
            "launcher=ssh needs hosts.\nGive one per node: launcher.hosts=[server1,server2]."
        )
    for host in hosts:
        if host.startswith("-") or re.search(r"[\s,]", host):
            raise Refused(
                f"launcher.hosts holds {host!r}, which is not a host.\nGive launcher.hosts=[server1,server2]."
            )
    if num_nodes not in (None, len(hosts)):
        raise Refused(
            f"trainer.num_nodes={num_nodes}, but launcher.hosts lists {len(hosts)}.\n"
            "Leave trainer.num_nodes out, or give one host per node."
        )
