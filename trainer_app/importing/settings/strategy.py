"""Maps Lightning's strategy to `trainer.strategy` and its options."""

import json
from pathlib import Path
from typing import Any

from trainer_app.config.kinds import is_node
from trainer_app.importing import classes
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.parts import class_of
from trainer_app.importing.settings import nodes
from trainer_app.importing.tree import Key, dotted

_OBJECT_GETTERS = ("get_class", "get_object", "get_method")  # of hydra.utils
_HOLDERS_OF_CLASSES = ("set", "frozenset", "tuple", "list", "ModuleWrapPolicy")
_ARGUMENTS_WITH_CLASSES = ("_args_", "module_classes", "transformer_layer_cls")
_DEEPSPEEDS_OWN_STAGE = 2


def add(experiment: Experiment, key: Key) -> None:
    """Sets the keys that stand for the source's strategy, and reports what has no counterpart."""
    experiment.account_for(key)
    strategy = experiment.source.get(key)
    options = {}
    if is_node(strategy):
        name = strategy["_target_"].rpartition(".")[2]
        options = nodes.arguments(strategy)
    else:
        name = str(experiment.value(key) or "auto")
    cls = class_of(experiment.source, key)
    options = {
        option: value
        for option, value in options.items()
        if value is not None and not nodes.is_default(cls or object, option, value)
    }

    kind = name.lower()
    if cls and not classes.is_lightnings(cls):
        _warn_of_plain_ddp(experiment, key, name)
    elif kind.startswith("fsdp"):
        _add_fsdp(experiment, key, name, options)
    elif kind.startswith("modelparallel"):
        _add_model_parallel(experiment, key, options)
    elif kind.startswith("deepspeed") and _zero_stage(experiment, key, name, options) == 3:
        _add_deepspeed(experiment, key, name, options)
    elif kind.startswith(("auto", "ddp", "single")) and "shard" not in kind:
        _add_ddp(experiment, key, name, options)
    else:
        _warn_of_plain_ddp(experiment, key, name)


def _warn_of_plain_ddp(experiment: Experiment, key: Key, name: str) -> None:
    experiment.notes.warn(
        f"{dotted(key)} is {name}, but the experiment trains with plain DDP.\n"
        "If the model and its optimizer do not fit on one device, add trainer.strategy=fsdp."
    )


def _warn_of_offloading(experiment: Experiment, key: Key) -> None:
    experiment.notes.warn(
        f"{dotted(key)} offloads from the GPUs, but the experiment keeps its shards on them."
        "\nIf they do not fit, add devices."
    )


def _add_ddp(experiment: Experiment, key: Key, name: str, options: dict[str, Any]) -> None:
    if name.endswith("find_unused_parameters_true"):
        experiment.set(("trainer", "find_unused_parameters"), True)
    elif not options and name != "auto":
        experiment.leave_out(key, "several ranks use DDP by default")
    for option, value in options.items():
        if option not in ("find_unused_parameters", "bucket_cap_mb"):
            experiment.leave_out((*key, option), "DDP is set up for you")
        elif value:
            experiment.copy((*key, option), ("trainer", option))


def _add_fsdp(experiment: Experiment, key: Key, name: str, options: dict[str, Any]) -> None:
    sharding = "FULL_SHARD"
    if "sharding_strategy" in options:
        sharding = str(experiment.value((*key, "sharding_strategy"))).upper()
    if "NO_SHARD" in sharding:
        experiment.leave_out(key, "NO_SHARD is DDP, which several ranks use by default")
    else:
        experiment.set(("trainer", "strategy"), "fsdp")
    if "HYBRID" in sharding:
        experiment.set(("trainer", "shard_within"), "node")
    if name.endswith("cpu_offload"):
        _warn_of_offloading(experiment, key)

    for option, value in options.items():
        option_key = (*key, option)
        if option == "auto_wrap_policy" and "NO_SHARD" not in sharding:
            _add_units(experiment, option_key)
        elif option == "cpu_offload" and _offloads(value):
            _warn_of_offloading(experiment, option_key)
        elif option.startswith("activation_checkpointing"):
            experiment.notes.warn(
                f"{dotted(option_key)} is left out, so the experiment keeps all activations.\n"
                "Call torch.utils.checkpoint in the module."
            )
        elif option == "mixed_precision":
            experiment.notes.warn(
                f"{dotted(option_key)} is left out.\nSet trainer.precision, as in bf16-mixed."
            )
        elif option != "sharding_strategy":
            experiment.leave_out(option_key, "sharding is set up for you")


def _offloads(cpu_offload: Any) -> bool:
    """Reads FSDPStrategy's argument, which is a flag or torch's CPUOffload."""
    if is_node(cpu_offload):
        return bool(cpu_offload.get("offload_params") or any(cpu_offload.get("_args_", [])))
    return bool(cpu_offload)


def _add_units(experiment: Experiment, key: Key) -> None:
    names = _class_names(experiment.value(key))
    if names:
        experiment.set(("trainer", "shard_units"), sorted(set(names)))
    else:
        experiment.leave_out(key, "the repeated blocks are the units, or set trainer.shard_units")


def _class_names(policy: Any) -> list[str]:
    """Returns the classes that a wrap policy lists. One that goes by size or by code has none."""
    if isinstance(policy, str):
        name = policy.rpartition(".")[2]
        return [name] if name.isidentifier() and not name.endswith("_policy") else []
    if isinstance(policy, list):
        return [name for item in policy for name in _class_names(item)]
    if not is_node(policy):
        return []
    target = policy["_target_"].rpartition(".")[2]
    if target in _OBJECT_GETTERS:
        return _class_names(policy.get("path") or policy.get("_args_"))
    if target in _HOLDERS_OF_CLASSES:
        return _class_names([policy.get(name) for name in _ARGUMENTS_WITH_CLASSES])
    return _class_names(policy.get("transformer_layer_cls"))


def _add_model_parallel(experiment: Experiment, key: Key, options: dict[str, Any]) -> None:
    experiment.set(("trainer", "strategy"), "fsdp")
    experiment.notes.warn(
        f"{dotted(key)} is ModelParallelStrategy, but the experiment shards the module itself, "
        "without tensor parallelism, and each rank takes its own samples.\n"
        "Remove fully_shard and parallelize_module from configure_model, and check "
        "the global batch."
    )
    for option in options:
        experiment.leave_out((*key, option), "sharding is set up for you")


def _zero_stage(experiment: Experiment, key: Key, name: str, options: dict[str, Any]) -> Any:
    """Returns DeepSpeed's stage, or None if it is in a config file that cannot be read."""
    if "stage_3" in name:
        return 3
    if "config" in options:
        return _zero_settings(experiment, (*key, "config")).get("stage")
    if "stage" in options:
        return experiment.value((*key, "stage"))
    return _DEEPSPEEDS_OWN_STAGE


def _zero_settings(experiment: Experiment, key: Key) -> dict[str, Any]:
    """Returns `zero_optimization` from DeepSpeed's config, which is a mapping or a JSON file."""
    config = experiment.value(key)
    if is_node(config):  # a Path
        config = next(iter(config.get("_args_", [])), None)
    if isinstance(config, str):
        try:
            config = json.loads(Path(config).read_text())
        except (OSError, ValueError):
            return {}
    settings = config.get("zero_optimization") if isinstance(config, dict) else None
    return settings if isinstance(settings, dict) else {}


def _add_deepspeed(experiment: Experiment, key: Key, name: str, options: dict[str, Any]) -> None:
    experiment.set(("trainer", "strategy"), "fsdp")
    experiment.notes.change(f"{dotted(key)} is fsdp, which shards what DeepSpeed's stage 3 does")
    if "offload" in name:
        _warn_of_offloading(experiment, key)
    for option in options:
        if option in ("offload_optimizer", "offload_parameters"):
            _warn_of_offloading(experiment, (*key, option))
        elif option == "config":
            experiment.notes.warn(
                f"only the stage is taken from {dotted((*key, option))}.\nMove its optimizer and "
                "scheduler to configure_optimizers, and its precision and clipping to trainer."
            )
        elif option != "stage":
            experiment.leave_out((*key, option), "sharding is set up for you")
