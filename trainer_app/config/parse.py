"""Turns a resolved config into a checked `Config`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer_app.config import kinds, late, secrets
from trainer_app.config.compare import show
from trainer_app.config.schema import (
    IMPORTS,
    PASSED_ON,
    TAKEN_OVER,
    Config,
    LoggerConfig,
    TrainerConfig,
    declared_fields,
)
from trainer_app.errors import Refused

# The built-in models check these arguments too, but only once torch has loaded. They are not
# checked for a user's model, in which the names may mean something else.
_RECIPE_ARGUMENTS = {
    "lr": kinds.POSITIVE,
    "weight_decay": kinds.NOT_NEGATIVE,
    "warmup_steps": kinds.integer(0) | kinds.NULL,
}


def parse(
    raw: dict[str, Any], folder: Path | None = None, references: dict[str, Any] | None = None
) -> Config:
    """Checks a config, whose secrets may be masked or not, and returns it typed.

    The typed fields hold the secrets themselves, and `Config.raw` holds their masks. Keys outside
    the schema are ignored here: `unknown.check_keys` refuses them while interpolations still show.

    The typed fields also have the run's folder filled in, which is `folder` or else run_dir.
    """
    real = secrets.reveal(raw)
    run_dir = folder or real.get("run_dir")
    if run_dir and late.names_folder(real):
        real = late.with_folder(real, str(run_dir))
    values = _read_fields(Config, real, prefix="")
    config = Config(**values, raw=secrets.mask(raw), references=references or {})
    _check_devices(config.trainer)
    _check_exclusive_keys(config)
    _check_recipe_arguments(config)
    _check_names("launcher.env", config.launcher.env, r"[A-Za-z_]\w*")
    _check_names("launcher.sbatch", config.launcher.sbatch, r"[a-z][\w-]*")
    if config.launcher.kind == "ssh":
        _check_hosts(config.launcher.hosts, config.trainer.num_nodes)
    return config


def read_imports(unresolved: dict[str, Any]) -> list[str]:
    """Returns the key `imports`, which is needed before the rest of a config can be resolved."""
    return _read_value(IMPORTS, "imports", unresolved.get("imports", []))


def _read_value(kind: kinds.Kind, key: str, value: Any) -> Any:
    try:
        return kind.read(value)
    except ValueError:
        raise Refused(
            f"{key}={show(secrets.mask(value))} is not valid.\nIt must be {kind.description}."
        ) from None


def _read_fields(cls: type, node: Any, prefix: str) -> dict[str, Any]:
    """Returns the arguments for one class of the schema, read from its node of the config."""
    if not isinstance(node, dict):
        key = prefix.rstrip(".")
        raise Refused(
            f"{key}={show(node)} is not valid.\nIt holds keys: set one as {key}.KEY=VALUE."
        )
    if cls is LoggerConfig:
        node, logger_nodes = _split_loggers(node)
    values = {}
    for field in declared_fields(cls):
        key = prefix + field.name
        if "section" in field.metadata:
            section_class = field.metadata["section"]
            arguments = _read_fields(section_class, node.get(field.name, {}), f"{key}.")
            values[field.name] = section_class(**arguments)
        else:
            value = node.get(field.name, field.metadata["default"])
            values[field.name] = _read_value(field.metadata["kind"], key, value)
    if cls is TrainerConfig:
        values["extra"] = _read_extra_trainer_arguments(node)
    if cls is LoggerConfig:
        values["nodes"] = logger_nodes
    return values


def _split_loggers(section: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the keys of the built-in loggers, and the nodes of other loggers by dotted key.

    The section may have a `_target_` itself. Then all that no built-in logger reads is its own.
    """
    own_names = [field.name for field in declared_fields(LoggerConfig)]
    if "_target_" in section and "wandb" not in str(section.get("kind")):
        own_names = ["kind"]
    own = {name: value for name, value in section.items() if name in own_names}
    rest = {name: value for name, value in section.items() if name not in own_names}
    if "_target_" in rest:
        return own, {"logger": _read_value(kinds.NODE, "logger", rest)}
    nodes = {f"logger.{name}": node for name, node in rest.items() if kinds.NODE.accepts(node)}
    return own, nodes


def _read_extra_trainer_arguments(trainer: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that go to Lightning's Trainer as they are."""
    for name, alternative in TAKEN_OVER.items():
        if name in trainer:
            raise Refused(f"trainer.{name} cannot be set.\n{alternative}")
    return _read_those_set(PASSED_ON, trainer, "trainer.")


def _read_those_set(
    kinds_by_name: dict[str, kinds.Kind], node: dict[str, Any], prefix: str
) -> dict[str, Any]:
    """Reads keys that have no default, and leaves out those that the node lacks."""
    values = {}
    for name, kind in kinds_by_name.items():
        if name in node:
            values[name] = _read_value(kind, prefix + name, node[name])
    return values


def _check_devices(trainer: TrainerConfig) -> None:
    if trainer.accelerator == "cpu" and isinstance(trainer.devices, list):
        raise Refused(
            f"trainer.devices={show(trainer.devices)} lists GPUs, but trainer.accelerator is cpu.\n"
            f"Give a count: trainer.devices={len(trainer.devices)}."
        )


def _check_exclusive_keys(config: Config) -> None:
    if config.data.module and config.data.datasets:
        split = next(iter(config.data.datasets))
        raise Refused(
            f"data.module and data.{split}_dataset are both set.\n"
            "Start from data=custom, and give either the module or data sets."
        )
    if config.data.rebatch is False and config.data.datasets:
        raise Refused(
            "data.rebatch=false keeps the batches of your own loader, but this data has none.\n"
            "Leave it at auto, or return a loader from data.module or from the model."
        )
    if config.ckpt_path and config.init_from:
        raise Refused(
            "ckpt_path and init_from are both set.\n"
            "ckpt_path continues a run; init_from takes only weights."
        )


def _check_recipe_arguments(config: Config) -> None:
    if not config.model["_target_"].startswith("trainer_app.recipes."):
        return
    arguments = _read_those_set(_RECIPE_ARGUMENTS, config.model, "model.")
    if config.command not in ("train", "plan"):
        return
    if isinstance(config.data.path, dict):
        for name, source in config.data.path.items():
            if isinstance(source, dict):
                _read_those_set({"weight": kinds.POSITIVE}, source, f"data.path.{name}.")
    warmup_steps = arguments.get("warmup_steps")
    max_steps, _ = config.length
    if warmup_steps and max_steps and warmup_steps > max_steps:
        raise Refused(
            f"model.warmup_steps={warmup_steps} is longer than the run of {max_steps} steps.\n"
            "Lower it, set it to null for a share of the run, or raise trainer.max_steps."
        )


def _check_names(key: str, names: Iterable[str], pattern: str) -> None:
    for name in names:
        if not re.fullmatch(pattern, name, re.ASCII):
            raise Refused(
                f"{key} holds {name!r}, which is not a valid name.\nUse letters, digits and _."
            )


def _check_hosts(hosts: list[str], num_nodes: int | None) -> None:
    if not hosts:
        raise Refused(
            "launcher=ssh needs hosts.\nGive one per node: launcher.hosts=[server1,server2]."
        )
    for host in hosts:
        if host.startswith("-") or re.search(r"[\s,]", host):
            raise Refused(
                f"launcher.hosts holds {host!r}, which is not a host.\n"
                "Give launcher.hosts=[server1,server2]."
            )
    if num_nodes not in (None, len(hosts)):
        raise Refused(
            f"trainer.num_nodes={num_nodes}, but launcher.hosts lists {len(hosts)}.\n"
            "Leave trainer.num_nodes out, or give one host per node."
        )
